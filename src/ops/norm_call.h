// What the norms share with their FP8 forms.
#pragma once

#include "ferrule/norm.h"
#include "ops/check.h"
#include "runtime/call.h"

namespace ferrule {

Check check_norm(const char* op, const TensorView& x, const std::optional<TensorView>& weight,
                 const NormOptions& options);

void check_gate(Check& check, const std::optional<TensorView>& gate, const TensorView& x);

/// The plain norm of a checked x that has elements. With `groups`, `out` and x come from `in_groups`.
NormArgs norm_args(Call& call, const TensorView& out, const TensorView& x, const std::optional<TensorView>& weight,
                   const NormOptions& options, int64_t groups = 1);

}  // namespace ferrule
