// Each is computed in fp32 and rounded once. The first input has the shape and dtype of `out`, and may be `out`. The
// others broadcast to it, and may have another float dtype.
#pragma once

#include <optional>

#include "ferrule/activation.h"
#include "ferrule/context.h"
#include "ferrule/tensor.h"

namespace ferrule {

/// out = kind(x)
FERRULE_API Status activation(const Context& context, const TensorView& out, const TensorView& x, Activation kind);

/// gpt-oss has an alpha of 1.702, a limit of 7 and an offset of 1.
struct GluOptions {
  Activation kind = Activation::kSilu;
  /// Only for SiLU, which becomes x * sigmoid(alpha * x).
  float alpha = 1;
  std::optional<float> limit = {};
  float up_offset = 0;
};

/// out = kind(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset). If `gate` and `up` are the even and odd
/// columns of one tensor, they are read in place.
FERRULE_API Status glu(const Context& context, const TensorView& out, const TensorView& gate, const TensorView& up,
                       const GluOptions& options = {});

/// out = SiLU(gate) * up
FERRULE_API Status swiglu(const Context& context, const TensorView& out, const TensorView& gate, const TensorView& up);

/// out = GELU(gate) * up, with GELU's tanh form.
FERRULE_API Status geglu(const Context& context, const TensorView& out, const TensorView& gate, const TensorView& up);

/// out = sigmoid(gate) * up
FERRULE_API Status sigmoid_glu(const Context& context, const TensorView& out, const TensorView& gate,
                               const TensorView& up);

/// out = x * factor + addend
FERRULE_API Status multiply_add(const Context& context, const TensorView& out, const TensorView& x,
                                const std::optional<TensorView>& factor, const std::optional<TensorView>& addend);

}  // namespace ferrule
