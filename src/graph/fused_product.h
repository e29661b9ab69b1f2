// A recorded product as the passes grow it: they give it more parts, an epilogue and a prologue.
#pragma once

#include <optional>

#include "graph/rewrite.h"

namespace ferrule::graph {

/// The op as a fused product, which may so far be one part and nothing else. Nothing unless it is a product of few
/// tokens that needs no copies.
std::optional<FusedMatmulArgs> product_of(const Op& op);

/// Whether `view` is all of `rows`, or those rows cut into equal pieces, as into heads.
bool is_same_memory(const Rows& view, const Rows& rows);

/// The part whose result is exactly `view`. A part that has more columns is cut up for that, if there is room.
std::optional<int> isolate_part(FusedMatmulArgs& product, const Rows& view);

/// Adds the parts of a product of the same tokens and experts. Neither may have an epilogue or a prologue.
bool join_parts(FusedMatmulArgs& product, const FusedMatmulArgs& other);

bool has_epilogue(const FusedMatmulArgs& product);

/// Whether neither op writes memory that the other uses, but for what `second` reads of `first`'s results.
bool only_reads_results(const Op& first, const Op& second);

/// Whether two ops may run in either order, or at once.
bool are_independent(const Op& one, const Op& other);

/// Whether the op may move past all of those.
bool can_pass(const Op& op, std::span<const Op> others);

/// What the passes know of two ops that become one. It has no kernel yet.
Op merged(const Op& first, const Op& second);

}  // namespace ferrule::graph
