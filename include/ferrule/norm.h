#pragma once

#include <optional>

#include "ferrule/context.h"
#include "ferrule/tensor.h"

namespace ferrule {

struct NormOptions {
  float eps = 1e-6F;
  /// Added to the weight in fp32. Gemma passes its stored weight and an offset of 1.
  float weight_offset = 0.0F;
};

/// out = x * rsqrt(mean(x^2) + eps) * (weight_offset + weight) over the last axis. `out` may be `x`.
FERRULE_API Status rms_norm(const Context& context, const TensorView& out, const TensorView& x,
                            const std::optional<TensorView>& weight, const NormOptions& options = {});

/// total = x + residual, rounded to the dtype; out = rms_norm(total). Each output may be either input.
FERRULE_API Status add_rms_norm(const Context& context, const TensorView& out, const TensorView& total,
                                const TensorView& x, const TensorView& residual,
                                const std::optional<TensorView>& weight, const NormOptions& options = {});

/// `add_rms_norm` in place: the norm goes to `x` and the sum to `residual`.
FERRULE_API Status add_rms_norm_(const Context& context, const TensorView& x, const TensorView& residual,
                                 const std::optional<TensorView>& weight, const NormOptions& options = {});

}  // namespace ferrule
