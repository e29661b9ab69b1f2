#include "backends/cpu/module.h"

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
#endif

constexpr Backend kBackends[] = {
#ifdef __x86_64__
    {"avx2", WeightLayout::kInterleaved, lacks_avx2, choose_avx2},
#endif
    {"portable", WeightLayout::kInterleaved, runs_anywhere, choose_portable},
};
constexpr Module kModule{kModuleVersion, std::size(kBackends), kBackends, nullptr};

}  // namespace

const Module& module() { return kModule; }

}  // namespace ferrule::cpu
