# The kernels under the address and undefined-behaviour sanitizers.
source ci/special-build.sh
sanitized="-g -fsanitize=address,undefined -fno-sanitize-recover=all"
export ASAN_OPTIONS=detect_leaks=0 # the interpreter never frees everything
test_sanitized() {
  LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
    test_special_build --capture=sys "$@"
}

special_build sanitizers "$sanitized"
test_sanitized tests/ops tests/devices/test_cpu_kernels.py tests/devices/test_cpu_quantized.py \
  tests/core/test_same_answer.py tests/core/test_capture.py -k "not identical_rows"

# Only this build has compact weights.
special_build sanitizers-bf16 "$sanitized $emulated_avx512 -D__AVX512BF16__"
test_sanitized tests/devices/test_cpu_compact.py
