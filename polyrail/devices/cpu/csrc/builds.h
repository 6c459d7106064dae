// Which of the modules in CMakeLists.txt this CPU can run.
#pragma once

#include <string>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace polyrail {

#if defined(__x86_64__) && defined(__linux__)
// A process faults on AMX unless it has asked Linux first, and Linux before 5.16 refuses.
inline bool obtain_amx() {
  constexpr unsigned kBf16AndInt8 = 1 << 22 | 1 << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBf16AndInt8) == kBf16AndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#elif defined(__x86_64__)
inline bool obtain_amx() { return false; }
#elif defined(__aarch64__) && defined(__linux__)
// HWCAP_ASIMDDP and HWCAP2_BF16, which older systems' headers lack.
inline bool has_dotprod() { return getauxval(AT_HWCAP) >> 20 & 1; }
inline bool has_bf16() { return getauxval(AT_HWCAP2) >> 14 & 1; }
#elif defined(__aarch64__) && defined(__APPLE__)
inline bool has_feature(const char* name) {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname(name, &present, &size, nullptr, 0) == 0 && present;
}
inline bool has_dotprod() { return has_feature("hw.optional.arm.FEAT_DotProd"); }
inline bool has_bf16() { return has_feature("hw.optional.arm.FEAT_BF16"); }
#elif defined(__aarch64__)
inline bool has_dotprod() { return false; }
inline bool has_bf16() { return false; }
#endif

#if defined(__x86_64__)
// Older compilers' `__builtin_cpu_supports` does not know this one.
inline bool has_avx_vnni() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}
#endif

// Lists the builds best first.
inline std::vector<std::string> runnable_builds() {
  std::vector<std::string> builds;
#if defined(__x86_64__)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
  if (bf16 && obtain_amx()) builds.push_back("amx_bf16");
  if (bf16) builds.push_back("avx512_bf16");
  if (vnni) builds.push_back("avx512");
  if (avx512) builds.push_back("avx512bw");
  if (avx2 && has_avx_vnni()) builds.push_back("avx_vnni");
  if (avx2) builds.push_back("avx2");
#elif defined(__aarch64__)
  if (has_dotprod() && has_bf16()) builds.push_back("neon_bf16");
  if (has_dotprod()) builds.push_back("neon_dotprod");
#endif
  builds.push_back("portable");
  return builds;
}

}  // namespace polyrail
