// What the fusion passes share.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "ferrule/context.h"
#include "graph/op.h"

namespace ferrule::graph {

bool any_reads(std::span<const Op> ops, const TensorView& tensor);
bool any_writes(std::span<const Op> ops, const TensorView& tensor);

/// The position of the last op before `position` that writes any of the tensor's memory.
std::optional<size_t> last_writer(const Ops& ops, size_t position, const TensorView& tensor);

/// The same elements in the same places.
bool is_same_view(const TensorView& one, const TensorView& other);

/// Whether an elementwise kernel may write `out` as it reads `in`.
bool is_same_or_apart(const TensorView& out, const TensorView& in);

/// The op that `call` records, as the replacement of `first` and `second`. Nothing if the call is refused.
std::optional<Op> lower_fused(Context context, const Op& first, const Op& second,
                              const std::function<Status(const Context&)>& call);

/// Drops the ops that a pass has replaced with `Op{}`.
void erase_replaced(Ops& ops);

}  // namespace ferrule::graph
