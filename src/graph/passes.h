// The passes of `Recording::optimize`, in the order in which they run.
#pragma once

#include "ferrule/context.h"
#include "graph/buffers.h"

namespace ferrule::graph {

/// Removes the ops that write only temporaries that no later op reads.
void remove_dead_ops(Ops& ops, const Buffers& buffers);

/// Takes out and returns the ops whose results are the same in every replay.
Ops hoist_constant_ops(Ops& ops, const Buffers& buffers);

/// An addition and the `rms_norm` of its sum become `add_rms_norm`.
void fuse_add_rms_norm(Ops& ops, const Context& context);

/// An activation and the multiplication that alone reads it become `glu`.
void fuse_glu(Ops& ops, const Buffers& buffers, const Context& context);

}  // namespace ferrule::graph
