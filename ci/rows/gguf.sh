python -m pytest -q -s tests/rows/gguf
