// Paged caches. Slot s is row s % page size of page s / page size.
#pragma once

#include <optional>

#include "ferrule/tensor.h"

namespace ferrule {

struct CachePages {
  /// [pages, page size, ...]
  TensorView pages;
  /// One float32, for a cache of FP8 codes and no other. They stand for value / scale.
  std::optional<TensorView> scale = {};
};

/// Indices, as everywhere, are int32 or int64.
struct PagedSequences {
  /// [B, columns]: each sequence's pages. Those past its length are not read.
  TensorView block_table;
  /// [B]
  TensorView lengths;
};

}  // namespace ferrule
