python -m pytest -q tests/rows/offhost --ignore tests/rows/offhost/test_first_use.py
