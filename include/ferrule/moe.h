// What comes before and after the products of a mixture of experts.
#pragma once

#include <optional>

#include "ferrule/context.h"
#include "ferrule/tensor.h"

namespace ferrule {

/// All but `normalize` are DeepSeek's ways of choosing and weighting.
struct RouteOptions {
  bool normalize = true;
  /// A score is the sigmoid of a logit, and not the softmax. With `normalize`, the chosen ones sum to 1.
  bool sigmoid = false;
  /// [E], added to the sigmoids for the choice but not for the weights.
  std::optional<TensorView> bias = {};
  /// Only the best `top_groups` of so many runs of experts take part. A group counts as its best score, or with a bias
  /// as the sum of its best two.
  std::int64_t groups = 1;
  std::int64_t top_groups = 1;
  /// Of the weights.
  float scale = 1;
};

/// `ids` [..., k] (int32 or int64) = the experts with the largest `logits` [..., E], in falling order, and the lower
/// one of a tie first. `weights` [..., k] = their softmax over all experts, or with `normalize` over the chosen ones.
FERRULE_API Status moe_route(const Context& context, const TensorView& weights, const TensorView& ids,
                             const TensorView& logits, const RouteOptions& options = {});

/// out [..., N] = the sum of `results` [..., k, N], each times its one of `weights` [..., k].
FERRULE_API Status moe_combine(const Context& context, const TensorView& out, const TensorView& results,
                               const TensorView& weights);

}  // namespace ferrule
