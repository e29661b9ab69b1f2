// Owners of aclnn's descriptions of arguments. Each converts to the pointer that an op takes.
#pragma once

#include <memory>
#include <optional>

#include "backends/ascend/acl.h"
#include "ferrule/tensor.h"

namespace ferrule::ascend {

template <class Object>
class Handle {
 public:
  using Destroy = aclnnStatus (*)(const Object*);

  Handle() = default;
  Handle(Object* object, Destroy destroy) : object_(object, destroy) {}

  operator Object*() const { return object_.get(); }  // NOLINT(google-explicit-constructor): passed to ops.

 private:
  std::unique_ptr<Object, Destroy> object_{nullptr, nullptr};
};

/// The tensor must have elements, and a float dtype.
Handle<aclTensor> acl_tensor(const TensorView& tensor);
Handle<aclTensor> acl_optional_tensor(const std::optional<TensorView>& tensor);
Handle<aclScalar> acl_scalar(float value);
/// An array of one number.
Handle<aclIntArray> acl_array(int64_t value);

}  // namespace ferrule::ascend
