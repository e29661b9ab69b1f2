#include "backends/sycl/devices.h"
#include "backends/sycl/test_variant.h"
#include "backends/sycl/xmx_check.h"
#include "base/text.h"

namespace ferrule::intel {

__attribute__((weak)) std::optional<Backend> test_variant() { return {}; }

namespace {

Kernel choose_at_16(int args_kind, const void* args, const Queue& queue) {
  // The verdict comes second, so that a program with no use for XMX never waits for the self-check.
  const Kernel kernel = choose_xmx2d(args_kind, args, queue);
  return kernel.run != nullptr && xmx_verdict(queue).has_block_loads ? kernel : choose<16>(args_kind, args, queue);
}

template <int kLanes>
Backend backend(const char* variant, Choose choose_kernel) {
  return {variant, WeightLayout::kGguf, [](const Queue& queue) { return problem(queue, kLanes); }, choose_kernel};
}

std::vector<Backend> backends() {
  // Xe cores are 16 lanes wide, or 8: at 32, a lane has half the registers. So 16 comes first where a device has it.
  std::vector<Backend> all{backend<16>("sg16", choose_at_16), backend<32>("sg32", choose<32>)};
  if (const std::optional<Backend> extra = test_variant()) all.push_back(*extra);
  return all;
}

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
  static const auto& backends =
      *new std::vector<Backend>(intel::backends());  // Never destroyed: calls can come at exit.
  static const Module module{kModuleVersion, static_cast<int>(backends.size()), backends.data(), &devices};
  return &module;
}
