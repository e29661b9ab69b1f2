#include "conformance/tensor.h"

#include <algorithm>
#include <cstring>

namespace ferrule::conformance {
namespace {

constexpr size_t kMargin = 256;

bool is_canary(uint8_t byte) { return byte == kCanary; }

Dims strides_for(const Dims& shape, Layout layout) {
  Dims strides = shape;
  int64_t stride = 1;
  for (int i = 0; i < shape.size(); ++i) {
    const int axis = layout == Layout::kTransposed ? i : shape.size() - 1 - i;
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
    if (layout == Layout::kSliced) stride += 32;
    if (layout == Layout::kOddRows && i == 0) stride += 2;
  }
  return strides;
}

}  // namespace

const char* name_of(Layout layout) {
  constexpr const char* kNames[] = {"dense", "dense at the start", "misaligned", "sliced", "odd rows", "transposed"};
  return kNames[static_cast<int>(layout)];
}

Tensor::Plan Tensor::plan(DType dtype, const Dims& shape, Layout layout) {
  Plan plan{strides_for(shape, layout), layout == Layout::kDenseFirst ? 0 : kMargin};
  int64_t span = 1;
  for (int axis = 0; axis < shape.size(); ++axis) span += (shape[axis] - 1) * plan.strides[axis];
  if (std::ranges::find(shape, 0) != shape.end()) span = 0;
  if (layout == Layout::kMisaligned) plan.lead += size_of(dtype);
  const bool has_tail = layout == Layout::kDenseFirst || layout == Layout::kMisaligned;
  plan.size = plan.lead + span * size_of(dtype) + (has_tail ? kMargin : 0);
  return plan;
}

Tensor::Tensor(Device device, DType dtype, const Dims& shape, Layout layout)
    : Tensor(device, dtype, shape, layout, plan(dtype, shape, layout)) {}

Tensor::Tensor(Device device, DType dtype, const Dims& shape, Layout layout, const Plan& plan)
    : memory_(
          device, plan.size,
          layout == Layout::kDenseFirst || layout == Layout::kMisaligned ? Memory::Edge::kStart : Memory::Edge::kEnd),
      view_(memory_.address() + plan.lead, dtype, shape, plan.strides, device) {
  memory_.write(0, Bytes(plan.size, kCanary));
}

std::vector<size_t> Tensor::offsets() const {
  std::vector<size_t> offsets{static_cast<size_t>(static_cast<std::byte*>(view_.data()) - memory_.address())};
  for (int axis = 0; axis < view_.rank(); ++axis) {
    const int64_t pitch = view_.stride(axis) * size_of(view_.dtype());
    std::vector<size_t> finer;
    for (const size_t offset : offsets) {
      for (int64_t i = 0; i < view_.size(axis); ++i) finer.push_back(offset + i * pitch);
    }
    offsets = std::move(finer);
  }
  return offsets;
}

void Tensor::set(const Values& values) const {
  const std::vector<size_t> places = offsets();
  expect(values.size() == places.size(), "the case gave ", values.size(), " values for shape ", view_.shape());
  Bytes image(memory_.size(), kCanary);
  for (size_t i = 0; i < places.size(); ++i) {
    const uint64_t bits = encode(values[i], view_.dtype());
    memcpy(&image[places[i]], &bits, size_of(view_.dtype()));
  }
  memory_.write(0, image);
}

std::vector<uint64_t> Tensor::bits() const {
  Bytes image = memory_.read(0, memory_.size());
  std::vector<uint64_t> bits;
  for (const size_t place : offsets()) {
    memcpy(&bits.emplace_back(), &image[place], size_of(view_.dtype()));
    memset(&image[place], kCanary, size_of(view_.dtype()));
  }
  expect(std::ranges::all_of(image, is_canary), "a byte outside a tensor of shape ", view_.shape(), " was written");
  return bits;
}

Values Tensor::values() const {
  Values values;
  for (const uint64_t element : bits()) values.push_back(decode(element, view_.dtype()));
  return values;
}

bool Tensor::untouched() const { return std::ranges::all_of(memory_.read(0, memory_.size()), is_canary); }

}  // namespace ferrule::conformance
