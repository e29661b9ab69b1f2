#include "graph/rewrite.h"

#include <algorithm>

#include "base/text.h"
#include "runtime/layout.h"

namespace ferrule::graph {
namespace {

bool any_overlaps(const std::vector<MemoryRange>& ranges, const MemoryRange& range) {
  return std::ranges::any_of(ranges, [&](const MemoryRange& each) { return each.overlaps(range); });
}

}  // namespace

bool any_reads(std::span<const Op> ops, const TensorView& tensor) {
  return std::ranges::any_of(ops, [range = memory_of(tensor)](const Op& op) { return any_overlaps(op.reads, range); });
}

bool any_writes(std::span<const Op> ops, const TensorView& tensor) {
  return std::ranges::any_of(ops, [range = memory_of(tensor)](const Op& op) { return any_overlaps(op.writes, range); });
}

std::optional<size_t> last_writer(const Ops& ops, size_t position, const TensorView& tensor) {
  const MemoryRange range = memory_of(tensor);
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

std::optional<Op> lower_fused(Context context, const Op& first, const Op& second,
                              const std::function<Status(const Context&)>& call) {
  if (first.chosen_backend != second.chosen_backend) return std::nullopt;
  Recording recording;
  context.backend = first.chosen_backend;
  context.recording = &recording;
  context.workspace_query = nullptr;
  if (!call(context) || recording.size() != 1) return std::nullopt;
  Op fused = std::move(RecordingAccess::take_ops(std::move(recording)).front());
  fused.kernels = text("fused ", first.name, " + ", second.name, ": ", fused.kernels);
  return fused;
}

void erase_replaced(Ops& ops) {
  std::erase_if(ops, [](const Op& op) { return op.steps.empty() && !op.foreign_id; });
}

}  // namespace ferrule::graph
