#include "backends/cpu/module.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include <iterator>

#include "backends/cpu/instruction_sets.h"
#include "kernel/host.h"

namespace ferrule::cpu {
namespace {

#ifdef __x86_64__
ErrorText lacks_avx2(const Queue& /*queue*/) {
  const bool present =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
  return present ? nullptr : "this processor lacks AVX2, FMA or F16C";
}

ErrorText lacks_avx512bw(const Queue& queue) {
  const bool present = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                       __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return present ? lacks_avx2(queue) : "this processor lacks AVX-512 F, BW, DQ or VL";
}

ErrorText lacks_avx512(const Queue& queue) {
  return __builtin_cpu_supports("avx512vnni") ? lacks_avx512bw(queue) : "this processor lacks AVX-512 VNNI";
}

ErrorText lacks_amx(const Queue& queue) {
  static const ErrorText problem = []() -> ErrorText {
    constexpr unsigned kTilesAndInt8 = 1U << 24 | 1U << 25;
    constexpr long kRequestPermission = 0x1023;
    constexpr long kTileData = 18;
    unsigned registers[4] = {};
    __get_cpuid_count(7, 0, registers, registers + 1, registers + 2, registers + 3);
    if ((registers[3] & kTilesAndInt8) != kTilesAndInt8) return "this processor lacks AMX";
    return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0 ? nullptr : "the system does not allow AMX";
  }();
  return problem != nullptr ? problem : lacks_avx512(queue);
}
#elif defined(__aarch64__)
ErrorText lacks_dot_product(const Queue& /*queue*/) {
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0 ? nullptr : "this processor lacks NEON's dot product";
}

ErrorText lacks_i8mm(const Queue& queue) {
  return (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0 ? lacks_dot_product(queue) : "this processor lacks i8mm";
}
#endif

constexpr Backend kBackends[] = {
#ifdef __x86_64__
    {"amx", WeightLayout::kInterleaved, lacks_amx, choose_amx},
    {"avx512", WeightLayout::kInterleaved, lacks_avx512, choose_avx512},
    {"avx512bw", WeightLayout::kInterleaved, lacks_avx512bw, choose_avx512bw},
    {"avx2", WeightLayout::kInterleaved, lacks_avx2, choose_avx2},
#elif defined(__aarch64__)
    {"i8mm", WeightLayout::kInterleaved, lacks_i8mm, choose_i8mm},
    {"neon", WeightLayout::kInterleaved, lacks_dot_product, choose_neon},
#endif
    {"portable", WeightLayout::kInterleaved, runs_anywhere, choose_portable},
};
constexpr Module kModule{kModuleVersion, std::size(kBackends), kBackends, nullptr};

}  // namespace

const Module& module() { return kModule; }

}  // namespace ferrule::cpu
