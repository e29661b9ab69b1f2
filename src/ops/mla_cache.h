// The latent cache as an argument.
#pragma once

#include "ferrule/mla.h"
#include "ops/check.h"
#include "runtime/call.h"

namespace ferrule {

/// `codes` is of a float type, or of FP8 with its scale.
void check_scaled(Check& check, const char* name, const TensorView& codes, const char* scale_name,
                  const std::optional<TensorView>& scale);

void check_sequences(Check& check, const LatentCache& cache, const PagedSequences& sequences);

const float* scale_of(Call& call, const std::optional<TensorView>& scale);

PagedKeys paged_keys(Call& call, const LatentCache& cache, const PagedSequences& sequences);

/// Runs the plan's kernel first, into the workspace.
const int64_t* plan_first(Call& call, const PagedKeys& keys, bool in_tiles);

}  // namespace ferrule
