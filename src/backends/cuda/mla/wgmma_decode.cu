// MLA decode on Hopper with `wgmma`: flash attention over the paged latent cache.
//
// Tile: 64 queries by 64 keys of 576 channels, in 16 bits or FP8. With fewer keys, QK^T runs at half the tensor cores'
// speed.
//
// Pipeline: three specialised warp groups, over three stages of shared memory. One computes QK^T and the probabilities,
// which overwrite the tile's RoPE channels. It keeps most of the queries in registers, which leaves shared memory to
// the cache. The other two run a tile behind: each computes PV for half of the channels. They start on a tile when the
// next one's QK^T has been issued, so the tensor cores stay busy during its softmax. They also fetch later tiles, with
// `cp.async` and not TMA, so every page size is equally fast. FP8 codes become fp16 in place, in the warp that
// fetched them.
#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/attention/online_softmax.cuh"
#include "backends/cuda/mla/shapes.h"
#include "backends/cuda/primitives/fp8.cuh"
#include "backends/cuda/primitives/wgmma.cuh"

namespace ferrule::cuda {
namespace {

/// `T` is the result's type. With `kCodes` the cache is FP8, and the queries may be too.
template <class T, bool kCodes>
struct WgmmaDecode {
  using Work = simt::FlashWork<MlaDecodeArgs>;
  using Operand = std::conditional_t<kCodes, Half, T>;
  static constexpr int kMaxThreads = 3 * kWarpGroup;
  static constexpr int kCoreThreads = kMaxThreads;
  static constexpr bool kAwaitsFirst = true;
  static constexpr int kFetchers = 2 * kWarpGroup;
  static constexpr int kRows = 64;
  static constexpr int kKeys = 64;
  static constexpr int kStages = 3;
  static constexpr int kSteps = kCacheWidth / 16;
  static constexpr int kHeldSteps = 31;  // In registers. More do not fit there, and the rest just fit in shared memory.
  using Tile = SwizzledTile<kKeys>;
  using Atom = uint8_t[Tile::kAtomBytes];
  static constexpr int kRopeAtom = kLatent / 64;
  static constexpr int kTileBytes = (kRopeAtom + 1) * Tile::kAtomBytes;

  struct SharedStorage {
    Atom tiles[kStages][kRopeAtom + 1];
    SwizzledStep queries[kSteps - kHeldSteps];
    float2 factors[2][kRows / 2];
    Mbarrier full[kStages];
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
  static FERRULE_INLINE int top() { return Simt::sub_group() % 4 * 16; }
  static FERRULE_INLINE float2& own_factors(int tile) {
    return shared().factors[tile & 1][Simt::thread() % kWarpGroup / 4];
  }
  static FERRULE_INLINE int tiles_of(const QueryBlock& block) {
    return ceil_div(block.keys.end - block.keys.begin, kKeys);
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    if (Simt::thread() < kStages) shared().full[Simt::thread()].reset(kFetchers);
    Simt::barrier();
    RingPlace ring;
    if (const int role = warp_group(); role == 2) {
      set_registers<184>();
      work.for_each_block(simt, [&](const QueryBlock& block) { make_probabilities(simt, block, ring); });
    } else {
      set_registers<160>();
      work.for_each_block(simt, [&](const QueryBlock& block) { sum_values(block, role, ring.stage); });
    }
  }

  static FERRULE_INLINE void hand_over(int tile, const RowPair& factors) {
    if (Simt::lane() % 4 == 0) own_factors(tile) = bit_cast<float2>(factors);
  }

  /// Returns the factors from dot products to scores.
  FERRULE_INLINE RowPair load(Array<Words4, kSteps>& queries, const QueryBlock& block) const {
    const Rows& q = work.args.q;
    RowPair scales{1, 1};
    if (kCodes && q.dtype == DType::kFloat8E4M3) {
      FERRULE_UNROLL
      for (int which = 0; which < 2; ++which) {
        const auto* codes = reinterpret_cast<const uint16_t*>(lane_query(q, block, top(), which)) + Simt::lane() % 4;
        FERRULE_UNROLL
        for (int i = 0; i < 2 * kSteps; ++i) queries[i / 2][i % 2 * 2 + which] = halves_of_codes(codes[4 * i])[0];
      }
    } else {
      load_queries(queries, q, block, top(), [](int step) { return 16 * step; });
      if constexpr (kCodes) scales = scale_to_halves<T>(queries);
    }
    return {scales[0] * work.args.score_scale(), scales[1] * work.args.score_scale()};
  }

  FERRULE_INLINE void make_probabilities(const Simt& simt, const QueryBlock& block, RingPlace& ring) const {
    Array<Words4, kSteps> loaded;
    const RowPair scales = load(loaded, block);
    const bool is_bad = work.is_bad(simt, block);
    const int row = top() + Simt::lane() % 16;
    FERRULE_UNROLL
    for (int step = kHeldSteps; step < kSteps; ++step)
      store_matrices<false>(shared().queries[step - kHeldSteps].piece(row, Simt::lane() / 16), loaded[step]);
    Array<Words4, kHeldSteps> queries;
    FERRULE_UNROLL
    for (int step = 0; step < kHeldSteps; ++step) queries[step] = loaded[step];
    pin(queries);
    OnlineSoftmax<> softmax(block, top());
    barrier_of<2, kWarpGroup>();
    int tile = 0;
    FERRULE_NO_UNROLL
    for (int first = block.keys.begin; first < block.keys.end; first += kKeys, ++tile, ring.advance(kStages)) {
      shared().full[ring.stage].await(ring.parity);
      publish_writes();
      const Tile keys(*shared().tiles[ring.stage]);
      Array<float, kKeys / 2> scores;
      wgmma_fence();
      start_scores<Operand, false>(scores, queries[0], keys.channels(0));
      FERRULE_UNROLL
      for (int step = 1; step < kHeldSteps; ++step)
        start_scores<Operand, true>(scores, queries[step], keys.channels(step));
      FERRULE_UNROLL
      for (int step = kHeldSteps; step < kSteps; ++step)
        start_scores<Operand, true>(scores, shared().queries[step - kHeldSteps].descriptor(), keys.channels(step));
      wgmma_commit();
      tile_barrier();
      wgmma_wait<0>();
      pin(scores);
      if constexpr (kCodes) scale_rows(scores, scales);  // The cache's scale may have any sign.
      hand_over(tile, softmax.to_probabilities(scores, first, kCodes ? 1 : scales[0]));
      const auto probabilities = as_operands<Operand>(scores);
      barrier_of<2, kWarpGroup>();  // All warps have read the RoPE channels.
      FERRULE_UNROLL
      for (int step = 0; step < kKeys / 16; ++step)
        store_matrices<false>(shared().tiles[ring.stage][kRopeAtom] + swizzled(row, 2 * step + Simt::lane() / 16),
                              probabilities[step]);
    }
    publish_writes();
    tile_barrier();
    hand_over(tile, softmax.finish(work, block, top(), is_bad, true));
    barrier_of<2, kWarpGroup>();  // Without it, racecheck does not see that the next barrier orders this write.
    tile_barrier();
  }

  /// A thread's part in fetching tile after tile. Four threads look up each key, a tile ahead. The last key repeats,
  /// since the slots after it may hold NaN.
  class Fetcher {
   public:
    FERRULE_INLINE Fetcher(const PagedKeys& keys, const QueryBlock& block)
        : keys_(keys), block_(block), first_(block.keys.begin) {
      look_up();
    }

    /// Each copy of a warp fills whole rows of an atom. With gaps between its pieces, it is several times slower.
    FERRULE_INLINE void fetch(int stage) {
      // The earlier copies have landed, but only this orders them before the thread's next ones.
      Simt::await_copies<kStages - 1>();
      if (first_ < block_.keys.end) {
        const uint32_t tile = shared_address(aligned_shared()) + stage * kTileBytes;
        FERRULE_UNROLL
        for (int pass = 0; pass < 2; ++pass) {
          const int key = pass * 4 + Simt::lane() / 8;
          const uint8_t* from = row_of_lane(row_, 4 * key) + Simt::lane() % 8 * 16;
          const uint32_t to = tile + offset_of(key, Simt::lane() % 8);
          FERRULE_UNROLL
          for (int i = 0; i < (kCodes ? kRopeAtom / 2 : kRopeAtom + 1); ++i)
            Simt::copy_async(to + (kCodes ? 2 : 1) * i * Tile::kAtomBytes, from + i * kAtomRowBytes);
        }
        if constexpr (kCodes) {
          Simt::copy_async(tile + kRopeAtom * Tile::kAtomBytes + offset_of(Simt::lane() / 4, Simt::lane() % 4),
                           row_ + kLatent + Simt::lane() % 4 * 16);
        }
        if constexpr (!kCodes) shared().full[stage].arrive_after_copies();
        first_ += kKeys;
        look_up();
      }
      Simt::commit_copies();
    }

    /// Converts the warp's codes in `stage`, after which `kPending` tiles were fetched. Those for two atoms wait in the
    /// first.
    template <int kPending>
    FERRULE_INLINE void convert(int stage) const {
      const int key = Simt::lane() / 8 ^ Simt::lane() / 4 % 2 * 5;  // So that eight lanes use all banks.
      const int from = stage * kTileBytes + offset_of(key, Simt::lane() % 4);
      const int to = stage * kTileBytes + offset_of(key, Simt::lane() % 4 * 2);
      const auto codes_for = [&](int atom) {
        return Simt::load16(aligned_shared() + (from ^ atom % 2 * 64) + atom / 2 * 2 * Tile::kAtomBytes);
      };
      Simt::await_copies<kPending>();
      __syncwarp();
      Words4 codes[kRopeAtom + 1] = {codes_for(0), codes_for(1)};
      FERRULE_UNROLL
      for (int atom = 0; atom <= kRopeAtom; ++atom) {
        if (atom + 2 <= kRopeAtom) codes[atom + 2] = codes_for(atom + 2);
        if (atom % 2 == 0) __syncwarp();
        FERRULE_UNROLL
        for (int half = 0; half < 2; ++half) {
          const auto low = halves_of_codes(codes[atom][2 * half]);
          const auto high = halves_of_codes(codes[atom][2 * half + 1]);
          Simt::store16(aligned_shared() + (to ^ 16 * half) + atom * Tile::kAtomBytes,
                        {low[0], low[1], high[0], high[1]});
        }
      }
      shared().full[stage].arrive();
    }

   private:
    /// `key` is one of the warp's eight.
    static FERRULE_INLINE int offset_of(int key, int piece) { return swizzled(8 * Simt::sub_group() + key, piece); }

    FERRULE_INLINE void look_up() {
      if (first_ >= block_.keys.end) return;
      row_ = keys_.row(block_.source, min_of(first_ + Simt::thread() / 4, block_.keys.end - 1));
    }

    const PagedKeys& keys_;
    const QueryBlock& block_;
    int first_;
    const uint8_t* row_ = nullptr;
  };

  static FERRULE_INLINE int later(int stage, int by) {
    return stage + by < kStages ? stage + by : stage + by - kStages;
  }

  FERRULE_INLINE void sum_values(const QueryBlock& block, int half, int& stage) const {
    Fetcher fetcher(work.args.keys, block);
    FERRULE_NO_UNROLL
    for (int tile = 0; tile < kStages; ++tile) fetcher.fetch(later(stage, tile));
    const int tiles = tiles_of(block);
    if (kCodes && tiles > 0) fetcher.template convert<2>(stage);
    if (kCodes && tiles > 1) fetcher.template convert<1>(later(stage, 1));
    Array<float, kLatent / 4> sums{};
    tile_barrier();
    FERRULE_NO_UNROLL
    for (int tile = 0; tile < tiles; ++tile, stage = later(stage, 1)) {
      tile_barrier();
      rescale(sums, bit_cast<RowPair>(float2{own_factors(tile)}));
      pin(sums);
      wgmma_fence();
      const Tile probabilities(shared().tiles[stage][kRopeAtom]);
      const Tile values(shared().tiles[stage][half * kRopeAtom / 2]);
      FERRULE_UNROLL
      for (int step = 0; step < kKeys / 16; ++step)
        start_values<Operand>(sums, probabilities.channels(step), values.rows(step));
      wgmma_commit();
      if (kCodes && tile + 2 < tiles) fetcher.template convert<0>(later(stage, 2));
      wgmma_wait<0>();
      pin(sums);
      barrier_of<3, kFetchers>();
      fetcher.fetch(stage);
    }
    tile_barrier();
    store_results<T>(work, block, top(), half * kLatent / 2, sums, bit_cast<RowPair>(float2{own_factors(tiles)}));
  }
};

}  // namespace

Kernel wgmma_flash(const MlaDecodeArgs& args, const Queue& queue) {
  // Up to this many queries, mma_decode keeps up with the memory, and has less to do at the ends of a sequence.
  constexpr int kFewRows = 16;
  const bool suits = is_tuned(args) && args.keys.cache.pages <= INT32_MAX && args.sequence_rows() > kFewRows &&
                     has_positive_scale(args);
  if (!suits || !has_wgmma_code(queue)) return {};
  return for_half_type(args.out.dtype, [&]<class T>(T) {
    return args.key_dtype() == DType::kFloat8E4M3
               ? simt::flash_kernel<Simt, WgmmaDecode<T, true>>("wgmma_decode", args, queue)
               : simt::flash_kernel<Simt, WgmmaDecode<T, false>>("wgmma_decode", args, queue);
  });
}

}  // namespace ferrule::cuda
