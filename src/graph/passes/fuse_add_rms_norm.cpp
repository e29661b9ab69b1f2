// The norm moves up to the addition. The sum is still written, so its other readers are not affected.
#include "ferrule/norm.h"
#include "graph/passes.h"
#include "graph/rewrite.h"
#include "runtime/layout.h"

namespace ferrule::graph {
namespace {

// A model may flatten the sum's leading axes before it takes the norm.
std::optional<TensorView> norm_output_like(const TensorView& sum, const RmsNorm& norm) {
  if (is_same_view(sum, norm.x)) return norm.out;
  const bool is_reshaped = sum.data() == norm.x.data() && sum.dtype() == norm.x.dtype() && sum.rank() > 0 &&
                           sum.size(-1) == norm.x.size(-1) && sum.element_count() == norm.x.element_count() &&
                           is_contiguous(sum) && is_contiguous(norm.x) && is_contiguous(norm.out);
  if (!is_reshaped) return std::nullopt;
  return TensorView::contiguous(norm.out.data(), norm.out.dtype(), sum.shape(), sum.device());
}

bool can_move_up(const RmsNorm& norm, std::span<const Op> add_and_later) {
  return !any_reads(add_and_later, norm.out) && !any_writes(add_and_later, norm.out) &&
         !(norm.weight && any_writes(add_and_later, *norm.weight));
}

}  // namespace

void fuse_add_rms_norm(Ops& ops, const Context& context) {
  for (size_t position = 0; position < ops.size(); ++position) {
    const auto* norm = std::get_if<RmsNorm>(&ops[position].arguments);
    const std::optional<size_t> writer =
        norm != nullptr ? last_writer(ops, position, memory_of(norm->x)) : std::nullopt;
    if (!writer) continue;
    const auto* add = std::get_if<MultiplyAdd>(&ops[*writer].arguments);
    if (add == nullptr || add->factor || !add->addend) continue;
    const TensorView& residual = *add->addend;
    const std::optional<TensorView> out = norm_output_like(add->out, *norm);
    if (!out || !is_same_or_apart(add->out, add->x) || !is_same_or_apart(add->out, residual)) continue;
    if (!can_move_up(*norm, std::span(ops).subspan(*writer, position - *writer))) continue;

    // `add_rms_norm` refuses a residual that is broadcast or has another dtype.
    std::optional<Op> fused = lower_fused(context, ops[*writer], ops[position], [&](const Context& lowering) {
      return add_rms_norm(lowering, *out, add->out, add->x, residual, norm->weight, {norm->eps, norm->weight_offset});
    });
    if (!fused) continue;
    ops[*writer] = std::move(*fused);
    ops[position] = {};
  }
  erase_replaced(ops);
}

}  // namespace ferrule::graph
