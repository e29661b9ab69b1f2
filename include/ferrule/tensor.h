#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <utility>
#include <vector>

#include "ferrule/dtype.h"

namespace ferrule {

enum class DeviceType : std::uint8_t { kCpu = 0, kCuda = 1, kXpu = 2, kNpu = 3, kOther = 255 };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

/// Sizes or strides. Usual ranks need no allocation.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const std::int64_t> values) {
    for (const std::int64_t value : values) push_back(value);
  }

  void push_back(std::int64_t value) {
    if (size_ < kInlineRank) {
      inline_[size_] = value;
    } else {
      if (spilled_.empty()) spilled_.assign(inline_.begin(), inline_.end());
      spilled_.push_back(value);
    }
    ++size_;
  }

  int size() const { return size_; }
  const std::int64_t* begin() const { return spilled_.empty() ? inline_.data() : spilled_.data(); }
  const std::int64_t* end() const { return begin() + size_; }
  /// A negative axis counts from the end.
  std::int64_t operator[](int axis) const { return begin()[axis < 0 ? axis + size_ : axis]; }
  std::int64_t& operator[](int axis) {
    return (spilled_.empty() ? inline_.data() : spilled_.data())[axis < 0 ? axis + size_ : axis];
  }

  friend bool operator==(const Dims& a, const Dims& b) { return std::equal(a.begin(), a.end(), b.begin(), b.end()); }

 private:
  static constexpr int kInlineRank = 6;
  int size_ = 0;
  std::array<std::int64_t, kInlineRank> inline_{};
  std::vector<std::int64_t> spilled_;
};

/// A strided array that somebody else owns. Strides count elements.
class TensorView {
 public:
  TensorView() = default;
  TensorView(const void* data, DType dtype, Dims shape, Dims strides, Device device = {})
      : data_(const_cast<void*>(data)),
        dtype_(dtype),
        device_(device),
        shape_(std::move(shape)),
        strides_(std::move(strides)) {}

  /// A view of densely stored, row-major data.
  static TensorView contiguous(const void* data, DType dtype, const Dims& shape, Device device = {}) {
    Dims strides = shape;
    std::int64_t stride = 1;
    for (int axis = shape.size() - 1; axis >= 0; --axis) {
      strides[axis] = stride;
      stride *= shape[axis];
    }
    return {data, dtype, shape, strides, device};
  }

  void* data() const { return data_; }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  const Dims& shape() const { return shape_; }
  const Dims& strides() const { return strides_; }
  int rank() const { return shape_.size(); }
  std::int64_t size(int axis) const { return shape_[axis]; }
  std::int64_t stride(int axis) const { return strides_[axis]; }
  std::int64_t element_count() const {
    std::int64_t count = 1;
    for (const std::int64_t size : shape_) count *= size;
    return count;
  }

 private:
  void* data_ = nullptr;
  DType dtype_ = DType::kFloat32;
  Device device_;
  Dims shape_;
  Dims strides_;
};

}  // namespace ferrule
