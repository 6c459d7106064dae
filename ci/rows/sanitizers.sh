# The kernels under the address and undefined-behaviour sanitizers.
source ci/special-build.sh
sanitized="-g -fsanitize=address,undefined -fno-sanitize-recover=all"
export ASAN_OPTIONS=detect_leaks=0 # the interpreter never frees everything
test_sanitized() {
  LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
    test_special_build --capture=sys "$@"
}

special_build sanitizers "$sanitized"
test_sanitized tests/ops tests/devices/test_cpu_{kernels,quantized,tuning}.py \
  tests/core/test_same_answer.py tests/core/test_capture.py -k "not identical_rows"

# Only these builds have compact weights. Emulated and sanitized at once, they take too long to compile.
if grep -qw avx512_bf16 /proc/cpuinfo; then
  special_build sanitizers-bf16 "$sanitized -march=cooperlake"
  test_sanitized tests/devices/test_cpu_compact.py
else
  echo "Compact weights were not sanitized: this CPU lacks avx512_bf16."
fi

# The sanitizers see the code around AMX's instructions, but not what those read and write.
if grep -qw amx_bf16 /proc/cpuinfo; then
  special_build sanitizers-amx "$sanitized -march=cooperlake -mamx-tile -mamx-bf16 -mamx-int8"
  test_sanitized tests/devices/test_cpu_{kernels,compact,quantized}.py -k "not identical_rows"
else
  echo "The AMX build was not sanitized: this CPU lacks amx_bf16."
fi
