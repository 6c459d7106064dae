# The ops, the models and the core on the oldest torch that the package admits. It downloads 3 GB.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python -m venv "$work"
grep -v -E '^(torch|sympy)==' constraints.txt > "$work/constraints.txt"
POLYRAIL_REQUIRE_KERNELS=1 "$work/bin/pip" install -q -c "$work/constraints.txt" "torch==2.5.*" ".[dev]"
# Run from outside the checkout, whose sources would hide the installed package.
ln -s "$PWD/tests" "$work/tests"
cd "$work"
bin/python -m pytest -q --import-mode=importlib tests/ops tests/core tests/devices \
  tests/models/test_exactness.py -k "not (smol or err_no_more)"
