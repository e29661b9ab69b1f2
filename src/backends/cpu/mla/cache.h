// Writes rows into a paged cache, and gathers them out of it.
#pragma once

#include <algorithm>

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/values.h"
#include "kernel/mla_host.h"

namespace ferrule::cpu {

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
  parallel_for(queue, kOwners, args.tokens * args.heads * cache.width / 2, [&](int64_t begin, int64_t end) {
    for (int64_t token = 0; token < args.tokens; ++token) {
      const int64_t owner = args.slots[token] / kOwnedRun % kOwners;
      if (args.slots[token] < 0 || owner < begin || owner >= end) continue;
      for (int64_t head = 0; head < args.heads; ++head) {
        uint8_t* row = cache.slot(args.slots[token]) + head * args.head_pitch;
        write(row, args.latent, token * args.heads + head);
        if (args.k_rope.width > 0)
          write(row + args.latent.width * size_of(cache.dtype), args.k_rope, token * args.heads + head);
      }
    }
  });
}

inline void slot_table(const SlotTableArgs& args, const Queue& queue) {
  check_indices(args);
  parallel_for(queue, args.table.count, 16 * args.slots.width, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) make_slot_table(args, token);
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
