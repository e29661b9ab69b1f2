// The arguments of the elementwise kernel.
#pragma once

#include "ferrule/activation.h"
#include "kernel/rows.h"

namespace ferrule {

enum class ActivationFn : uint8_t { kNone, kSilu, kSigmoid, kGelu, kGeluTanh, kRelu, kRelu2, kTanh };

/// QuickGELU is SiLU with this `alpha`.
inline constexpr float kQuickGeluAlpha = 1.702F;

constexpr ActivationFn activation_fn_of(Activation activation) {
  using enum ActivationFn;
  constexpr ActivationFn kInOrder[] = {kSilu, kSigmoid, kGelu, kGeluTanh, kSilu, kRelu, kRelu2, kTanh};
  return kInOrder[static_cast<int>(activation)];
}

/// out = activation(gate) * factor + addend
struct GateArgs {
  Rows out;
  Rows gate;
  ActivationFn activation;
  Rows factor;
  Rows addend = {};
  Indices addend_ids = {};  // The addend's row for each row of `out`.
  float alpha = 1;          // SiLU is x * sigmoid(alpha * x).
  float limit = 0;
  float factor_offset = 0;
  bool clamps = false;  // The gate is min(gate, limit), and the factor clamp(factor, -limit, limit) + factor_offset.
  bool is_interleaved = false;  // `gate` and `factor` are the same rows of twice the width, with the gates first.

  /// Null if there is no addend, or if the id names no row.
  FERRULE_INLINE const uint8_t* addend_row(int64_t row) const {
    const int64_t id = addend_ids[row];
    return id >= 0 && id < addend.count ? addend.row(id) : nullptr;
  }

  const char* name() const {
    if (activation != ActivationFn::kNone) return factor.exists() ? "glu" : "activation";
    return addend.exists() ? "multiply_add" : "multiply";
  }
};

}  // namespace ferrule
