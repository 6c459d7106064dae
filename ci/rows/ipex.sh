# IPEX 2.8 needs torch 2.8, so this row has an environment of its own. It downloads 4 GB.
work=build/ipex
trap 'rm -rf "$work"' EXIT
python -m venv "$work"
grep -v -E '^torch==' constraints.txt > "$work/constraints.txt"
"$work/bin/pip" install -q --no-compile --no-cache-dir -c "$work/constraints.txt" \
  --config-settings wheel.cmake=false . torch==2.8.0 intel-extension-for-pytorch==2.8.0 pytest
"$work/bin/python" -m pytest -q tests/rows/ipex
