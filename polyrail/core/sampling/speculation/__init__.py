"""Speculative decoding: draft a sequence's next tokens, and verify them all in one step."""
