// The arguments of the elementwise kernel.
#pragma once

#include "ferrule/activation.h"
#include "kernel/rows.h"

namespace ferrule {

enum class Curve : uint8_t { kNone, kSilu, kSigmoid, kGelu };

constexpr Curve curve_of(Activation activation) {
  return activation == Activation::kSilu ? Curve::kSilu : Curve::kSigmoid;
}

/// out = curve(gate) * factor + addend
struct GateArgs {
  Rows out;
  Rows gate;
  Curve curve;
  Rows factor;
  Rows addend = {};

  const char* name() const {
    if (curve != Curve::kNone) return factor.exists() ? "glu" : "activation";
    return addend.exists() ? "multiply_add" : "multiply";
  }
};

}  // namespace ferrule
