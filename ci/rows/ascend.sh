# The Ascend plugin, behind the schemas and meta kernels of the real torch-npu wheel.
# Never put this folder on the path: without CANN, the package breaks `import torch`.
wheel=build/packages/torch-npu-2.14.0
if [[ ! -d $wheel/torch_npu ]]; then
  pip install --quiet --disable-pip-version-check --no-deps --no-compile --target "$wheel" \
    torch-npu==2.14.0
fi
python -m pytest -q tests/rows/ascend
