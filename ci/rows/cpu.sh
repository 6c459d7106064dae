# Lint, types and the test suite, on every CPU build that this host can run.
make test
