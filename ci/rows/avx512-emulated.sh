# The AVX-VNNI, AVX-512 and AMX builds' tiles and layouts, with their intrinsics emulated on AVX2.
source ci/special-build.sh
avx2="-std=c++20 -mavx2 -mfma -mf16c -Wno-psabi"
avx512bw="$avx2 -I$PWD/tests/devices/emulated_avx512 -include immintrin.h"
avx512="$avx512bw -D__AVX512VNNI__"
matmuls=(tests/devices/test_cpu_{quantized,tuning}.py)

# These two differ from the avx2 and avx512 builds only in their integer products.
special_build avx-vnni-emulated "$avx2 -include $PWD/tests/devices/emulated_avx_vnni.h"
test_special_build tests/ops "${matmuls[@]}" -k "quantized or int4 or int8"
special_build avx512bw-emulated "$avx512bw"
test_special_build tests/ops "${matmuls[@]}" -k "quantized or int4 or int8"

suite=(tests/ops "${matmuls[@]}" tests/core/test_same_answer.py tests/models/test_exactness.py)
special_build avx512-emulated "$avx512"
test_special_build "${suite[@]}" -k "not (smol or Smol or openai or identical_rows)"

# This build rounds the inputs of products to bfloat16, so real weights check its error too.
special_build avx512-bf16-emulated "$avx512 -D__AVX512BF16__"
test_special_build "${suite[@]}" tests/devices/test_cpu_compact.py \
  -k "not (smol or Smol or openai or identical_rows) or err_no_more"

special_build amx-emulated "$avx512 -D__AVX512BF16__ -D__AMX_BF16__"
test_special_build tests/ops "${matmuls[@]}" tests/devices/test_cpu_{kernels,compact}.py \
  tests/core/test_same_answer.py -k "not (smol or Smol or openai or identical_rows)"
