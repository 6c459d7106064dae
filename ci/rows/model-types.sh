# With POLYRAIL_WRITE_DOCS=1, it rewrites docs/model-types.md instead of comparing with it.
python -m pytest -q tests/rows/model_types
