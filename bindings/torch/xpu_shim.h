#pragma once

#include <cstdint>

namespace ferrule::pytorch {

/// The functions of PyTorch's XPU build that lead to a queue. Each returns 0 on success.
struct XpuShim {
  std::int32_t (*get_device)(std::int32_t* index);
  std::int32_t (*set_device)(const std::int32_t& index);
  std::int32_t (*get_queue)(void** queue);

  /// The current `sycl::queue*` of a device, or null. PyTorch gives it for the current device only.
  void* current_queue(std::int32_t index) const {
    std::int32_t previous = 0;
    if (get_device == nullptr || set_device == nullptr || get_queue == nullptr || get_device(&previous) != 0) {
      return nullptr;
    }
    if (previous != index && set_device(index) != 0) return nullptr;
    void* queue = nullptr;
    const bool found = get_queue(&queue) == 0;
    if (previous != index) set_device(previous);
    return found ? queue : nullptr;
  }
};

}  // namespace ferrule::pytorch
