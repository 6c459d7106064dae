"""Loads a checkpoint's tokenizer files. `auto.py` chooses the loader."""
