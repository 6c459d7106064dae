# It downloads 3 GB. transformers goes back too: its later releases refuse this torch.
work=$PWD/build/oldest-torch
[[ -d $work ]] || python -m venv "$work"
POLYRAIL_REQUIRE_KERNELS=1 "$work/bin/pip" install -q --no-compile \
  "torch==2.5.*" "transformers==5.0.*" . pytest hypothesis jsonschema scipy
# Run from outside the checkout, whose sources would hide the installed package.
ln -sfn "$PWD/tests" "$PWD/ci" "$work"
cd "$work"
# This transformers is no oracle for the first Gemma: it takes that config's "gelu" literally.
bin/python -m pytest -q -c /dev/null --rootdir . --import-mode=importlib \
  tests/ops tests/core/test_*.py tests/devices tests/testing \
  tests/models/{formats,quantized,test_exactness.py,test_families.py} \
  -k "not (smol or err_no_more or oracle and (gemma-auto or gemma-reference))"
