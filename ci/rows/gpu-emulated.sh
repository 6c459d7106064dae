# The CUDA and HIP kernels, executed on the CPU by an emulation of 32 and of 64 lanes.
python -m pytest -q tests/rows/gpu_emulated
