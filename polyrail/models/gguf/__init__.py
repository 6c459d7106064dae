"""Presents a GGUF file as a checkpoint with the config, tokenizer and tensors of transformers."""
