// Writes rows into MLA's paged latent cache, and gathers them out of it.
#pragma once

#include <algorithm>

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/vectors.h"
#include "kernel/mla_host.h"

namespace ferrule::cpu {

/// Calls `visit(index, lanes, floats)` for each vector of a row of floats or FP8 codes.
template <class Simd, class Visit>
FERRULE_INLINE void for_each_value(const uint8_t* row, DType dtype, int64_t count, const Visit& visit) {
  if (dtype == DType::kFloat8E4M3) {
    return for_each_vector<Simd>(0, count, [&](int64_t i, int64_t lanes) FERRULE_INLINE_LAMBDA {
      uint8_t codes[Simd::kLanes] = {};
      memcpy(codes, row + i, lanes);
      visit(i, lanes, fp8_value<typename Simd::Floats>(Simd::load_bytes(codes)));
    });
  }
  on_float_type(dtype, [&]<class T>(T) FERRULE_INLINE_LAMBDA {
    for_each_vector<Simd>(0, count, [&](int64_t i, int64_t lanes) FERRULE_INLINE_LAMBDA {
      visit(i, lanes, load_some<Simd>(reinterpret_cast<const T*>(row) + i, lanes));
    });
  });
}

template <class Simd, class T>
void read_values(T* to, const uint8_t* row, DType dtype, int64_t count, float factor) {
  for_each_value<Simd>(row, dtype, count,
                       [&](int64_t i, int64_t lanes, typename Simd::Floats values)
                           FERRULE_INLINE_LAMBDA { store_some<Simd>(to + i, lanes, values * factor); });
}

template <class Simd>
void write_values(uint8_t* to, DType to_dtype, const uint8_t* row, DType dtype, int64_t count, float factor) {
  on_float_type(to_dtype, [&]<class T>(T) { read_values<Simd>(reinterpret_cast<T*>(to), row, dtype, count, factor); });
}

template <class Simd>
void write_cache(const WriteCacheArgs& args, const Queue& queue) {
  check_indices(args);
  const PagedCache& cache = args.cache;
  const auto write = [&](uint8_t* to, const Rows& rows, int64_t token) {
    if (cache.scale == nullptr) return write_values<Simd>(to, cache.dtype, rows.row(token), rows.dtype, rows.width, 1);
    for_each_value<Simd>(rows.row(token), rows.dtype, rows.width,
                         [&](int64_t i, int64_t lanes, typename Simd::Floats values) FERRULE_INLINE_LAMBDA {
                           uint8_t codes[Simd::kLanes];
                           Simd::store_bytes(codes, fp8_code<typename Simd::Words>(values / *cache.scale));
                           memcpy(to + i, codes, lanes);
                         });
  };
  // Each slot belongs to one thread, so two writes to the same slot never mix.
  constexpr int kOwners = 8;
  constexpr int kOwnedRun = 16;
  parallel_for(queue, kOwners, args.tokens * cache.width / 2, [&](int64_t begin, int64_t end) {
    for (int64_t token = 0; token < args.tokens; ++token) {
      const int64_t owner = args.slots[token] / kOwnedRun % kOwners;
      if (args.slots[token] < 0 || owner < begin || owner >= end) continue;
      uint8_t* row = cache.slot(args.slots[token]);
      write(row, args.latent, token);
      write(row + args.latent.width * size_of(cache.dtype), args.k_rope, token);
    }
  });
}

template <class Simd>
void gather_cache(const GatherCacheArgs& args, const Queue& queue) {
  check_indices(args);
  const PagedKeys& keys = args.keys;
  parallel_for(queue, args.out.count, 2 * args.out.row_bytes(), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t sequence = std::upper_bound(args.starts, args.starts + keys.sequences + 1, row) - args.starts - 1;
      if (sequence == keys.sequences) {
        memset(args.out.row(row), 0, args.out.row_bytes());
      } else {
        write_values<Simd>(args.out.row(row), args.out.dtype,
                           keys.row(sequence, static_cast<int>(row - args.starts[sequence])), keys.cache.dtype,
                           args.out.width, scale_or_one(keys.cache.scale));
      }
    }
  });
}

}  // namespace ferrule::cpu
