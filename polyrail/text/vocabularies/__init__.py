"""Vocabularies map text to ids and ids to bytes. Each tokenizer library has a file here."""
