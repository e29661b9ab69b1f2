// The norms as sequences of aclnn ops. aclnnRmsNorm computes in fp32 and rounds once, so it serves a plain norm as it
// is. CANN has no gated norm, so whatever follows or precedes the norm is done on fp32 copies, and rounded at the end.
#include <algorithm>

#include "backends/ascend/kernels.h"
#include "backends/ascend/views.h"
#include "runtime/layout.h"

namespace ferrule::ascend {
namespace {

using enum DType;

TensorView copy_of(Sequence& ops, const Rows& rows, DType dtype) {
  TensorView copy = ops.temporary(dtype, {rows.count, rows.width});
  const TensorView from = view_of(rows);
  ops.copy(reshaped(copy, from.shape()), from);
  return copy;
}

/// The rows as a dense matrix of that dtype, only to be read.
TensorView matrix_of(Sequence& ops, const Rows& rows, DType dtype) {
  return is_dense(rows) && rows.dtype == dtype ? view_of(rows) : copy_of(ops, rows, dtype);
}

// A null address is that of a copy in workspace that is being measured, and overlaps nothing.
bool overlap(const TensorView& one, const TensorView& other) {
  return one.data() != nullptr && other.data() != nullptr && memory_of(one).overlaps(memory_of(other));
}

/// Has `compute` fill a dense matrix of that dtype, and returns the matrix. It is `out` itself if possible.
template <class Compute>
TensorView store(Sequence& ops, const Rows& out, DType dtype, std::initializer_list<TensorView> inputs,
                 const Compute& compute) {
  const TensorView to = view_of(out);
  const bool is_direct = is_dense(out) && out.dtype == dtype &&
                         std::ranges::none_of(inputs, [&](const TensorView& input) { return overlap(to, input); });
  TensorView result = is_direct ? to : ops.temporary(dtype, {out.count, out.width});
  compute(result);
  if (!is_direct) ops.copy(to, reshaped(result, to.shape()));
  return result;
}

/// The number of different rows in a norm's weight.
int64_t groups_of(const Rows& weight) {
  if (weight.pitches[0] == 0) return 1;
  return weight.levels == 1 ? weight.count : weight.sizes[0].value;
}

/// offset + weight in fp32, as a vector over all groups.
TensorView gain_of(Sequence& ops, const Rows& weight, float offset) {
  const int64_t size = groups_of(weight) * weight.width;
  const Rows row = Rows::dense(weight.data, weight.dtype, 1, size);
  if (offset == 0) return reshaped(matrix_of(ops, row, kFloat32), {size});
  TensorView gain = reshaped(copy_of(ops, row, kFloat32), {size});
  ops.add_to(gain, offset);
  return gain;
}

/// aclnnRmsNorm takes one row of x's dtype or of fp32, and cannot do without.
TensorView gamma_of(Sequence& ops, const NormArgs& args, DType x_dtype) {
  const Rows& weight = args.weight;
  if (!weight.exists() || groups_of(weight) > 1) {
    TensorView ones = ops.temporary(x_dtype, {args.x.width});
    ops.fill(ones, 1);
    return ones;
  }
  if (weight.dtype != x_dtype || args.weight_offset != 0) return gain_of(ops, weight, args.weight_offset);
  return TensorView::contiguous(weight.data, weight.dtype, {weight.width});
}

// Not aclnnAddRmsNorm, which rounds before it applies gamma as well as after.
TensorView add_residual(Sequence& ops, const NormArgs& args) {
  const DType dtype = args.x.dtype;
  const TensorView x = matrix_of(ops, args.x, dtype);
  const TensorView residual = matrix_of(ops, args.residual, dtype);
  TensorView total = view_of(args.total);
  if (is_dense(args.total) && overlap(total, x) != overlap(total, residual)) {
    ops.add_to(total, overlap(total, x) ? residual : x);
    return total;
  }
  return store(ops, args.total, dtype, {x, residual}, [&](const TensorView& sum) { ops.add(sum, x, residual); });
}

TensorView activated_gate(Sequence& ops, const NormArgs& args) {
  const TensorView gate = matrix_of(ops, args.gate, kFloat32);
  TensorView activated = ops.temporary(kFloat32, gate.shape());
  ops.activate(activated, gate, activation_fn_of(args.activation));
  return activated;
}

}  // namespace

void compose(Sequence& ops, const NormArgs& args) {
  const int64_t groups = groups_of(args.weight);
  const DType dtype = args.gate.exists() || groups > 1 ? kFloat32 : args.x.dtype;
  TensorView x = args.residual.exists() ? add_residual(ops, args) : matrix_of(ops, args.x, dtype);
  // The gate is read before `out` is written, since they may be the same.
  const TensorView gate = args.gate.exists() ? activated_gate(ops, args) : TensorView();
  if (args.gate.exists() && !args.norm_before_gate) {
    ops.multiply_by(gate, x);
    x = gate;
  }
  const TensorView gamma = gamma_of(ops, args, dtype);
  store(ops, args.out, dtype, {x}, [&](const TensorView& y) {
    ops.rms_norm(y, x, gamma, args.eps);
    if (groups > 1) {
      ops.multiply_by(reshaped(y, {y.size(0) / groups, groups * y.size(1)}),
                      gain_of(ops, args.weight, args.weight_offset));
    }
    if (args.gate.exists() && args.norm_before_gate) ops.multiply_by(y, gate);
  });
}

// The rows are centred first, so that aclnnLayerNorm's own mean corrects the rounding of this one.
void compose(Sequence& ops, const LayerNormArgs& args) {
  const TensorView x = copy_of(ops, args.x, kFloat32);
  const TensorView mean = ops.temporary(kFloat32, {args.x.count, 1});
  ops.mean(mean, x);
  ops.add_to(x, mean, -1);
  const auto vector = [&](const Rows& rows, float offset) {
    return rows.exists() ? std::optional(gain_of(ops, rows, offset)) : std::nullopt;
  };
  const std::optional<TensorView> weight = vector(args.weight, args.weight_offset);
  const std::optional<TensorView> bias = vector(args.bias, 0);
  store(ops, args.out, kFloat32, {}, [&](const TensorView& y) { ops.layer_norm(y, x, weight, bias, args.eps); });
}

void compose(Sequence& ops, const GateArgs& args) {
  if (args.activation == ActivationFn::kNone) {
    const TensorView out = view_of(args.out);
    return ops.multiply_by(out, reshaped(view_of(args.gate), out.shape()));
  }
  const DType dtype = args.gate.dtype == args.out.dtype ? args.out.dtype : kFloat32;
  const TensorView gate = matrix_of(ops, args.gate, dtype);
  store(ops, args.out, dtype, {}, [&](const TensorView& y) { ops.activate(y, gate, args.activation); });
}

}  // namespace ferrule::ascend
