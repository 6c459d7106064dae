# The Ascend plugin, behind the schemas and meta kernels of real torch-npu wheels.
# Never put their folders on the path: without CANN, the package breaks `import torch`.
run_with() {
  local wheel=build/packages/torch-npu-$1
  if [[ ! -d $wheel/torch_npu ]]; then
    pip install --quiet --disable-pip-version-check --no-deps --no-compile --target "$wheel" \
      "torch-npu==$1"
  fi
  echo "torch-npu $1"
  TORCH_NPU_VERSION=$1 python -m pytest -q "${@:2}"
}

run_with 2.14.0 tests/rows/ascend
# Older releases differ only in their ops. 2.9 is the last whose cache write takes no layout.
for version in 2.10.0 2.9.0; do
  run_with "$version" tests/rows/ascend/test_{ops,quantized}.py
done
