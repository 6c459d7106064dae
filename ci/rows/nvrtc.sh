# The CUDA kernels, compiled by the NVRTC wheels that torch depends on, with no other compiler.
# The runtime's wheel is only there for cuda.h, which the prototypes are compared with.
check_wheels() {
  export TORCH_CUDA_VERSION=$1 NVIDIA_WHEELS=$PWD/build/packages/nvrtc-$1
  local selection=$2
  shift 2
  [[ -d $NVIDIA_WHEELS ]] || pip install -q --no-deps --target "$NVIDIA_WHEELS" "$@"
  python -m pytest -q tests/rows/gpu_compiled/test_nvidia_headers.py
  env -u CUDA_HOME -u CUDA_PATH -u LD_LIBRARY_PATH PATH="$PWD/.venv/bin" \
    python -m pytest -q tests/rows/gpu_compiled/test_nvrtc.py -k "$selection"
}

check_wheels 13.0 "" nvidia-cuda-nvrtc==13.0.88 nvidia-cuda-runtime==13.0.96
# CUDA 12's wheels have another layout. The second version is that of the oldest torch, 2.5.
check_wheels 12.8 "not spills or sm_120-bfloat16" \
  nvidia-cuda-nvrtc-cu12==12.8.93 nvidia-cuda-runtime-cu12==12.8.90
check_wheels 12.4 "not spills" nvidia-cuda-{nvrtc,runtime}-cu12==12.4.127
