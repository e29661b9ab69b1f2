// The mock's access to the elements of tensors.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/float16.h"
#include "runtime/layout.h"
#include "tests/cpp/ascend/mock/op.h"

namespace ferrule::mock_cann {
namespace {

/// Calls `visit(address)` for each element in row-major order, after a broadcast to `shape`.
template <class Visit>
void for_elements(const TensorView& tensor, const Dims& shape, const Visit& visit) {
  const MemoryRange range = memory_of(tensor);
  const auto walk = [&](const auto& self, std::byte* address, int axis) -> void {
    const bool repeats = -axis > tensor.rank() || tensor.size(axis) == 1;
    const int64_t pitch = repeats ? 0 : tensor.stride(axis) * size_of(tensor.dtype());
    for (int64_t left = shape[axis]; left > 0; --left, address += pitch) {
      axis == -1 ? visit(address) : self(self, address, axis + 1);
    }
  };
  walk(walk, contents_of(range.begin, range.end - range.begin), -shape.size());
}

}  // namespace

Floats read(const TensorView& tensor, const Dims& shape) {
  Floats values;
  for_elements(tensor, shape, [&](std::byte* element) { values.push_back(load_float(element, tensor.dtype(), 0)); });
  return values;
}

void write(const TensorView& tensor, const Floats& values) {
  const float* next = values.data();
  for_elements(tensor, tensor.shape(), [&](std::byte* element) { store_float(element, tensor.dtype(), 0, *next++); });
}

void move_bits(const TensorView& to, const TensorView& from) {
  const int size = size_of(to.dtype());
  std::vector<std::byte> bytes(to.element_count() * size);
  std::byte* next = bytes.data();
  for_elements(from, to.shape(), [&](std::byte* element) { next = std::copy_n(element, size, next); });
  next = bytes.data();
  for_elements(to, to.shape(),
               [&](std::byte* element) { std::memcpy(element, std::exchange(next, next + size), size); });
}

float row_mean(const float* row, int64_t width, int64_t rows_in_call) {
  const auto mean = static_cast<float>(std::accumulate(row, row + width, 0.0) / static_cast<double>(width));
  return controls().sums_depend_on_batch && rows_in_call > 1 ? mean * (1 + 0x1p-21F) : mean;
}

}  // namespace ferrule::mock_cann
