// The norms of the heads of q, k and v, and RoPE on their results, as one kernel. Only a pass of a recording makes one.
// It writes all that those ops would, rounded in the same places.
#pragma once

#include "kernel/attention_args.h"
#include "kernel/norm_args.h"

namespace ferrule {

struct NormRopeArgs {
  static constexpr int kParts = 3;

  /// Each gives that input of `rope`, or does not exist. It has no gate, no residual, and one row of weights.
  NormArgs norms[kParts];
  RopeArgs rope;
};

}  // namespace ferrule
