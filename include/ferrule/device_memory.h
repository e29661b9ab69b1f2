#pragma once

#include <cstddef>
#include <memory>

#include "ferrule/export.h"
#include "ferrule/status.h"
#include "ferrule/tensor.h"

namespace ferrule {

/// Allocates on a GPU, for programs with no framework to do it. The memory is freed with its last owner.
FERRULE_API Status allocate_on_device(Device device, std::size_t bytes, std::shared_ptr<std::byte>& memory);

/// Copies to or from a GPU after the work on its default stream, and waits for the copy.
FERRULE_API Status copy_with_device(Device device, void* to, const void* from, std::size_t bytes);

}  // namespace ferrule
