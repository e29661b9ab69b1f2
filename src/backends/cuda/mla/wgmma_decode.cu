// MLA decode on Hopper with `wgmma`: flash attention over the paged latent cache.
//
// Tile: 64 queries by 32 keys of 576 channels.
//
// Pipeline: three specialised warp groups, over five stages of shared memory. One computes QK^T and the probabilities.
// It keeps most of the queries in registers, which leaves shared memory to the cache. The other two run a tile behind:
// each computes PV for half of the channels, and fetches those channels of later tiles. They copy with `cp.async` and
// not TMA, so every page size is equally fast.
#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/attention/online_softmax.cuh"
#include "backends/cuda/mla/shapes.h"
#include "backends/cuda/primitives/wgmma.cuh"

namespace ferrule::cuda {
namespace {

template <class T>
struct WgmmaDecode {
  using Work = simt::FlashWork<MlaDecodeArgs>;
  static constexpr int kMaxThreads = 3 * kWarpGroup;
  static constexpr int kCoreThreads = kMaxThreads;
  static constexpr bool kAwaitsFirst = true;
  static constexpr int kRows = 64;
  static constexpr int kKeys = 32;
  static constexpr int kStages = 5;
  static constexpr int kHeldSteps = 28;  // The steps of 16 query channels that stay in registers.
  static constexpr int kQueryAtoms = kCacheWidth / 64 - kHeldSteps / 4;
  static constexpr int kAhead = kStages - 2;
  static constexpr int kAtomBytes = SwizzledTile<kKeys>::kAtomBytes;
  static constexpr int kOwnAtoms = kLatent / 64 / 2;
  static constexpr int kTileBytes = kCacheWidth / 64 * kAtomBytes;

  struct SharedStorage {
    uint8_t tiles[kStages][kTileBytes];
    uint8_t queries[kQueryAtoms][SwizzledTile<kRows>::kAtomBytes];
    uint4 probabilities[2][kKeys / 16][kWarpGroup];
    float2 factors[2][kWarpGroup];
  };

  Work work;

  static Work work_for(const MlaDecodeArgs& args, const Queue& queue) {
    return Work::of(args, kRows, Simt::limits(queue).cores, queue);
  }

  static void launch(const Work& work, const Queue& queue) {
    Simt::launch(queue, {work.groups(), kMaxThreads, sizeof(SharedStorage)}, WgmmaDecode{work});
  }

  static FERRULE_INLINE SharedStorage& shared() { return *reinterpret_cast<SharedStorage*>(aligned_shared()); }
  static FERRULE_INLINE void tile_barrier() { barrier_of<1, kMaxThreads>(); }
  static FERRULE_INLINE int next(int stage) { return stage + 1 < kStages ? stage + 1 : 0; }
  static FERRULE_INLINE int member() { return Simt::thread() % kWarpGroup; }
  static FERRULE_INLINE int top() { return member() / Simt::kLanes * 16; }
  static FERRULE_INLINE int tiles_of(const QueryBlock& block) {
    return ceil_div(block.keys.end - block.keys.begin, kKeys);
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int role = warp_group();
    if (role == 2) {
      work.for_each_block(simt, [&](const QueryBlock& block) { make_probabilities(simt, block); });
    } else {
      work.for_each_block(simt, [&](const QueryBlock& block) { sum_values(block, role); });
    }
  }

  FERRULE_INLINE void fetch_queries(const QueryBlock& block) const {
    FERRULE_NO_UNROLL
    for (int row = member() / 8; row < kRows; row += kWarpGroup / 8) {
      const uint8_t* from =
          work.args.q.row(block.row(min_of(row, block.rows - 1))) + 32 * kHeldSteps + member() % 8 * 16;
      FERRULE_UNROLL
      for (int atom = 0; atom < kQueryAtoms; ++atom)
        Simt::copy_async(shared().queries[atom] + swizzled(row, member()), from + atom * kAtomRowBytes);
    }
    Simt::commit_copies();
  }

  FERRULE_INLINE void make_probabilities(const Simt& simt, const QueryBlock& block) const {
    fetch_queries(block);
    Array<Words4, kHeldSteps> queries;
    load_queries(queries, work.args.q, block, top(), [](int step) { return 16 * step; });
    const bool is_bad = work.is_bad(simt, block);
    pin(queries);
    Simt::await_copies<0>();
    const SwizzledTile<kRows> other_queries(shared().queries[0]);
    OnlineSoftmax<> softmax(block, top());
    const int tiles = tiles_of(block);
    FERRULE_NO_UNROLL
    for (int tile = 0, stage = 0; tile < tiles; ++tile, stage = next(stage)) {
      tile_barrier();
      publish_writes();  // A thread with copies in flight would wait for them here.
      const SwizzledTile<kKeys> keys(shared().tiles[stage]);
      Array<float, kKeys / 2> scores;
      wgmma_fence();
      start_scores<T, false>(scores, queries[0], keys.channels(0));
      FERRULE_UNROLL
      for (int step = 1; step < kHeldSteps; ++step) start_scores<T, true>(scores, queries[step], keys.channels(step));
      FERRULE_UNROLL
      for (int step = 0; step < 4 * kQueryAtoms; ++step)
        start_scores<T, true>(scores, other_queries.channels(step), keys.channels(kHeldSteps + step));
      wgmma_commit();
      wgmma_wait<0>();
      pin(scores);
      const RowPair factors =
          softmax.to_probabilities(scores, block.keys.begin + tile * kKeys, work.args.scale * kLog2E);
      const auto probabilities = as_operands<T>(scores);
      FERRULE_UNROLL
      for (int i = 0; i < kKeys / 16; ++i)
        shared().probabilities[tile & 1][i][member()] = bit_cast<uint4>(probabilities[i]);
      shared().factors[tile & 1][member()] = bit_cast<float2>(factors);
    }
    tile_barrier();
    shared().factors[tiles % 2][member()] = bit_cast<float2>(softmax.finish(work, block, top(), is_bad, true));
    tile_barrier();
  }

  /// A thread's part in fetching tile after tile. It is on the critical path, so it keeps its addresses ready.
  class Fetcher {
   public:
    FERRULE_INLINE Fetcher(const QueryBlock& block, int half)
        : first_(block.keys.begin),
          to_(kept(shared_address(shared().tiles[0] + half * kOwnAtoms * kAtomBytes +
                                  swizzled(own_row() + Simt::lane() / 8, member())))) {}

    /// Repeats the last key, since the slots after it may hold NaN.
    FERRULE_INLINE void fetch(const MlaDecodeArgs& args, const QueryBlock& block, int half, int stage) {
      if (first_ < block.keys.end) {
        // A warp copies 8 rows of a tile, so its 32 lanes look up the rows of 4 tiles at once.
        const int tile_of_four = (first_ - block.keys.begin) / kKeys & 3;
        if (tile_of_four == 0) {
          const int key = first_ + Simt::lane() / 8 * kKeys + own_row() + Simt::lane() % 8;
          rows_ = args.key(block, min_of(key, block.keys.end - 1)) + half * kOwnAtoms * kAtomRowBytes;
        }
        FERRULE_UNROLL
        for (int pass = 0; pass < 2; ++pass) {
          const uint8_t* from =
              row_of_lane(rows_, 8 * tile_of_four + 4 * pass + Simt::lane() / 8) + Simt::lane() % 8 * 16;
          const uint32_t to = (to_ ^ 64 * pass) + 4 * pass * kAtomRowBytes + stage * kTileBytes;
          const auto copy = [&](int atom) { Simt::copy_async(to + atom * kAtomBytes, from + atom * kAtomRowBytes); };
          FERRULE_UNROLL
          for (int atom = 0; atom < kOwnAtoms; ++atom) copy(atom);
          if (pass == half) copy((2 - pass) * kOwnAtoms);
        }
      }
      first_ += kKeys;
      Simt::commit_copies();
    }

   private:
    static FERRULE_INLINE int own_row() { return member() / Simt::kLanes * 8; }

    int first_;
    uint32_t to_;
    const uint8_t* rows_ = nullptr;
  };

  FERRULE_INLINE void sum_values(const QueryBlock& block, int half) const {
    Fetcher fetcher(block, half);
    FERRULE_NO_UNROLL
    for (int stage = 0; stage < kAhead; ++stage) fetcher.fetch(work.args, block, half, stage);
    const int tiles = tiles_of(block);
    Array<float, 64> sums[2] = {};
    Simt::await_copies<kAhead - 1>();
    tile_barrier();
    fetcher.fetch(work.args, block, half, kAhead);
    // In each iteration the softmax warp group works on the next tile, and the previous tile's stage is free.
    FERRULE_NO_UNROLL
    for (int tile = 0, stage = 0, free = kStages - 1; tile < tiles; ++tile, free = stage, stage = next(stage)) {
      Simt::await_copies<kAhead - 1>();
      tile_barrier();
      const auto factors = bit_cast<RowPair>(float2{shared().factors[tile & 1][member()]});
      Array<Words4, kKeys / 16> probabilities;
      FERRULE_UNROLL
      for (int i = 0; i < kKeys / 16; ++i)
        probabilities[i] = bit_cast<Words4>(uint4{shared().probabilities[tile & 1][i][member()]});
      fetcher.fetch(work.args, block, half, free);
      if (changes_any(factors)) {
        scale_rows(sums[0], factors);
        scale_rows(sums[1], factors);
      }
      pin(sums[0]);
      pin(sums[1]);
      pin(probabilities);
      wgmma_fence();
      FERRULE_UNROLL
      for (int i = 0; i < 2 * kKeys / 16; ++i) {
        const SwizzledTile<kKeys> values(shared().tiles[stage] + half * kOwnAtoms * kAtomBytes);
        start_values<T>(sums[i % 2], probabilities[i / 2], values.rows(i / 2, i % 2 * 2));
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin(sums[0]);
      pin(sums[1]);
    }
    tile_barrier();
    const auto factors = bit_cast<RowPair>(float2{shared().factors[tiles % 2][member()]});
    FERRULE_UNROLL
    for (int part = 0; part < 2; ++part) {
      store_results<T>(work, block, top(), half * 256 + part * 128, sums[part], factors);
    }
  }
};

}  // namespace

Kernel wgmma_flash(const MlaDecodeArgs& args, const Queue& queue) {
  // Up to this many queries, mma_decode keeps up with the memory, and has less to do at the ends of a sequence.
  constexpr int kFewRows = 16;
  const bool suits = is_tuned(args) && args.key_dtype() == args.out.dtype && args.sequence_rows() > kFewRows &&
                     has_positive_scale(args);
  if (!suits || !has_wgmma_code(queue)) return {};
  return for_half_type(args.out.dtype, [&]<class T>(T) {
    return simt::flash_kernel<Simt, WgmmaDecode<T>>("wgmma_decode", args, queue);
  });
}

}  // namespace ferrule::cuda
