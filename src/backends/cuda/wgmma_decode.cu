// Latent decode for 64 queries on Hopper. One warp group keeps most of the queries in registers and makes the weights,
// which leaves local memory to the cache. Two others each sum half of the values' channels, a tile behind it, and fetch
// those channels of later tiles. Threads copy, so every page size is as fast.
#include "backends/cuda/attention.h"
#include "backends/cuda/flash_softmax.cuh"
#include "backends/cuda/mla_shapes.h"
#include "backends/cuda/wgmma.cuh"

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
  static constexpr int kHeldSteps = 28;  // Of the queries' channels, in registers.
  static constexpr int kQueryBands = kCacheWidth / 64 - kHeldSteps / 4;
  static constexpr int kAhead = kStages - 2;
  static constexpr int kBandBytes = Bands<kKeys>::kBandBytes;
  static constexpr int kOwnBands = kLatent / 64 / 2;
  static constexpr int kTileBarrier = 1;
  static constexpr int kScoresStarted = 2;

  struct Local {
    uint8_t tiles[kStages][kCacheWidth / 64 * kBandBytes];
    uint8_t queries[kQueryBands][Bands<kRows>::kBandBytes];
    uint4 weights[2][kKeys / 16][kWarpGroup];
    float2 factors[2][kWarpGroup];
  };

  Work work;

  static Work work_for(const MlaDecodeArgs& args, const Queue& queue) {
    return Work::of(args, kRows, Simt::limits(queue).cores, queue);
  }

  static void launch(const Work& work, const Queue& queue) {
    Simt::launch(queue, {work.groups(), kMaxThreads, sizeof(Local) + kBandAlignment}, WgmmaDecode{work});
  }

  static FERRULE_INLINE Local& local() { return *reinterpret_cast<Local*>(aligned_local()); }
  static FERRULE_INLINE int member() { return Simt::thread() % kWarpGroup; }
  static FERRULE_INLINE int top() { return member() / Simt::kLanes * 16; }
  static FERRULE_INLINE int tiles_of(const QueryBlock& block) {
    return ceil_div(block.keys.end - block.keys.begin, kKeys);
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int role = warp_group();
    if (role == 2) {
      work.for_each_block(simt, [&](const QueryBlock& block) { make_weights(simt, block); });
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
      for (int band = 0; band < kQueryBands; ++band)
        Simt::copy_async(local().queries[band] + swizzled(row, member()), from + band * kBandRowBytes);
    }
    Simt::commit_copies();
  }

  FERRULE_INLINE void make_weights(const Simt& simt, const QueryBlock& block) const {
    fetch_queries(block);
    Array<Words4, kHeldSteps> queries;
    load_queries(queries, work.args.q, block, top(), [](int step) { return 16 * step; });
    const bool is_bad = work.is_bad(simt, block);
    pin(queries);
    Simt::await_copies<0>();
    const Bands<kRows> other_queries(local().queries[0]);
    RunningSoftmax<> softmax(block, top());
    const int tiles = tiles_of(block);
    FERRULE_NO_UNROLL
    for (int tile = 0; tile < tiles; ++tile) {
      barrier_of<kTileBarrier, kMaxThreads>();
      publish_writes();  // In a thread with copies in flight, this would wait for them.
      const Bands<kKeys> keys(local().tiles[tile % kStages]);
      Array<float, kKeys / 2> scores;
      open_products();
      start_scores<T, false>(scores, queries[0], keys.channels(0));
      FERRULE_UNROLL
      for (int step = 1; step < kHeldSteps; ++step) start_scores<T, true>(scores, queries[step], keys.channels(step));
      FERRULE_UNROLL
      for (int step = 0; step < 4 * kQueryBands; ++step)
        start_scores<T, true>(scores, other_queries.channels(step), keys.channels(kHeldSteps + step));
      commit_products();
      if (tile > 0) pass_barrier<kScoresStarted, kMaxThreads>();
      await_products<0>();
      pin(scores);
      const RowPair factors = softmax.weigh(scores, block.keys.begin + tile * kKeys, work.args.scale * kLog2E);
      const auto weights = as_operands<T>(scores);
      FERRULE_UNROLL
      for (int i = 0; i < kKeys / 16; ++i) local().weights[tile % 2][i][member()] = bit_cast<uint4>(weights[i]);
      local().factors[tile % 2][member()] = bit_cast<float2>(factors);
    }
    barrier_of<kTileBarrier, kMaxThreads>();
    if (tiles > 0) pass_barrier<kScoresStarted, kMaxThreads>();
    local().factors[tiles % 2][member()] = bit_cast<float2>(softmax.finish(work, block, top(), is_bad, true));
    barrier_of<kTileBarrier, kMaxThreads>();
  }

  /// The last key is repeated, since the slots after it may hold NaN.
  /// A warp copies 8 rows of a tile, so its lanes find the `rows` of 4 tiles at once.
  FERRULE_INLINE void fetch(const QueryBlock& block, int tile, int half, const uint8_t*& rows) const {
    const int first = block.keys.begin + tile * kKeys;
    const int own = member() / Simt::kLanes * 8;
    if (tile % 4 == 0 && first < block.keys.end)
      rows =
          work.args.key(block, min_of(first + Simt::lane() / 8 * kKeys + own + Simt::lane() % 8, block.keys.end - 1));
    FERRULE_UNROLL
    for (int pass = 0; pass < 2 && first < block.keys.end; ++pass) {
      const int row = own + 4 * pass + Simt::lane() / 8;
      const uint8_t* from = row_of_lane(rows, tile % 4 * 8 + row % 8) + member() % 8 * 16;
      uint8_t* to = local().tiles[tile % kStages] + swizzled(row, member());
      const auto copy = [&](int band) { Simt::copy_async(to + band * kBandBytes, from + band * kBandRowBytes); };
      FERRULE_UNROLL
      for (int band = 0; band < kOwnBands; ++band) copy(half * kOwnBands + band);
      if (pass == half) copy(2 * kOwnBands);
    }
    Simt::commit_copies();
  }

  FERRULE_INLINE void sum_values(const QueryBlock& block, int half) const {
    const uint8_t* rows = nullptr;
    FERRULE_NO_UNROLL
    for (int tile = 0; tile < kAhead; ++tile) fetch(block, tile, half, rows);
    const int tiles = tiles_of(block);
    Array<float, 64> sums[2] = {};
    // In each turn the other warp group has the next tile.
    FERRULE_NO_UNROLL
    for (int tile = -1; tile < tiles; ++tile) {
      Simt::await_copies<kAhead - 1>();
      barrier_of<kTileBarrier, kMaxThreads>();
      fetch(block, tile + 1 + kAhead, half, rows);
      if (tile < 0) continue;
      const auto factors = bit_cast<RowPair>(float2{local().factors[tile % 2][member()]});
      Array<Words4, kKeys / 16> weights;
      FERRULE_UNROLL
      for (int i = 0; i < kKeys / 16; ++i) weights[i] = bit_cast<Words4>(uint4{local().weights[tile % 2][i][member()]});
      rescale(sums[0], factors);
      rescale(sums[1], factors);
      pin(sums[0]);
      pin(sums[1]);
      pin(weights);
      // Behind the scores, these products run while those become weights.
      barrier_of<kScoresStarted, kMaxThreads>();
      open_products();
      FERRULE_UNROLL
      for (int i = 0; i < 2 * kKeys / 16; ++i) {
        const Bands<kKeys> values(local().tiles[tile % kStages] + (half * kOwnBands + i % 2 * 2) * kBandBytes);
        start_values<T>(sums[i % 2], weights[i / 2], values.rows(i / 2));
      }
      commit_products();
      await_products<0>();
      pin(sums[0]);
      pin(sums[1]);
    }
    barrier_of<kTileBarrier, kMaxThreads>();
    const auto factors = bit_cast<RowPair>(float2{local().factors[tiles % 2][member()]});
    FERRULE_UNROLL
    for (int part = 0; part < 2; ++part) {
      store_results<T>(work, block, top(), sums[part], factors,
                       [&](int i) { return half * 256 + part * 128 + 8 * i + Simt::lane() % 4 * 2; });
    }
  }
};

}  // namespace

Kernel wgmma_flash(const MlaDecodeArgs& args, const Queue& queue) {
  // Up to here the other kernel keeps up with the memory, and has less to do at a sequence's ends.
  constexpr int kFewRows = 16;
  const bool suits = is_tuned(args) && args.key_dtype() == args.out.dtype &&
                     args.sequence_rows() > (getenv("FK_R") ? atoi(getenv("FK_R")) : kFewRows) &&
                     std::isnormal(args.scale * kLog2E) && args.scale > 0;
  if (!suits || !has_wgmma_code(queue)) return {};
  if (args.out.dtype == DType::kFloat16)
    return simt::flash_kernel<Simt, WgmmaDecode<Half>>("wgmma_decode", args, queue);
  return simt::flash_kernel<Simt, WgmmaDecode<BFloat16>>("wgmma_decode", args, queue);
}

}  // namespace ferrule::cuda
