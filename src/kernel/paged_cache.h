// A paged cache, and the arguments of the kernels that only move or count its rows.
#pragma once

#include "base/float16.h"
#include "base/float8.h"
#include "kernel/rows.h"

namespace ferrule {

/// An element of a float type, or an FP8 code's value.
FERRULE_INLINE float load_value(const uint8_t* row, DType dtype, int64_t index) {
  return dtype == DType::kFloat8E4M3 ? fp8_value(uint32_t{row[index]}) : load_float(row, dtype, index);
}

FERRULE_INLINE float scale_or_one(const float* scale) { return scale == nullptr ? 1.0F : *scale; }

struct PagedCache {
  uint8_t* data;
  int64_t pages;
  int64_t page_pitch;
  int64_t row_pitch;
  Divisor page_size;
  int width;
  DType dtype;
  const float* scale;

  FERRULE_HOST_INLINE int64_t slots() const { return pages * page_size.value; }

  FERRULE_INLINE uint8_t* slot(int64_t index) const {
    const int64_t page = divide(index, page_size.value);
    return data + page * page_pitch + (index - page * page_size.value) * row_pitch;
  }

  bool aligned_to(int bytes) const { return (reinterpret_cast<int64_t>(data) | page_pitch | row_pitch) % bytes == 0; }
};

/// Sequences in a cache.
struct PagedKeys {
  static constexpr int kMaxLength = 1 << 30;

  PagedCache cache;
  Rows table;
  Indices lengths;
  int64_t sequences;
  int capacity;
  bool are_pages_checked = false;

  FERRULE_INLINE bool fits(int64_t sequence) const { return lengths[sequence] >= 0 && lengths[sequence] <= capacity; }
  /// 0 unless it fits.
  FERRULE_INLINE int length(int64_t sequence) const { return fits(sequence) ? static_cast<int>(lengths[sequence]) : 0; }

  FERRULE_INLINE int column(int key) const { return static_cast<int>(cache.page_size.divide(key)); }
  FERRULE_INLINE int64_t page(int64_t sequence, int column) const {
    return Indices{table.row(sequence), table.dtype}[column];
  }
  /// Its low 32 bits, which take a load and no other instruction. So a thread can go on while that is in flight.
  FERRULE_INLINE int32_t page_bits(int64_t sequence, int column) const {
    return table.row<int32_t>(sequence)[column * (table.dtype == DType::kInt32 ? 1U : 2U)];
  }
  FERRULE_INLINE bool exists(int64_t page) const { return page >= 0 && page < cache.pages; }

  /// Page 0 stands in for one that does not exist.
  FERRULE_INLINE const uint8_t* row_in(const PagedCache& rows, int64_t page, int key) const {
    const int within = key - column(key) * static_cast<int>(cache.page_size.value);
    return rows.data + (exists(page) ? page : 0) * rows.page_pitch + within * rows.row_pitch;
  }
  FERRULE_INLINE const uint8_t* row_in(int64_t page, int key) const { return row_in(cache, page, key); }
  FERRULE_INLINE const uint8_t* row(int64_t sequence, int key) const {
    return row_in(page(sequence, column(key)), key);
  }
};

/// A row of the cache is one of `latent`, and then one of `k_rope`. Those have a row for each token and head.
struct WriteCacheArgs {
  PagedCache cache;
  Rows latent;
  Rows k_rope;
  Indices slots;
  int64_t tokens;
  int64_t heads = 1;
  int64_t head_pitch = 0;  // In the cache.
};

struct GatherCacheArgs {
  Rows out;
  PagedKeys keys;
  const int64_t* starts;  // Each sequence's first row, and the end of the last.
};

/// out = the sum of the costs before each sequence, then that of all, and then the largest cost.
struct PlanArgs {
  /// The unit of a decode's work.
  static constexpr int kTileKeys = 64;
  /// What starting and ending a sequence is worth in tiles.
  static constexpr int kOverhead = 2;

  int64_t* out;
  Indices lengths;
  int64_t sequences;
  bool in_tiles;                          // Otherwise a length is its own cost.
  int most_keys = PagedKeys::kMaxLength;  // That a sequence's queries see.

  FERRULE_INLINE int cost(int64_t sequence) const {
    const auto length = static_cast<int>(min_of<int64_t>(max_of<int64_t>(lengths[sequence], 0), most_keys));
    return in_tiles ? kOverhead + max_of(ceil_div(length, kTileKeys), 1) : length;
  }
};

}  // namespace ferrule
