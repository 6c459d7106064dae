python -m pytest -q tests/rows/offhost
