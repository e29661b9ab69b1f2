#include "backends/ascend/sequence.h"

#include <stdexcept>

#include "backends/ascend/handles.h"
#include "backends/ascend/views.h"
#include "base/text.h"

namespace ferrule::ascend {
namespace {

// CANN asks for this much room after each piece of an allocation, since its kernels move whole blocks.
constexpr size_t kPadding = 32;

size_t padded(size_t bytes) { return round_up(bytes + kPadding, kScratchAlignment); }

// The second phase frees an executor. CANN documents this pair of calls for freeing one in any other way. The first
// refuses some executors, such as those from its cache, which the second frees all the same.
struct DiscardExecutor {
  void operator()(aclOpExecutor* executor) const {
    cann().aclSetAclOpExecutorRepeatable(executor);
    cann().aclDestroyAclOpExecutor(executor);
  }
};

}  // namespace

void* Sequence::use_scratch(size_t bytes) {
  most_taken_ = max_of(most_taken_, taken_ + padded(bytes));
  if (mode_ == Mode::kMeasure) return nullptr;
  if (most_taken_ > queue_.scratch_limit) {
    throw std::runtime_error(
        text("aclnn now needs more than the ", queue_.scratch_limit, " bytes of workspace that it asked for"));
  }
  return queue_.scratch + taken_;
}

TensorView Sequence::temporary(DType dtype, const Dims& shape) {
  const size_t bytes = TensorView::contiguous(nullptr, dtype, shape).element_count() * size_of(dtype);
  void* memory = use_scratch(bytes);
  taken_ += padded(bytes);
  return TensorView::contiguous(memory, dtype, shape);
}

// An op's workspace is free again for the next op, since the stream runs them in order.
template <class Plan, class... Arguments>
void Sequence::run(const AclnnOp<Plan>& op, const Arguments&... arguments) {
  uint64_t bytes = 0;
  aclOpExecutor* planned = nullptr;
  check(op.plan(arguments..., &bytes, &planned), op.name, "GetWorkspaceSize");
  std::unique_ptr<aclOpExecutor, DiscardExecutor> executor(planned);
  void* workspace = bytes > 0 ? use_scratch(bytes) : nullptr;
  if (mode_ == Mode::kLaunch) check(op.launch(workspace, bytes, executor.release(), queue_.stream), op.name);
}

// CANN promises the same bits for the same call, but may choose its tiles by the number of rows. So for batch
// invariance each row is a call of its own.
template <class Reduce>
void Sequence::for_batches(int64_t rows, const Reduce& reduce) {
  const int64_t count = queue_.is_batch_invariant ? 1 : rows;
  for (int64_t first = 0; first < rows; first += count) {
    reduce([&](const TensorView& matrix) {
      const int64_t width = matrix.size(1);
      const void* data = moved(matrix.data(), first * width * size_of(matrix.dtype()));
      return acl_tensor(TensorView::contiguous(data, matrix.dtype(), {count, width}));
    });
  }
}

void Sequence::copy(const TensorView& out, const TensorView& from) {
  run(cann().aclnnInplaceCopy, acl_tensor(out), acl_tensor(from));
}

void Sequence::fill(const TensorView& out, float value) {
  run(cann().aclnnInplaceFillScalar, acl_tensor(out), acl_scalar(value));
}

void Sequence::add(const TensorView& out, const TensorView& first, const TensorView& second) {
  run(cann().aclnnAdd, acl_tensor(first), acl_tensor(second), acl_scalar(1), acl_tensor(out));
}

void Sequence::add_to(const TensorView& self, const TensorView& other, float factor) {
  run(cann().aclnnInplaceAdd, acl_tensor(self), acl_tensor(other), acl_scalar(factor));
}

void Sequence::add_to(const TensorView& self, float value) {
  run(cann().aclnnInplaceAdds, acl_tensor(self), acl_scalar(value), acl_scalar(1));
}

void Sequence::multiply_by(const TensorView& self, const TensorView& other) {
  run(cann().aclnnInplaceMul, acl_tensor(self), acl_tensor(other));
}

void Sequence::activate(const TensorView& out, const TensorView& x, ActivationFn activation) {
  run(activation == ActivationFn::kSilu ? cann().aclnnSilu : cann().aclnnSigmoid, acl_tensor(x), acl_tensor(out));
}

void Sequence::mean(const TensorView& out, const TensorView& x) {
  for_batches(x.size(0),
              [&](const auto& batch) { run(cann().aclnnMean, batch(x), acl_array(1), true, ACL_FLOAT, batch(out)); });
}

void Sequence::rms_norm(const TensorView& out, const TensorView& x, const TensorView& gamma, float eps) {
  const TensorView rstd = temporary(DType::kFloat32, {x.size(0), 1});  // Not used, but not optional either.
  for_batches(x.size(0), [&](const auto& batch) {
    run(cann().aclnnRmsNorm, batch(x), acl_tensor(gamma), eps, batch(out), batch(rstd));
  });
}

void Sequence::layer_norm(const TensorView& out, const TensorView& x, const std::optional<TensorView>& weight,
                          const std::optional<TensorView>& bias, float eps) {
  for_batches(x.size(0), [&](const auto& batch) {
    run(cann().aclnnLayerNorm, batch(x), acl_array(x.size(1)), acl_optional_tensor(weight), acl_optional_tensor(bias),
        eps, batch(out), nullptr, nullptr);
  });
}

}  // namespace ferrule::ascend
