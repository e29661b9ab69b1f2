// The driver of a fused product. The threads share out the panels of all its parts at once, and each runs the epilogue
// on the columns that it has just computed. The stages are the ordinary kernels, so the bits are theirs.
#pragma once

#include "backends/cpu/gemm/driver.h"

namespace ferrule::cpu {

/// One instruction set's kernels.
struct FusedSteps {
  const GemmSteps* (*gemm)(const MatmulArgs& args);
  Kernel (*choose)(int args_kind, const void* args, const Queue& queue);
  /// Of all tokens. The heads are counted through q, k and v.
  void (*rotate_heads)(const RopeArgs& args, int64_t first_head, int64_t end_head);
};

size_t fused_scratch_bytes(const FusedSteps& steps, const FusedMatmulArgs& args);
void run_fused(const FusedSteps& steps, const FusedMatmulArgs& args, const Queue& queue);

}  // namespace ferrule::cpu
