// Each is computed in fp32 and rounded once. The first input has the shape and dtype of `out`, and may be `out`. The
// others broadcast to it, and may have another float dtype.
#pragma once

#include <optional>

#include "ferrule/context.h"
#include "ferrule/tensor.h"

namespace ferrule {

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
