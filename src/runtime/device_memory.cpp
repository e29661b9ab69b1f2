#include "ferrule/device_memory.h"

#include "base/text.h"
#include "runtime/registry.h"

namespace ferrule {
namespace {

template <class Use>
Status with_device_api(const char* function, Device device, const Use& use) {
  const DeviceApi* api = device_api(device.type);
  if (api == nullptr) return {StatusCode::kNoKernel, text(function, ": no GPU back end is loaded for ", device)};
  if (ErrorText error = use(*api)) return {StatusCode::kFailed, text(function, ": ", error)};
  return {};
}

}  // namespace

Status allocate_on_device(Device device, std::size_t bytes, std::shared_ptr<std::byte>& memory) {
  return with_device_api("allocate_on_device", device, [&](const DeviceApi& api) {
    void* address = nullptr;
    const ErrorText error = api.allocate(device.index, bytes, &address);
    if (error == nullptr) {
      memory.reset(static_cast<std::byte*>(address), [&api, device](void* owned) { api.release(device.index, owned); });
    }
    return error;
  });
}

Status copy_with_device(Device device, void* to, const void* from, std::size_t bytes) {
  return with_device_api("copy_with_device", device,
                         [&](const DeviceApi& api) { return api.copy(device.index, to, from, bytes); });
}

}  // namespace ferrule
