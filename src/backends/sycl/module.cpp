#include <iterator>

#include "backends/sycl/devices.h"
#include "backends/sycl/xmx_check.h"
#include "base/text.h"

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

const char* describe_with_xmx(int device) {
  static thread_local std::string description;
  description = text(device_api().describe(device), ", ", xmx_verdict({.device = device}).summary);
  return description.c_str();
}

DeviceApi devices() {
  DeviceApi api = device_api();
  api.describe = describe_with_xmx;
  return api;
}

}  // namespace
}  // namespace ferrule::intel

extern "C" FERRULE_API const ferrule::Module* ferrule_module() {
  using namespace ferrule;
  static const DeviceApi devices = intel::devices();
  static const Module module{kModuleVersion, std::size(intel::kBackends), intel::kBackends, &devices};
  return &module;
}
