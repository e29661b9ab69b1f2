// Quantisation to float8_e4m3fn, where x ~ q * scale. Scales are fp32.
#pragma once

#include <limits>
#include <variant>

#include "ferrule/norm.h"

namespace ferrule {

/// The values that share a scale.
enum class ScalePer : std::uint8_t {
  kTensor = 0,  // The op writes a `scale` of shape [1],
  kToken = 1,   // of shape [..., 1],
  kGroup = 2,   // or of shape [..., K / group_size].
  kGiven = 3,   // The op reads `scale`, whose shape says which of those it is.
};

/// A new scale is max(min(amax, scale_ub) / 448, 1 / (448 * 512)), with amax over the finite values.
struct Fp8Options {
  ScalePer per = ScalePer::kToken;
  std::int64_t group_size = 128;
  /// A number, or a tensor of one element.
  std::variant<float, TensorView> scale_ub = std::numeric_limits<float>::infinity();
};

/// q = x / scale, clamped to +-448 and rounded to nearest even.
FERRULE_API Status quantize_fp8(const Context& context, const TensorView& q, const TensorView& scale,
                                const TensorView& x, const Fp8Options& options);

/// `quantize_fp8` of `rms_norm(x)`, which a gate multiplies by its SiLU.
FERRULE_API Status rms_norm_fp8(const Context& context, const TensorView& q, const TensorView& scale,
                                const TensorView& x, const std::optional<TensorView>& gate,
                                const std::optional<TensorView>& weight, const NormOptions& norm_options = {},
                                const Fp8Options& options = {});

/// residual += x, and then `quantize_fp8` of `rms_norm(residual)`.
FERRULE_API Status add_rms_norm_fp8_(const Context& context, const TensorView& q, const TensorView& scale,
                                     const TensorView& x, const TensorView& residual,
                                     const std::optional<TensorView>& weight, const NormOptions& norm_options = {},
                                     const Fp8Options& options = {});

/// `quantize_fp8`, with a given scale, of `q_nope` and `q_rope` joined along the last axis.
FERRULE_API Status concat_quantize_fp8(const Context& context, const TensorView& q, const TensorView& q_nope,
                                       const TensorView& q_rope, const TensorView& scale);

}  // namespace ferrule
