# Compiles the kernels with extra flags ($2) into build/$1, for `test_special_build` to use.
special_build() {
  export SPECIAL_BUILD=build/$1
  cmake -S . -B "$SPECIAL_BUILD" -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS="$2" \
    -Dnanobind_DIR="$(python -m nanobind --cmake_dir)" > /dev/null
  cmake --build "$SPECIAL_BUILD" --target _portable
}

test_special_build() {
  python -m pytest -q -p tests.devices.special_build "$@"
}
