// The activation moves down to the multiplication, and its own result is never written.
#include "ferrule/elementwise.h"
#include "graph/passes.h"
#include "graph/rewrite.h"
#include "runtime/layout.h"

namespace ferrule::graph {
namespace {

// Tries the multiplication at `position`, with `activated` as the operand that an activation gave.
bool fuse(Ops& ops, size_t position, const TensorView& activated, const TensorView& up, const Buffers& buffers,
          const Context& context) {
  const std::optional<size_t> writer = last_writer(ops, position, memory_of(activated));
  if (!writer) return false;
  const auto* unary = std::get_if<UnaryActivation>(&ops[*writer].arguments);
  if (unary == nullptr || !is_same_view(unary->out, activated)) return false;
  const TensorView& out = std::get<MultiplyAdd>(ops[position].arguments).out;
  if (memory_of(up).overlaps(memory_of(activated)) || !is_same_or_apart(activated, unary->x)) return false;
  if (!is_same_or_apart(out, unary->x) || !is_same_or_apart(out, up)) return false;

  const auto between = std::span(ops).subspan(*writer + 1, position - *writer - 1);
  if (any_reads(between, activated) || any_writes(between, unary->x)) return false;
  const bool is_unused = buffers.is_temporary(buffers.find(memory_of(activated))) &&
                         !any_reads(std::span(ops).subspan(position + 1), activated);
  if (!is_unused && !is_same_view(out, activated)) return false;

  // `glu` refuses a gate that is broadcast or has another dtype than the product.
  std::optional<Op> fused = lower_fused(context, ops[*writer], ops[position], [&](const Context& lowering) {
    return glu(lowering, out, unary->x, up, {.kind = unary->kind});
  });
  if (!fused) return false;
  ops[*writer] = {};
  ops[position] = std::move(*fused);
  return true;
}

}  // namespace

void fuse_glu(Ops& ops, const Buffers& buffers, const Context& context) {
  for (size_t position = 0; position < ops.size(); ++position) {
    const auto* product = std::get_if<MultiplyAdd>(&ops[position].arguments);
    if (product == nullptr || !product->factor || product->addend) continue;
    if (!fuse(ops, position, product->x, *product->factor, buffers, context)) {
      fuse(ops, position, *product->factor, product->x, buffers, context);
    }
  }
  erase_replaced(ops);
}

}  // namespace ferrule::graph
