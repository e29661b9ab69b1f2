// The passes of `Recording::optimize`, in the order in which they run.
#pragma once

#include "ferrule/context.h"
#include "graph/buffers.h"

namespace ferrule::graph {

/// Removes the ops that write only temporaries that no later op reads.
void remove_dead_ops(Ops& ops, const Buffers& buffers);

/// Takes out and returns the ops whose results are the same in every replay.
Ops hoist_constant_ops(Ops& ops, const Buffers& buffers);

/// An activation and the multiplication that alone reads it become `glu`.
void fuse_glu(Ops& ops, const Buffers& buffers, const Context& context);

/// A bias, a residual, an activation with or without a gate, or RoPE with the cache's write joins its products.
void fuse_epilogues(Ops& ops, const Context& context);

/// Products of the same tokens become one.
void fuse_sibling_products(Ops& ops, const Context& context);

/// An addition and the `rms_norm` of its sum become `add_rms_norm`.
void fuse_add_rms_norm(Ops& ops, const Context& context);

/// An RMS norm, or the choice of experts, joins the product that reads it.
void fuse_prologues(Ops& ops, const Context& context);

/// The norms of the heads of q, k and v join the RoPE that reads them.
void fuse_head_norms(Ops& ops, const Context& context);

/// The pass of `Recording::move_caches`. If it fails, the ops are of no more use.
bool move_caches(Ops& ops, std::span<const MovedTensor> moves, const Context& context);

}  // namespace ferrule::graph
