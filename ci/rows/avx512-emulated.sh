# The AVX-512 and AMX builds' tiles and layouts, with their intrinsics emulated on an AVX2 host.
source ci/special-build.sh
emulated="-std=c++20 -mavx2 -mfma -mf16c -Wno-psabi"
emulated+=" -I$PWD/tests/devices/emulated_avx512 -include immintrin.h"
suite=(tests/ops tests/devices/test_cpu_quantized.py
  tests/core/test_same_answer.py tests/models/test_exactness.py)

special_build avx512-emulated "$emulated"
test_special_build "${suite[@]}" -k "not (smol or Smol or openai or identical_rows)"

# This build rounds the inputs of products to bfloat16, so real weights check its error too.
special_build avx512-bf16-emulated "$emulated -D__AVX512BF16__"
test_special_build "${suite[@]}" tests/devices/test_cpu_compact.py \
  -k "not (smol or Smol or openai or identical_rows) or err_no_more"

special_build amx-emulated "$emulated -D__AVX512BF16__ -D__AMX_BF16__"
test_special_build tests/ops tests/devices/test_cpu_{kernels,compact}.py -k "not identical_rows"
