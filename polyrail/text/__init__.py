"""Text to token ids and back: tokenizers, chat templates, detokenising and tool calls."""
