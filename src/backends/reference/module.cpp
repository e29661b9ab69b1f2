#include "backends/reference/module.h"

#include "backends/reference/kernels.h"
#include "kernel/define.h"
#include "kernel/host.h"

namespace ferrule::reference {
namespace {

struct Kernels {
  template <class Args>
  static Kernel choose(const Args& /*args*/, const Queue& /*queue*/) {
    constexpr void (*kRun)(const Args&, const Queue&) = run;
    return make_kernel<kRun>(std::is_same_v<Args, CopyArgs> ? "copy" : "loops");
  }
};

constexpr Backend kBackend{"fp64", WeightLayout::kGguf, runs_anywhere, choose_kernel<Kernels>};
constexpr Module kModule{kModuleVersion, 1, &kBackend, nullptr};

}  // namespace

const Module& module() { return kModule; }

}  // namespace ferrule::reference
