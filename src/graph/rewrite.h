// What the fusion passes share.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "ferrule/context.h"
#include "graph/op.h"
#include "runtime/call.h"
#include "runtime/layout.h"

namespace ferrule::graph {

bool any_overlaps(const std::vector<MemoryRange>& ranges, const MemoryRange& range);
bool any_reads(std::span<const Op> ops, const TensorView& tensor);
bool any_writes(std::span<const Op> ops, const TensorView& tensor);

/// The position of the last op before `position` that writes any of the memory.
std::optional<size_t> last_writer(const Ops& ops, size_t position, const MemoryRange& range);

/// The same elements in the same places.
bool is_same_view(const TensorView& one, const TensorView& other);

/// Whether an elementwise kernel may write `out` as it reads `in`.
bool is_same_or_apart(const TensorView& out, const TensorView& in);

/// The op that `call` records, as the replacement of `first` and `second`. Nothing if the call is refused.
std::optional<Op> lower_fused(const Context& context, const Op& first, const Op& second,
                              const std::function<Status(const Context&)>& call);

/// Null unless the op is one kernel, which takes this struct.
template <class Args>
const Args* only_args(const Op& op) {
  return op.steps.size() == 1 ? op.steps[0].args_as<Args>() : nullptr;
}

/// The op with the kernel that `call` records in place of its own. Nothing if its back end has none.
std::optional<Op> with_kernel(const Context& context, Op op, const std::function<Status(const Context&)>& call);

template <class Args>
std::optional<Op> with_args(const Context& context, Op op, const Args& args) {
  const Device device = op.device;
  return with_kernel(context, std::move(op),
                     [&](const Context& lowering) { return Call(lowering, "", device).run(args); });
}

/// Drops the ops that a pass has replaced with `Op{}`.
void erase_replaced(Ops& ops);

}  // namespace ferrule::graph
