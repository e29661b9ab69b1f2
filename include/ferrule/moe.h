// What comes before and after the products of a mixture of experts.
#pragma once

#include "ferrule/context.h"
#include "ferrule/tensor.h"

namespace ferrule {

/// `ids` [..., k] (int32 or int64) = the experts with the largest `logits` [..., E], in falling order, and the lower
/// one of a tie first. `weights` [..., k] = their softmax over all experts, or with `normalize` over the chosen ones.
FERRULE_API Status moe_route(const Context& context, const TensorView& weights, const TensorView& ids,
                             const TensorView& logits, bool normalize = true);

/// out [..., N] = the sum of `results` [..., k, N], each times its one of `weights` [..., k].
FERRULE_API Status moe_combine(const Context& context, const TensorView& out, const TensorView& results,
                               const TensorView& weights);

}  // namespace ferrule
