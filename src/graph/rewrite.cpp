#include "graph/rewrite.h"

#include <algorithm>

#include "base/text.h"

namespace ferrule::graph {

bool any_overlaps(const std::vector<MemoryRange>& ranges, const MemoryRange& range) {
  return std::ranges::any_of(ranges, [&](const MemoryRange& each) { return each.overlaps(range); });
}

bool any_reads(std::span<const Op> ops, const TensorView& tensor) {
  return std::ranges::any_of(ops, [range = memory_of(tensor)](const Op& op) { return any_overlaps(op.reads, range); });
}

bool any_writes(std::span<const Op> ops, const TensorView& tensor) {
  return std::ranges::any_of(ops, [range = memory_of(tensor)](const Op& op) { return any_overlaps(op.writes, range); });
}

std::optional<size_t> last_writer(const Ops& ops, size_t position, const MemoryRange& range) {
  while (position-- > 0) {
    if (any_overlaps(ops[position].writes, range)) return position;
  }
  return std::nullopt;
}

bool is_same_view(const TensorView& one, const TensorView& other) {
  if (one.data() != other.data() || one.dtype() != other.dtype() || one.shape() != other.shape()) return false;
  for (int axis = 0; axis < one.rank(); ++axis) {
    if (one.size(axis) > 1 && one.stride(axis) != other.stride(axis)) return false;
  }
  return true;
}

bool is_same_or_apart(const TensorView& out, const TensorView& in) {
  return is_same_view(out, in) || !memory_of(out).overlaps(memory_of(in));
}

namespace {

std::optional<Op> record_one(Context context, const KernelChoice& choice,
                             const std::function<Status(const Context&)>& call) {
  Recording recording;
  context.backend = choice.backend;
  context.batch_invariant = choice.batch_invariant;
  context.recording = &recording;
  context.workspace_query = nullptr;
  if (!call(context) || recording.size() != 1) return std::nullopt;
  return std::move(RecordingAccess::take_ops(std::move(recording)).front());
}

}  // namespace

std::optional<Op> lower_fused(const Context& context, const Op& first, const Op& second,
                              const std::function<Status(const Context&)>& call) {
  if (first.choice != second.choice) return std::nullopt;
  std::optional<Op> fused = record_one(context, first.choice, call);
  if (fused) fused->kernels = text("fused ", first.name, " + ", second.name, ": ", fused->kernels);
  return fused;
}

std::optional<Op> with_kernel(const Context& context, Op op, const std::function<Status(const Context&)>& call) {
  std::optional<Op> lowered = record_one(context, op.choice, call);
  if (!lowered) return std::nullopt;
  op.kernels = std::move(lowered->kernels);
  op.steps = std::move(lowered->steps);
  return op;
}

void erase_replaced(Ops& ops) {
  std::erase_if(ops, [](const Op& op) { return op.steps.empty() && !op.foreign_id; });
}

}  // namespace ferrule::graph
