#pragma once

#include <optional>

#include "ferrule/activation.h"
#include "ferrule/context.h"
#include "ferrule/tensor.h"

namespace ferrule {

struct NormOptions {
  float eps = 1e-6F;
  /// Added to the weight in fp32. Gemma passes its stored weight and an offset of 1.
  float weight_offset = 0.0F;
};

struct LayerNormOptions {
  float eps = 1e-5F;
  /// Added to the weight in fp32.
  float weight_offset = 0.0F;
};

enum class Route : std::uint8_t {
  /// Fused, unless FERRULE_SPLIT_GATED_RMS_NORM was 1 when the library loaded and x is a matrix of 1024 rows or more.
  kAuto = 0,
  kFused = 1,
  /// The plain norm, the activation and a multiplication, each a kernel. It needs workspace of the gate's size.
  kSplit = 2,
};

struct GatedNormOptions {
  float eps = 1e-6F;
  Activation activation = Activation::kSilu;
  /// Otherwise the gate multiplies x, and the norm is of that product.
  bool norm_before_gate = true;
  /// The channels that share a mean. By default, all.
  std::optional<std::int64_t> group_size = std::nullopt;
  Route route = Route::kAuto;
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

/// out = rms_norm(x) * activation(gate), rounded once. `out` may be either input.
FERRULE_API Status gated_rms_norm(const Context& context, const TensorView& out, const TensorView& x,
                                  const std::optional<TensorView>& gate, const std::optional<TensorView>& weight,
                                  const GatedNormOptions& options = {});

/// out = (x - mean(x)) * rsqrt(variance(x) + eps) * (weight_offset + weight) + bias over the last axis. `out` may be
/// `x`.
FERRULE_API Status layer_norm(const Context& context, const TensorView& out, const TensorView& x,
                              const std::optional<TensorView>& weight, const std::optional<TensorView>& bias = {},
                              const LayerNormOptions& options = {});

}  // namespace ferrule
