// MLA prefill on Hopper, after FlashAttention-3.
//
// Tile: 128 queries by 128 keys, with 192 channels for QK^T and 128 for PV.
//
// Pipeline: a producer warp fetches keys and values with TMA, into two stages of shared memory each. Two consumer warp
// groups have 64 queries each, and issue their wgmmas in ping-pong order. Each computes the softmax of one tile while
// PV of the previous tile runs.
#include <stdexcept>

#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/attention/online_softmax.cuh"
#include "backends/cuda/mla/shapes.h"
#include "backends/cuda/primitives/wgmma.cuh"

namespace ferrule::cuda {
namespace {

constexpr int kTileTokens = 128;

struct Maps {
  TensorMap q;
  TensorMap k;
  TensorMap v;
};

std::optional<Maps> maps_of(const MlaPrefillArgs& args, const Queue& queue) {
  const auto q = map_heads(args.q, args.heads, kTileTokens, queue);
  const auto k = map_heads(args.k, args.heads, kTileTokens, queue);
  const auto v = map_heads(args.v, args.heads, kTileTokens, queue);
  if (!q || !k || !v) return {};
  return Maps{*q, *k, *v};
}

template <class T>
struct WgmmaPrefill {
  using Work = simt::FlashWork<MlaPrefillArgs>;
  using Tile = SwizzledTile<kTileTokens>;
  using Scores = Array<float, kTileTokens / 2>;
  using Probabilities = Array<Words4, kTileTokens / 16>;
  using Accumulators = Array<float, kValueWidth / 2>;
  static constexpr int kMaxThreads = 3 * kWarpGroup;
  static constexpr int kCoreThreads = kMaxThreads;
  static constexpr bool kDependentLaunch = true;
  static constexpr int kStages = 2;
  static constexpr int kConsumerWarps = 2 * kWarpGroup / Simt::kLanes;

  struct Ring {
    Mbarrier full[kStages];
    Mbarrier empty[kStages];

    FERRULE_INLINE void await_full(int tile) { full[tile % kStages].await(tile / kStages % 2); }
    FERRULE_INLINE void await_empty(int tile) { empty[tile % kStages].await((tile / kStages + 1) % 2); }
    FERRULE_INLINE void release(int tile) {
      if (Simt::lane() == 0) empty[tile % kStages].arrive();
    }
  };

  struct SharedStorage {
    uint8_t queries[2 * kKeyWidth * kTileTokens];
    uint8_t keys[kStages][2 * kKeyWidth * kTileTokens];
    uint8_t values[kStages][2 * kValueWidth * kTileTokens];
    Mbarrier has_queries;
    Ring key_ring;
    Ring value_ring;
  };

  Maps maps;
  Work work;

  static Work work_for(const MlaPrefillArgs& args, const Queue& /*queue*/) { return {args, kTileTokens}; }

  static void launch(const Work& work, const Queue& queue) {
    const std::optional<Maps> maps = maps_of(work.args, queue);
    if (!maps) throw std::runtime_error("the driver refused to describe q, k and v");
    Simt::launch(queue, {work.groups(), kMaxThreads, sizeof(SharedStorage)}, WgmmaPrefill{*maps, work});
  }

  static FERRULE_INLINE SharedStorage& shared() { return *reinterpret_cast<SharedStorage*>(aligned_shared()); }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int role = warp_group();
    if (const int stage = Simt::thread(); stage < kStages) {
      if (stage == 0) shared().has_queries.reset();
      shared().key_ring.full[stage].reset();
      shared().value_ring.full[stage].reset();
      shared().key_ring.empty[stage].reset(kConsumerWarps);
      shared().value_ring.empty[stage].reset(kConsumerWarps);
    }
    Simt::barrier();
    Simt::await_earlier_kernels();
    if (role == 2) {
      set_registers<56>();
      if (Simt::sub_group() == kConsumerWarps) work.for_each_block(simt, [&](const QueryBlock& block) { feed(block); });
    } else {
      set_registers<224>();
      work.for_each_block(simt, [&](const QueryBlock& block) { attend(block, role); });
    }
  }

  template <int kBytes>
  FERRULE_INLINE void fetch(uint8_t (&tile)[kBytes], Mbarrier& barrier, const TensorMap& map, int token,
                            int head) const {
    if (Simt::lane() != 0) return;
    barrier.expect(kBytes);
    FERRULE_UNROLL
    for (int atom = 0; atom < kBytes / Tile::kAtomBytes; ++atom)
      barrier.copy_box(tile + atom * Tile::kAtomBytes, map, atom * kAtomRowBytes, token, head);
  }

  /// Fetches a partial tile with `cp.async`, and repeats the last value. The rows after it belong to another sequence,
  /// and their probability of 0 would not stop a NaN.
  FERRULE_INLINE void fetch_last_values(const QueryBlock& block, int tile) const {
    FERRULE_NO_UNROLL
    for (int row = Simt::lane() / 16; row < kTileTokens; row += 2) {
      const int piece = Simt::lane() % 16;
      Simt::copy_async(shared().values[tile % kStages] + piece / 8 * Tile::kAtomBytes + swizzled(row, piece),
                       work.args.value(block, min_of(tile * kTileTokens + row, block.keys.end - 1)) + 16 * piece);
    }
    Simt::commit_copies();
    Simt::await_copies<0>();
    publish_writes();
    __syncwarp();
    if (Simt::lane() == 0) shared().value_ring.full[tile % kStages].arrive();
  }

  FERRULE_INLINE void feed(const QueryBlock& block) const {
    const int tiles = ceil_div(block.keys.end, kTileTokens);
    if (tiles == 0) return;
    SharedStorage& to = shared();
    const auto first_key = static_cast<int>(divide(block.source, work.args.heads));
    const auto head = static_cast<int>(block.source - int64_t{first_key} * work.args.heads);
    fetch(to.queries, to.has_queries, maps.q, static_cast<int>(divide(block.first_row, work.args.heads)), head);
    // Keys are needed a tile ahead of values.
    FERRULE_NO_UNROLL
    for (int tile = -1; tile < tiles; ++tile) {
      if (const int next = tile + 1; next < tiles) {
        to.key_ring.await_empty(next);
        fetch(to.keys[next % kStages], to.key_ring.full[next % kStages], maps.k, first_key + next * kTileTokens, head);
      }
      if (tile < 0) continue;
      to.value_ring.await_empty(tile);
      if ((tile + 1) * kTileTokens > block.keys.end) return fetch_last_values(block, tile);
      fetch(to.values[tile % kStages], to.value_ring.full[tile % kStages], maps.v, first_key + tile * kTileTokens,
            head);
    }
  }

  /// Ping-pong: the warp groups take turns to issue their wgmmas, so that one group's run during the other's softmax.
  static FERRULE_INLINE void await_turn(int half) {
    half == 0 ? barrier_of<1, 2 * kWarpGroup>() : barrier_of<2, 2 * kWarpGroup>();
  }
  static FERRULE_INLINE void end_turn(int half) {
    half == 0 ? pass_barrier<2, 2 * kWarpGroup>() : pass_barrier<1, 2 * kWarpGroup>();
  }

  static FERRULE_INLINE void multiply_keys(Scores& scores, int half, int tile) {
    const Tile queries(shared().queries + half * 64 * kAtomRowBytes);
    const Tile keys(shared().keys[tile % kStages]);
    wgmma_fence();
    start_scores<T, false>(scores, queries.channels(0), keys.channels(0));
    FERRULE_UNROLL
    for (int step = 1; step < kKeyWidth / 16; ++step)
      start_scores<T, true>(scores, queries.channels(step), keys.channels(step));
    wgmma_commit();
  }

  static FERRULE_INLINE void multiply_values(Accumulators& sums, const Probabilities& probabilities, int tile) {
    const Tile values(shared().values[tile % kStages]);
    shared().value_ring.await_full(tile);
    wgmma_fence();
    FERRULE_UNROLL
    for (int step = 0; step < kTileTokens / 16; ++step) start_values<T>(sums, probabilities[step], values.rows(step));
    wgmma_commit();
  }

  FERRULE_INLINE void attend(const QueryBlock& block, int half) const {
    const int top = 16 * Simt::sub_group();
    const int tiles = ceil_div(block.keys.end, kTileTokens);
    const float scale = work.args.score_scale();
    OnlineSoftmax<> softmax(block, top);
    Accumulators sums{};
    if (tiles > 0) {
      Scores scores;
      shared().has_queries.await(0);
      shared().key_ring.await_full(0);
      multiply_keys(scores, half, 0);
      wgmma_wait<0>();
      pin(scores);
      shared().key_ring.release(0);
      softmax.to_probabilities(scores, 0, scale);
      Probabilities probabilities = as_operands<T>(scores);
      if (tiles > 1) shared().key_ring.await_full(1);
      if (half == 1) end_turn(half);
      FERRULE_NO_UNROLL
      for (int tile = 1; tile < tiles; ++tile) {
        pin(probabilities);
        pin(sums);
        await_turn(half);
        multiply_keys(scores, half, tile);
        multiply_values(sums, probabilities, tile - 1);
        end_turn(half);
        wgmma_wait<1>();
        pin(scores);
        shared().key_ring.release(tile);
        const RowPair factors = softmax.to_probabilities(scores, tile * kTileTokens, scale);
        pin(scores);
        // This branch also keeps the compiler from moving the wgmma wait above the softmax.
        if (tile + 1 < tiles) shared().key_ring.await_full(tile + 1);
        wgmma_wait<0>();
        pin(sums);
        pin(probabilities);
        shared().value_ring.release(tile - 1);
        probabilities = as_operands<T>(scores);
        rescale(sums, factors);
      }
      if (half == 0) await_turn(half);
      pin(probabilities);
      pin(sums);
      multiply_values(sums, probabilities, tiles - 1);
      wgmma_wait<0>();
      pin(sums);
    }
    store_results<T>(work, block, top, 0, sums, softmax.finish(work, block, top, block.is_bad, true));
  }
};

}  // namespace

Kernel wgmma_flash(const MlaPrefillArgs& args, const Queue& queue) {
  const bool suits = is_tuned(args) && has_positive_scale(args);
  if (!suits || !has_wgmma_code(queue) || !maps_of(args, queue)) return {};
  return for_half_type(args.out.dtype, [&]<class T>(T) {
    return simt::flash_kernel<Simt, WgmmaPrefill<T>>("wgmma_prefill", args, queue);
  });
}

}  // namespace ferrule::cuda
