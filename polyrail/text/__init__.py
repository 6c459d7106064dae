"""Text to token ids and back: tokenizers, chat templates, detokenization and tool calls."""
