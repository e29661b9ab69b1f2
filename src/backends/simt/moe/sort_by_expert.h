// A counting sort of the pairs of a token and an expert, on the device, into the tiles of a grouped GEMM. All pairs of
// a tile share an expert.
//
// The order within an expert differs from run to run, but no result depends on a pair's place in its tile.
#pragma once

#include "backends/simt/simt.h"

namespace ferrule::simt {

/// In place of an expert, for an id below zero and for one past the table.
inline constexpr int kGivesZeros = -1;
inline constexpr int kGivesNans = -2;

FERRULE_INLINE int64_t expert_of(const Indices& ids, int64_t pair, int64_t experts) {
  const int64_t id = ids[pair];
  return id < 0 ? kGivesZeros : (id < experts ? id : kGivesNans);
}

FERRULE_INLINE float result_without(int64_t expert) { return expert == kGivesNans ? quiet_nan() : 0.0F; }

struct PairTile {
  int32_t expert;
  int32_t first;
  int32_t count;  // Zero in the tiles that are left over.
};

/// A run of pairs in tiles. Without experts they stay in order, and there is nothing in memory.
struct Routes {
  /// The sort keeps its counts in local (shared) memory.
  static constexpr int64_t kMaxExperts = 4096;
  static constexpr int64_t kMaxPairs = 1 << 21;

  int64_t first_pair;
  int pairs;
  int tile_size;
  int tile_count;  // The most that there can be.
  PairTile* tiles = nullptr;
  int32_t* order = nullptr;

  static Routes in_order(int64_t first_pair, int64_t pairs, int tile_size) {
    return {first_pair, static_cast<int>(pairs), tile_size, static_cast<int>(ceil_div(pairs, tile_size))};
  }

  /// `scratch` has `bytes()`, or is null while they are only measured.
  static Routes of(const MatmulArgs& args, int64_t first_pair, int64_t pairs, int tile_size, uint8_t* scratch) {
    Routes routes = in_order(first_pair, pairs, tile_size);
    if (!args.has_experts) return routes;
    const int64_t partly_full = min_of(args.experts + 2, pairs);
    routes.tile_count = static_cast<int>(partly_full + (pairs - partly_full) / tile_size);
    if (scratch == nullptr) return routes;
    routes.order = reinterpret_cast<int32_t*>(scratch);
    routes.tiles = reinterpret_cast<PairTile*>(routes.order + pairs);
    return routes;
  }

  size_t bytes(const MatmulArgs& args) const {
    return args.has_experts ? round_up(pairs * sizeof(int32_t) + tile_count * sizeof(PairTile), kScratchAlignment) : 0;
  }

  FERRULE_INLINE PairTile tile(int index) const {
    return tiles != nullptr ? tiles[index]
                            : PairTile{0, index * tile_size, min_of(tile_size, pairs - index * tile_size)};
  }

  FERRULE_INLINE int64_t pair(int slot) const { return first_pair + (order != nullptr ? order[slot] : slot); }
};

/// One work-group (block) is enough: the ids are a thousandth of the bytes that their GEMMs read.
template <class Simt>
struct Route {
  static constexpr int kMaxThreads = 1024;
  static constexpr bool kDependentLaunch = true;
  Routes routes;
  Indices ids;
  int experts;

  static void launch(const MatmulArgs& args, const Routes& routes, const Queue& queue) {
    if (!args.has_experts) return;
    const auto experts = static_cast<int>(args.experts);
    Simt::launch(queue, {1, min_of(kMaxThreads, Simt::limits(queue).max_threads), (experts + 4) * 4},
                 Route{routes, args.expert_ids, experts});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    auto* taken = reinterpret_cast<uint32_t*>(simt.local());  // Slots, and tiles.
    uint32_t* counts = taken + 2 - kGivesNans;
    const auto for_each = [&](int first, int end, const auto& visit) FERRULE_INLINE_LAMBDA {
      for (int i = first + simt.thread(); i < end; i += simt.threads()) visit(i);
      simt.barrier();
    };
    // Several ids are loaded before the first is used.
    const auto for_each_pair = [&](const auto& visit) FERRULE_INLINE_LAMBDA {
      constexpr int kAtOnce = 4;
      for_each(0, ceil_div(routes.pairs, kAtOnce), [&](int run) FERRULE_INLINE_LAMBDA {
        int chosen[kAtOnce];
        FERRULE_UNROLL
        for (int i = 0; i < kAtOnce; ++i)
          chosen[i] = static_cast<int>(
              expert_of(ids, routes.first_pair + min_of(run * kAtOnce + i, routes.pairs - 1), experts));
        FERRULE_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          if (run * kAtOnce + i < routes.pairs) visit(run * kAtOnce + i, simt.local_atomic_add(counts + chosen[i], 1));
        }
      });
    };

    for_each(0, experts + 4, [&](int i) FERRULE_INLINE_LAMBDA { taken[i] = 0; });
    simt.await_earlier_kernels();
    for_each_pair([](int /*pair*/, uint32_t /*rank*/) FERRULE_INLINE_LAMBDA {});
    for_each(kGivesNans, experts, [&](int expert) FERRULE_INLINE_LAMBDA {
      const auto count = static_cast<int>(counts[expert]);
      if (count == 0) return;
      const auto first = static_cast<int>(simt.local_atomic_add(taken, count));
      PairTile* tile = routes.tiles + simt.local_atomic_add(taken + 1, ceil_div(count, routes.tile_size));
      for (int done = 0; done < count; done += routes.tile_size)
        *tile++ = {expert, first + done, min_of(routes.tile_size, count - done)};
      counts[expert] = first;
    });
    for_each_pair([&](int pair, uint32_t slot) FERRULE_INLINE_LAMBDA { routes.order[slot] = pair; });
    for_each(static_cast<int>(taken[1]), routes.tile_count, [&](int i) FERRULE_INLINE_LAMBDA { routes.tiles[i] = {}; });
  }
};

}  // namespace ferrule::simt
