// The arguments of the elementwise kernel.
#pragma once

#include "ferrule/activation.h"
#include "kernel/rows.h"

namespace ferrule {

enum class ActivationFn : uint8_t { kNone, kSilu, kSigmoid, kGelu };

constexpr ActivationFn activation_fn_of(Activation activation) {
  return activation == Activation::kSilu ? ActivationFn::kSilu : ActivationFn::kSigmoid;
}

/// out = curve(gate) * factor + addend
struct GateArgs {
  Rows out;
  Rows gate;
  ActivationFn activation;
  Rows factor;
  Rows addend = {};

  const char* name() const {
    if (activation != ActivationFn::kNone) return factor.exists() ? "glu" : "activation";
    return addend.exists() ? "multiply_add" : "multiply";
  }
};

}  // namespace ferrule
