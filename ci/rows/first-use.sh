python -m pytest -q tests/rows/offhost/test_first_use.py
