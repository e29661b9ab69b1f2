#pragma once

#include <optional>

#include "ferrule/context.h"
#include "ferrule/tensor.h"

namespace ferrule {

/// out [..., N] = x [..., K] times the transpose of a float weight [N, K], with neither rounded. The bias [N] is added
/// to the rounded product.
FERRULE_API Status linear(const Context& context, const TensorView& out, const TensorView& x, const TensorView& weight,
                          const std::optional<TensorView>& bias = {});

}  // namespace ferrule
