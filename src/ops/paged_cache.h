// A paged cache as an argument.
#pragma once

#include "ferrule/paged.h"
#include "ops/check.h"
#include "runtime/call.h"

namespace ferrule {

/// `codes` is of a float type, or of FP8 with its scale.
void check_scaled(Check& check, const char* name, const TensorView& codes, const char* scale_name,
                  const std::optional<TensorView>& scale);

/// Its pages have this rank.
void check_cache(Check& check, const CachePages& cache, int rank = 3, const char* name = "cache",
                 const char* scale_name = "cache_scale");

void check_sequences(Check& check, const PagedSequences& sequences);

const float* scale_of(Call& call, const std::optional<TensorView>& scale);

/// `rows` are those of the pages. If a slot has several heads, this is the cache of the first.
PagedCache paged_cache(Call& call, const CachePages& cache, const Rows& rows);

PagedKeys paged_keys(Call& call, const PagedCache& cache, const PagedSequences& sequences);

/// Runs the plan's kernel first, into the workspace.
const int64_t* plan_first(Call& call, const PagedKeys& keys, bool in_tiles, int most_keys = PagedKeys::kMaxLength);

}  // namespace ferrule
