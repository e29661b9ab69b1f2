// A few tokens' products, with the ops before and after them, as one kernel. Only the passes of a recording make one.
//
// It holds the arguments of the ops that it replaces, and writes all that they would, rounded in the same places. So
// the passes need not know who else reads an intermediate result.
#pragma once

#include "kernel/attention_args.h"
#include "kernel/gate_args.h"
#include "kernel/matmul_args.h"
#include "kernel/moe_args.h"
#include "kernel/norm_args.h"

namespace ferrule {

/// The stages run in the order of the members. One whose output does not exist is left out. All activations have one
/// dtype, and all rows of a token one level.
struct FusedMatmulArgs {
  static constexpr int kMaxParts = 3;
  static constexpr int64_t kMaxTokens = 64;
  /// A weight is cut into parts only at multiples of this many rows, which is a panel of the CPU's layout.
  static constexpr int64_t kRowUnit = 16;

  /// All parts have the same x and the same experts.
  struct Part {
    MatmulArgs product;
    GateArgs sum;  // Adds a bias or a residual to the product.

    const Rows& result() const { return sum.out.exists() ? sum.out : product.out; }
  };

  NormArgs norm;         // Gives x. It has no gate, and one row of weights.
  TopExpertsArgs route;  // Gives the experts' ids.
  Part parts[kMaxParts];
  int part_count;
  GateArgs gate;  // Of the first part's result. If there is a second part, its result is the factor.
  RopeArgs rope;  // Of the three parts' results, in halves, with the cache's write.

  const MatmulArgs& first() const { return parts[0].product; }
  bool is_gated() const { return gate.out.exists() && part_count == 2; }
  bool has_rope() const { return rope.q.exists(); }
};

}  // namespace ferrule
