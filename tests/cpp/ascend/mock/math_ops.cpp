// The mock's libopapi_math. Each op computes in fp32, and rounds to its output's dtype.
#include "tests/cpp/ascend/mock/op.h"

using namespace ferrule;
using namespace ferrule::mock_cann;

namespace {

void require_broadcast(const char* name, const TensorView& tensor, const Dims& shape) {
  bool fits = tensor.rank() <= shape.size();
  for (int axis = 1; fits && axis <= tensor.rank(); ++axis) {
    fits = tensor.size(-axis) == 1 || tensor.size(-axis) == shape[-axis];
  }
  require(fits, kInvalidArgument, name, " of shape ", tensor.shape(), " does not broadcast to ", shape);
}

template <class Combine>
Work elementwise(const TensorView& out, const TensorView& self, const TensorView& other, Combine combine) {
  require_like("out", out, self);
  require_broadcast("other", other, self.shape());
  require(other.dtype() == self.dtype(), kInvalidArgument, "the mock does not promote dtypes");
  return [=] {
    Floats values = read(self);
    const Floats others = read(other, self.shape());
    for (size_t i = 0; i < values.size(); ++i) values[i] = combine(values[i], others[i]);
    write(out, values);
  };
}

auto add_times(float alpha) {
  return [alpha](float self, float other) { return self + alpha * other; };
}

}  // namespace

aclnnStatus aclnnInplaceCopyGetWorkspaceSize(aclTensor* self, const aclTensor* from, uint64_t* bytes,
                                             aclOpExecutor** executor) {
  return plan_op("aclnnInplaceCopy", bytes, executor, [&](Plan& plan) {
    const TensorView to = plan.updated("selfRef", self);
    const TensorView source = plan.input("src", from);
    require_broadcast("src", source, to.shape());
    return [=] { to.dtype() == source.dtype() ? move_bits(to, source) : write(to, read(source, to.shape())); };
  });
}

aclnnStatus aclnnInplaceFillScalarGetWorkspaceSize(aclTensor* self, const aclScalar* value, uint64_t* bytes,
                                                   aclOpExecutor** executor) {
  return plan_op("aclnnInplaceFillScalar", bytes, executor, [&](Plan& plan) {
    return [to = plan.updated("selfRef", self), fill = plan.scalar(value)] {
      write(to, Floats(to.element_count(), fill));
    };
  });
}

aclnnStatus aclnnAddGetWorkspaceSize(const aclTensor* self, const aclTensor* other, const aclScalar* alpha,
                                     aclTensor* out, uint64_t* bytes, aclOpExecutor** executor) {
  return plan_op("aclnnAdd", bytes, executor, [&](Plan& plan) {
    return elementwise(plan.output("out", out), plan.input("self", self), plan.input("other", other),
                       add_times(plan.scalar(alpha)));
  });
}

aclnnStatus aclnnInplaceAddGetWorkspaceSize(const aclTensor* self, const aclTensor* other, const aclScalar* alpha,
                                            uint64_t* bytes, aclOpExecutor** executor) {
  return plan_op("aclnnInplaceAdd", bytes, executor, [&](Plan& plan) {
    const TensorView sum = plan.updated("selfRef", self);
    return elementwise(sum, sum, plan.input("other", other), add_times(plan.scalar(alpha)));
  });
}

aclnnStatus aclnnInplaceAddsGetWorkspaceSize(const aclTensor* self, const aclScalar* other, const aclScalar* alpha,
                                             uint64_t* bytes, aclOpExecutor** executor) {
  return plan_op("aclnnInplaceAdds", bytes, executor, [&](Plan& plan) {
    const TensorView sum = plan.updated("selfRef", self);
    const float addend = plan.scalar(alpha) * plan.scalar(other);
    return elementwise(sum, sum, sum, [addend](float value, float /*same*/) { return value + addend; });
  });
}

aclnnStatus aclnnInplaceMulGetWorkspaceSize(aclTensor* self, const aclTensor* other, uint64_t* bytes,
                                            aclOpExecutor** executor) {
  return plan_op("aclnnInplaceMul", bytes, executor, [&](Plan& plan) {
    const TensorView product = plan.updated("selfRef", self);
    return elementwise(product, product, plan.input("other", other), std::multiplies());
  });
}

aclnnStatus aclnnMeanGetWorkspaceSize(const aclTensor* self, const aclIntArray* axes, bool keeps_axes,
                                      aclDataType dtype, aclTensor* out, uint64_t* bytes, aclOpExecutor** executor) {
  return plan_op("aclnnMean", bytes, executor, [&](Plan& plan) {
    const TensorView x = plan.input("self", self);
    const TensorView result = plan.output("out", out);
    require(plan.array(axes) == Dims{x.rank() - 1} && keeps_axes && dtype == ACL_FLOAT, kInvalidArgument,
            "the mock has only the fp32 mean over the last axis, which it keeps");
    require_shape("out", result, reduced(x.shape()));
    return [=] {
      const Floats values = read(x);
      Floats means(result.element_count());
      for (int64_t row = 0; row < result.element_count(); ++row) {
        means[row] = row_mean(&values[row * x.size(-1)], x.size(-1), result.element_count());
      }
      write(result, means);
    };
  });
}

FERRULE_MOCK_LAUNCH(aclnnInplaceCopy)
FERRULE_MOCK_LAUNCH(aclnnInplaceFillScalar)
FERRULE_MOCK_LAUNCH(aclnnAdd)
FERRULE_MOCK_LAUNCH(aclnnInplaceAdd)
FERRULE_MOCK_LAUNCH(aclnnInplaceAdds)
FERRULE_MOCK_LAUNCH(aclnnInplaceMul)
FERRULE_MOCK_LAUNCH(aclnnMean)
