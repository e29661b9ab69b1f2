#include <iterator>

#include "backends/sycl/devices.h"

namespace ferrule::intel {

template <int kLanes>
Kernel choose(int args_kind, const void* args, const Queue& queue);

namespace {

template <int kLanes>
constexpr Backend backend(const char* variant) {
  return {variant, WeightLayout::kGguf, [](const Queue& queue) { return problem(queue, kLanes); }, choose<kLanes>};
}

// Xe cores are 16 lanes wide, or 8: at 32, a lane has half the registers. So 16 comes first where a device has it.
constexpr Backend kBackends[] = {backend<16>("sg16"), backend<32>("sg32")};

}  // namespace
}  // namespace ferrule::intel

extern "C" FERRULE_API const ferrule::Module* ferrule_module() {
  using namespace ferrule;
  static const Module module{kModuleVersion, std::size(intel::kBackends), intel::kBackends, &intel::device_api()};
  return &module;
}
