#include "ops/check.h"

#include <algorithm>

#include "kernel/args.h"

namespace ferrule {

Check& Check::tensor(const char* name, const TensorView& tensor) {
  if (first_name_ == nullptr) {
    first_name_ = name;
    device_ = tensor.device();
  }
  that(tensor.device() == device_, name, " must be on the device of ", first_name_, " (", device_, "), got ",
       tensor.device());
  that(tensor.strides().size() == tensor.rank(), name, " must have a stride for each axis of ", tensor.shape(),
       ", got ", tensor.strides());
  const auto is_negative = [](int64_t value) { return value < 0; };
  that(std::ranges::none_of(tensor.shape(), is_negative) && std::ranges::none_of(tensor.strides(), is_negative), name,
       " must have no negative size or stride, got shape ", tensor.shape(), " and strides ", tensor.strides());

  double count = 1;  // Cannot overflow.
  for (const int64_t size : tensor.shape()) count *= static_cast<double>(size);
  that(count < static_cast<double>(int64_t{1} << CopyArgs::kMaxRank), name, " must have fewer than 2^",
       CopyArgs::kMaxRank, " elements, got shape ", tensor.shape());
  // Devices that have no kernels may have no addresses either.
  if (count == 0 || tensor.device().type == DeviceType::kOther) return *this;
  that(tensor.data() != nullptr, name, " must have data, got a null pointer");
  const auto misalignment = reinterpret_cast<uintptr_t>(tensor.data()) % size_of(tensor.dtype());
  return that(misalignment == 0, name, " must be aligned to its ", tensor.dtype(), " elements, got an address ",
              misalignment, " bytes off");
}

Check& Check::output(const char* name, const TensorView& tensor) {
  if (!this->tensor(name, tensor) || tensor.element_count() == 0) return *this;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    that(tensor.size(axis) == 1 || tensor.stride(axis) != 0, name, " must not overlap itself, got shape ",
         tensor.shape(), " with strides ", tensor.strides());
  }
  return *this;
}

Check& Check::has_rows(const char* name, const TensorView& tensor) {
  return that(tensor.rank() >= 1, name, " must have at least 1 dimension, got a scalar");
}

Check& Check::dtype(const char* name, const TensorView& tensor, std::initializer_list<DType> allowed) {
  if (std::ranges::find(allowed, tensor.dtype()) != allowed.end()) return *this;
  std::string names;
  for (const DType& dtype : allowed) {
    names += text(names.empty() ? "" : (&dtype + 1 == allowed.end() ? " or " : ", "), dtype);
  }
  return that(false, name, " must be ", names, ", got ", tensor.dtype());
}

Check& Check::floating(const char* name, const TensorView& tensor) {
  return dtype(name, tensor, {DType::kFloat32, DType::kFloat16, DType::kBFloat16});
}

Check& Check::shape(const char* name, const TensorView& tensor, const Dims& expected) {
  return that(tensor.shape() == expected, name, " must have shape ", expected, ", got ", tensor.shape());
}

Check& Check::broadcasts(const char* name, const TensorView& tensor, const Dims& shape) {
  bool fits = tensor.rank() <= shape.size();
  for (int axis = -tensor.rank(); fits && axis < 0; ++axis)
    fits = tensor.size(axis) == shape[axis] || tensor.size(axis) == 1;
  return that(fits, name, " must broadcast to shape ", shape, ", got ", tensor.shape());
}

Check& Check::indices(const char* name, const TensorView& tensor) {
  return this->tensor(name, tensor).dtype(name, tensor, {DType::kInt32, DType::kInt64});
}

Check& Check::divides(const char* name, int64_t size, int64_t width) {
  return that(size > 0 && width % size == 0, name, " must be a positive divisor of the row's ", width, " values, got ",
              size);
}

Check& Check::like(const char* name, const TensorView& tensor, const TensorView& model) {
  return dtype(name, tensor, {model.dtype()}).shape(name, tensor, model.shape());
}

}  // namespace ferrule
