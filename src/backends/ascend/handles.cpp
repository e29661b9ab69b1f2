#include "backends/ascend/handles.h"

#include <stdexcept>

#include "backends/ascend/cann.h"
#include "base/text.h"

namespace ferrule::ascend {
namespace {

constexpr uintptr_t kStorageAlignment = 32;

template <class Object>
Handle<Object> own(Object* object, typename Handle<Object>::Destroy destroy, const char* function) {
  if (object == nullptr) throw std::runtime_error(text(function, " failed"));
  return {object, destroy};
}

aclDataType acl_dtype(DType dtype) {
  if (dtype == DType::kBFloat16) return ACL_BF16;
  return dtype == DType::kFloat16 ? ACL_FLOAT16 : ACL_FLOAT;
}

}  // namespace

// A storage must be aligned, so it starts a little before a tensor that is not. CANN's allocations are aligned too.
Handle<aclTensor> acl_tensor(const TensorView& tensor) {
  const auto address = reinterpret_cast<uintptr_t>(tensor.data());
  const uintptr_t lead = address % kStorageAlignment;
  const auto offset = static_cast<int64_t>(lead / size_of(tensor.dtype()));
  int64_t storage_size = offset + 1;
  for (int axis = 0; axis < tensor.rank(); ++axis) storage_size += (tensor.size(axis) - 1) * tensor.stride(axis);
  return own(
      cann().aclCreateTensor(tensor.shape().begin(), tensor.rank(), acl_dtype(tensor.dtype()), tensor.strides().begin(),
                             offset, ACL_FORMAT_ND, &storage_size, 1, reinterpret_cast<void*>(address - lead)),
      cann().aclDestroyTensor, "aclCreateTensor");
}

Handle<aclTensor> acl_optional_tensor(const std::optional<TensorView>& tensor) {
  return tensor ? acl_tensor(*tensor) : Handle<aclTensor>();
}

Handle<aclScalar> acl_scalar(float value) {
  return own(cann().aclCreateScalar(&value, ACL_FLOAT), cann().aclDestroyScalar, "aclCreateScalar");
}

Handle<aclIntArray> acl_array(int64_t value) {
  return own(cann().aclCreateIntArray(&value, 1), cann().aclDestroyIntArray, "aclCreateIntArray");
}

}  // namespace ferrule::ascend
