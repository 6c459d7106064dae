// Prints, as JSON, what a number of threads get from this machine: the bytes a second that memory
// gives, and the operations a second of its vector and matrix units, where a multiply-add counts as
// two.

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#define IN_REGISTER "+v"
#else
#include <arm_neon.h>
#define IN_REGISTER "+w"
#endif

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif

using Floats = float __attribute__((vector_size(kBytes)));
using Integers = int32_t __attribute__((vector_size(kBytes)));
using Shorts = int16_t __attribute__((vector_size(kBytes)));

// The compiler must take the value as used and changed, so it cannot fold the work away.
template <class Vector>
void hide(Vector& value) {
  asm volatile("" : IN_REGISTER(value));
}

// The best of a few tries at `work(thread)` on all threads at once.
template <class Work>
double least_seconds(int threads, int tries, Work work) {
  std::chrono::duration<double> least = std::chrono::hours(1);
  while (tries--) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int thread = 0; thread < threads; ++thread) team.emplace_back(work, thread);
    for (auto& member : team) member.join();
    least = std::min<decltype(least)>(least, std::chrono::steady_clock::now() - start);
  }
  return least.count();
}

constexpr size_t kShare = size_t{256} << 20, kVectors = kShare / kBytes;

// The bytes a second at which each thread reads its share of `memory`, as a number of streams.
template <int kLocality>
double read_rate(const Integers* memory, int threads, size_t streams) {
  // An odd number of lines, so that the streams fall in different sets of the cache.
  constexpr size_t kLine = 64 / kBytes;
  const size_t length = ((kVectors / kLine / streams - 64) | 33) * kLine;
  const double seconds = least_seconds(threads, 2, [&](int thread) {
    Integers sum{};
    for (size_t at = 0; at < length; at += kLine) {
      for (size_t stream = 0; stream < streams; ++stream) {
        const Integers* line = memory + thread * kVectors + stream * length + at;
        __builtin_prefetch(line + 16 * kLine, 0, kLocality);
        for (size_t part = 0; part < kLine; ++part) sum ^= line[part];
      }
    }
    hide(sum);
  });
  return threads * streams * length * kBytes / seconds;
}

// Several streams keep more reads in flight than one. The best number depends on the machine, and
// so does the best prefetch hint.
double bandwidth(int threads) {
  auto* memory = static_cast<Integers*>(std::aligned_alloc(2 << 20, kShare * threads));
#if defined(MADV_HUGEPAGE)
  madvise(memory, kShare * threads, MADV_HUGEPAGE);
#endif
  least_seconds(threads, 1,
                [&](int thread) { std::memset(memory + thread * kVectors, 1, kShare); });
  double best = 0;
  for (size_t streams : {1, 2, 3, 4, 6, 8}) {
    best =
        std::max({best, read_rate<0>(memory, threads, streams),
                  read_rate<2>(memory, threads, streams), read_rate<3>(memory, threads, streams)});
  }
  std::free(memory);
  return best;
}

// `step(sum, a, b)` adds the products of two vectors of `size`-byte numbers to a sum, `times` over.
template <class Vector, class Step>
void print_peak(const char* name, int size, int threads, Step step, int times = 1) {
  constexpr int kSums = 12, kRepeats = 2'000'000;
  const double seconds = least_seconds(threads, 8, [&](int) {
    Vector sums[kSums] = {}, a{}, b{};
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
#pragma GCC unroll 12
      for (int index = 0; index < kSums; ++index) {
        hide(a), hide(b);
        Vector sum = Vector(step(sums[index], a, b));
        hide(sum);
        sums[index] = sum;
      }
    }
  });
  std::printf(", \"%s\": %.4g", name,
              2.0 * times * kBytes / size * kSums * kRepeats * threads / seconds);
}

#if defined(__AMX_BF16__) && defined(__AMX_INT8__) && defined(__linux__)
// `step()` does four multiplications of two full tiles of `size`-byte numbers.
template <class Step>
void print_tile_peak(const char* name, int size, int threads, Step step) {
  struct alignas(64) Config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Config kConfig{
      1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  constexpr int kRepeats = 500'000;
  const double seconds = least_seconds(threads, 8, [&](int) {
    _tile_loadconfig(&kConfig);
    for (int repeat = 0; repeat < kRepeats; ++repeat) step();
    _tile_release();
  });
  const double operations = 2.0 * 4 * 16 * 16 * (64 / size);
  std::printf(", \"%s\": %.4g", name, operations * kRepeats * threads / seconds);
}

void print_amx_peaks(int threads) {
  // Linux gives the tile registers only to a process that asks. If it refuses, no engine has them.
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) return;
  print_tile_peak("AMX bfloat16", 2, threads, [] {
    _tile_dpbf16ps(0, 4, 6);
    _tile_dpbf16ps(1, 4, 7);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  });
  print_tile_peak("AMX int8", 1, threads, [] {
    _tile_dpbssd(0, 4, 6);
    _tile_dpbssd(1, 4, 7);
    _tile_dpbssd(2, 5, 6);
    _tile_dpbssd(3, 5, 7);
  });
}
#else
void print_amx_peaks(int) {}
#endif

#if defined(__AVX512F__)
Shorts multiply_pairs(Shorts a, Shorts b) {
  return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}
Integers widen(Shorts x) { return Integers(_mm512_madd_epi16(__m512i(x), _mm512_set1_epi16(1))); }
#elif defined(__AVX2__)
Shorts multiply_pairs(Shorts a, Shorts b) {
  return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}
Integers widen(Shorts x) { return Integers(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1))); }
#endif

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  std::printf("{\"bandwidth\": %.4g", bandwidth(threads));
  print_peak<Floats>("float32", 4, threads, [](auto sum, auto a, auto b) { return sum + a * b; });
#if defined(__AVX512BF16__)
  print_peak<Floats>("bfloat16", 2, threads, [](auto sum, auto a, auto b) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  });
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  print_peak<Floats>("bfloat16", 2, threads, [](auto sum, auto a, auto b) {
    return vbfdotq_f32(sum, bfloat16x8_t(a), bfloat16x8_t(b));
  });
#endif
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
  print_peak<Integers>("int8", 1, threads, [](auto sum, auto a, auto b) {
#if defined(__AVX512VNNI__)
    return _mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b));
#elif defined(__AVXVNNI__)
    return _mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b));
#else
    return vdotq_s32(sum, int8x16_t(a), int8x16_t(b));
#endif
  });
#elif defined(__AVX2__)
  // Two vectors of products can share one widening multiply, as they do in Polyrail.
  auto add_two = [](auto sum, auto a, auto b) {
    return sum + widen(multiply_pairs(Shorts(a), Shorts(b)) + multiply_pairs(Shorts(b), Shorts(a)));
  };
  print_peak<Integers>("int8", 1, threads, add_two, 2);
#endif
#if defined(__AVX2__)
  // The products of 4-bit weights are small enough to add up in 16 bits, so they need no widening
  // multiply. That matters on a CPU without VNNI.
  print_peak<Shorts>("int4", 1, threads,
                     [](auto sum, auto a, auto b) { return sum + multiply_pairs(a, b); });
#endif
  print_amx_peaks(threads);
  std::puts("}");
}
