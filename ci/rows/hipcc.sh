# The HIP kernels, compiled for gfx906 and gfx90a by Debian's hipcc, which it installs if missing.
if ! command -v hipcc > /dev/null; then
  as_root=$( ((EUID == 0)) || echo sudo)
  $as_root apt-get update -qq
  $as_root apt-get install -y -qq --no-install-recommends hipcc
fi
python -m pytest -q tests/rows/gpu_compiled/test_hipcc.py
