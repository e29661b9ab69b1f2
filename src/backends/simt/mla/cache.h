// Writes rows into a paged cache, and gathers them out of it.
#pragma once

#include "backends/simt/mla/merge_shares.h"

namespace ferrule::simt {

/// A thread for each pack of either half of a row.
template <class Simt>
struct WriteCache {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kDependentLaunch = true;
  WriteCacheArgs args;
  int64_t latent_span;

  static void run(const WriteCacheArgs& args, const Queue& queue) {
    const int64_t span = round_up(args.latent.width, kPack);
    Simt::launch(queue, thread_per_run(args.tokens * args.heads, span + args.k_rope.width, kPack),
                 WriteCache{args, span});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const RowRun run = row_run<kPack>(simt, latent_span + args.k_rope.width);
    simt.await_earlier_kernels();
    const int64_t token = args.heads == 1 ? run.row : divide(run.row, args.heads);
    if (token >= args.tokens) return;
    const int64_t slot = args.slots[token];
    const bool is_latent = run.first < latent_span;
    const int64_t first = is_latent ? run.first : run.first - latent_span;
    const int64_t count = is_latent ? args.latent.width - first : run.count;
    const Pack values = load_floats<kPack>(simt, is_latent ? args.latent.row(run.row) : args.k_rope.row(run.row),
                                           is_latent ? args.latent.dtype : args.k_rope.dtype, first, count);
    if (slot < 0 || slot >= args.cache.slots()) return;
    uint8_t* row = args.cache.slot(slot) + (run.row - token * args.heads) * args.head_pitch;
    const int64_t at = is_latent ? first : args.latent.width + first;
    if (args.cache.scale == nullptr) return store_floats(simt, row, args.cache.dtype, at, values, count);
    const float scale = *args.cache.scale;
    FERRULE_UNROLL
    for (int i = 0; i < kPack; ++i) {
      if (i < count) row[at + i] = static_cast<uint8_t>(fp8_code(values[i] / scale));
    }
  }
};

/// A sub-group (warp) for each row.
template <class Simt>
struct GatherCache {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kDependentLaunch = true;
  GatherCacheArgs args;

  static void run(const GatherCacheArgs& args, const Queue& queue) {
    Simt::launch(queue, thread_per_item(args.out.count * Simt::kLanes), GatherCache{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const PagedKeys& keys = args.keys;
    const int64_t row = global_thread(simt) / Simt::kLanes;
    simt.await_earlier_kernels();
    const int64_t sequence = last_at_most(simt, keys.sequences + 1, row,
                                          [&](int64_t each) FERRULE_INLINE_LAMBDA { return args.starts[each]; });
    if (row >= args.out.count) return;
    const bool is_padding = sequence == keys.sequences;
    const auto key = static_cast<int>(row - args.starts[sequence]);
    const int64_t page = !is_padding && keys.fits(sequence) ? keys.page(sequence, keys.column(key)) : -1;
    const Pack scale = filled<kPack>(scale_or_one(keys.cache.scale));
    FERRULE_NO_UNROLL
    for (int64_t at = simt.lane() * kPack; at < args.out.width; at += Simt::kLanes * kPack) {
      const int64_t count = args.out.width - at;
      Pack values = filled<kPack>(is_padding ? 0.0F : quiet_nan());
      if (keys.exists(page)) values = load_values(simt, keys.row_in(page, key), keys.cache.dtype, at, count) * scale;
      store_floats(simt, args.out.row(row), args.out.dtype, at, values, count);
    }
  }
};

}  // namespace ferrule::simt
