#include "bindings/torch/tensors.h"

#include <sys/sysinfo.h>

#include <algorithm>
#include <stdexcept>
#include <string>

namespace ferrule::pytorch {
namespace {

DType dtype_of(const Tensor& tensor) {
  static const std::pair<int32_t, DType> kTypes[] = {
      {aoti_torch_dtype_bfloat16(), DType::kBFloat16}, {aoti_torch_dtype_float32(), DType::kFloat32},
      {aoti_torch_dtype_uint8(), DType::kUInt8},       {aoti_torch_dtype_float16(), DType::kFloat16},
      {aoti_torch_dtype_int64(), DType::kInt64},       {aoti_torch_dtype_int32(), DType::kInt32},
      {aoti_torch_dtype_float64(), DType::kFloat64},   {aoti_torch_dtype_float8_e4m3fn(), DType::kFloat8E4M3},
      {aoti_torch_dtype_int8(), DType::kInt8},         {aoti_torch_dtype_int16(), DType::kInt16},
      {aoti_torch_dtype_bool(), DType::kBool},
  };
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  for (const auto& [known, dtype] : kTypes) {
    if (known == code) return dtype;
  }
  return DType::kOther;
}

int32_t device_code(const Tensor& tensor) {
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &code));
  return code;
}

Dims dims(torch::headeronly::IntHeaderOnlyArrayRef values) { return Dims(std::span(values.data(), values.size())); }

uint64_t ram_and_swap_bytes() {
  struct sysinfo machine = {};
  if (sysinfo(&machine) != 0) return UINT64_MAX;
  return (uint64_t{machine.totalram} + machine.totalswap) * machine.mem_unit;
}

const uint64_t kHostBytes = ram_and_swap_bytes();

// A system that overcommits grants any size, and kills the process once an op has written enough of it.
bool exceeds_host_memory(uint64_t elements, int32_t dtype_code) {
  constexpr uint64_t kWidestElement = 16;  // Spares ordinary sizes the call.
  return elements > kHostBytes / kWidestElement && elements > kHostBytes / aoti_torch_dtype_element_size(dtype_code);
}

}  // namespace

Device device_of(const Tensor& tensor) {
  const int32_t code = device_code(tensor);
  if (code == aoti_torch_device_type_cpu()) return {};
  if (code == aoti_torch_device_type_cuda()) return {DeviceType::kCuda, tensor.get_device_index()};
  return {code == aoti_torch_device_type_xpu() ? DeviceType::kXpu : DeviceType::kOther, tensor.get_device_index()};
}

Dims shape_of(const Tensor& tensor) { return dims(tensor.sizes()); }

int64_t last_size(const Tensor& tensor) { return tensor.dim() == 0 ? 0 : tensor.size(tensor.dim() - 1); }

Dims with_last_size(const Tensor& tensor, int64_t size) {
  Dims shape = shape_of(tensor);
  if (shape.size() > 0) shape[-1] = size;
  return shape;
}

TensorView view(const Tensor& tensor) {
  const Device device = device_of(tensor);
  // Other devices are only checked here, and may have no address to give.
  const void* data = device.type == DeviceType::kOther ? nullptr : tensor.data_ptr();
  return {data, dtype_of(tensor), shape_of(tensor), dims(tensor.strides()), device};
}

std::optional<TensorView> view(const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(view(*tensor)) : std::nullopt;
}

Tensor allocate(const Tensor& beside, const Dims& shape, std::optional<ScalarType> dtype) {
  // PyTorch counts an empty axis as 1 in strides.
  Dims strides = shape;
  int64_t stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  int32_t dtype_code = 0;
  if (dtype) {
    dtype_code = torch::stable::detail::to<int32_t>(torch::stable::detail::from(*dtype));
  } else {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(beside.get(), &dtype_code));
  }
  AtenTensorHandle handle = nullptr;
  const int32_t device = device_code(beside);
  const bool is_too_large = exceeds_host_memory(stride, dtype_code) && device == aoti_torch_device_type_cpu() &&
                            std::ranges::find(shape, 0) == shape.end();
  if (is_too_large || aoti_torch_empty_strided(shape.size(), shape.begin(), strides.begin(), dtype_code, device,
                                               beside.get_device_index(), &handle) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("ferrule: out of memory for a tensor of " + std::to_string(stride) + " elements");
  }
  return Tensor(handle);
}

}  // namespace ferrule::pytorch
