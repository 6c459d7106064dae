# The CUDA kernels, compiled for sm_75, sm_80 and sm_90 without register spills.
if ! command -v nvcc > /dev/null; then
  export CUDA_HOME=$PWD/build/packages/nvcc/nvidia/cu13
  [[ -d $CUDA_HOME ]] || pip install -q --no-deps --target build/packages/nvcc \
    nvidia-cuda-{nvcc,crt}==13.0.88 nvidia-nvvm==13.0.88 nvidia-cuda-runtime==13.0.96 \
    nvidia-cuda-cccl==13.0.85
fi
python -m pytest -q tests/rows/gpu_compiled/test_nvcc.py
