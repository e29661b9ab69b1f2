// What the ops on GGUF weights share.
#pragma once

#include "ferrule/quant.h"
#include "ops/check.h"
#include "runtime/call.h"

namespace ferrule {

/// Checks that `type` is one of those that `is_allowed`, and lists them if not.
void check_quant_type(Check& check, QuantType type, bool (*is_allowed)(QuantType));

void check_layout(Check& check, WeightLayout layout, const Weight& weight);

void check_weight(Check& check, const Weight& weight);

/// As `check_weight`, and that it has two dimensions.
void check_matrix(Check& check, const Weight& weight);

/// A float tensor as a weight of its own type.
Weight as_weight(const TensorView& values);

/// The values in a row of a checked weight.
int64_t width_of(const Weight& weight);

/// A checked weight, addressable by kernels and in its own layout.
WeightRows stored_rows(Call& call, const Weight& weight);

/// A checked weight, in a layout that the call's back end reads.
WeightRows readable_rows(Call& call, const Weight& weight);

}  // namespace ferrule
