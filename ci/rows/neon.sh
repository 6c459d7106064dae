# The Arm builds, cross-compiled and run by an arm64 Python under qemu-user.
work=$PWD/build/neon
arm_python=$PWD/tests/rows/neon/python
mkdir -p "$work"

if ! type aarch64-linux-gnu-g++ qemu-aarch64 mmdebstrap &> /dev/null; then
  as_root=$( ((EUID == 0)) || echo sudo)
  $as_root apt-get update -qq
  $as_root apt-get install -y -qq --no-install-recommends \
    g++-aarch64-linux-gnu qemu-user mmdebstrap debian-archive-keyring
fi

if [[ ! -e $work/unpacked ]]; then
  rm -rf "$work/debian" "$work/packages"
  mmdebstrap --quiet --mode=chrootless --variant=extract --architectures=arm64 \
    --include=python3.11,libpython3.11-dev bookworm "$work/debian"
  # Only the compiled packages: .venv lends the rest. This torch is a CPU build on Arm.
  pip install -q --no-compile --no-deps --target "$work/packages" -c <(grep -v ^torch constraints.txt) \
    --only-binary=:all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    torch==2.9.1 numpy pillow psutil safetensors tokenizers
  touch "$work/unpacked"
fi

# CMake runs the interpreter only if it has an emulator, and this one brings its own.
cmake -S . -B "$work/kernels" -G Ninja -DCMAKE_BUILD_TYPE=Release \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CROSSCOMPILING_EMULATOR=env \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $work/debian/usr/include" \
  -DPython_EXECUTABLE="$arm_python" -DPython_INCLUDE_DIR="$work/debian/usr/include/python3.11" \
  -Dnanobind_DIR="$(python -m nanobind --cmake_dir)" > /dev/null
cmake --build "$work/kernels"
python -m pytest -q tests/rows/neon/test_compiled.py

# transformers takes minutes to import under emulation, so its answers are worked out here.
python -m tests.rows.neon.answers
lent=$(python -c 'import pathlib, pytest; print(pathlib.Path(pytest.__file__).parents[1])')

# Each build runs on a CPU ($1) that has nothing more, where a stray instruction would fault.
test_on() {
  QEMU_CPU=$1 PYTHONPATH=$work/packages:$lent PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
    "$arm_python" -m pytest -q -p tests.rows.neon.best_build "${@:2}" \
    tests/rows/neon/test_engine.py tests/ops/test_conformance.py::test_kernel_matches_reference \
    tests/devices/test_cpu_{conversions,kernels,quantized}.py
}
test_on cortex-a53

# The other builds' own code is all reached in bfloat16, so they take the op cases in that alone.
one_dtype=(-k "bfloat16 or not matches_reference")
test_on neoverse-n1 "${one_dtype[@]}"
test_on max,sve=off,pauth=off "${one_dtype[@]}"
