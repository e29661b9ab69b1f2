// MLA decode with `mma`, bound by memory bandwidth: flash attention over the paged latent cache.
//
// Tile: 16 queries by 32 keys of 576 channels, in 16 bits or FP8.
//
// Pipeline: a producer warp fills two stages of shared memory, with TMA on Hopper and `cp.async` before it, and signals
// mbarriers. Four consumer warps each take a quarter of the channels in both QK^T and PV, so they exchange only their
// partial scores.
#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/attention/online_softmax.cuh"
#include "backends/cuda/attention/warp_attention.cuh"
#include "backends/cuda/mla/shapes.h"

namespace ferrule::cuda {
namespace {

template <class T, bool kCodes>
struct MmaDecode {
  using Work = simt::FlashWork<MlaDecodeArgs>;
  using Warp = WarpAttention<T, kCodes>;
  using Scores = typename Warp::Scores;
  static constexpr int kWarps = 4;
  static constexpr int kMaxThreads = (kWarps + 1) * Simt::kLanes;
  static constexpr int kCoreThreads = (kCodes ? 2 : 1) * kMaxThreads;
  static constexpr bool kAwaitsFirst = true;
  static constexpr int kRows = Warp::kRows;
  static constexpr int kKeys = Warp::kKeys;
  static constexpr int kChannels = kLatent / kWarps;
  static constexpr int kSteps = kChannels / 16 + 1;
  static constexpr int kElement = Warp::kElement;
  static constexpr int kRowBytes = kCacheWidth * kElement;
  // A warp issues its TMA copies one by one, so a run of adjacent keys is one copy. An operand's octet has one key of
  // each run, which puts its rows in different banks.
  static constexpr int kRunKeys = kKeys / 8;
  static constexpr int kRunPitch = kRunKeys * kRowBytes + 16;
  static constexpr int kTileBytes = 8 * kRunPitch;
  // With more stages in flight, the SMs get uneven shares of the bandwidth, and the slowest ends later.
  static constexpr int kStages = 2;

  struct SharedStorage {
    Mbarrier full[kStages];
    Mbarrier empty[kStages];
    float4 scores[2][kWarps][kKeys / 8][Simt::kLanes];
  };

  static constexpr int kSharedBytes = sizeof(SharedStorage) + kStages * kTileBytes;

  Work work;
  bool uses_tma;

  static Work work_for(const MlaDecodeArgs& args, const Queue& queue) {
    const simt::Limits limits = Simt::limits(queue);
    const bool fits_two = kCodes && kSharedBytes <= shared_bytes_each(limits, 2);
    return Work::of(args, kRows, (fits_two ? 2 : 1) * limits.cores, queue);
  }

  static void launch(const Work& work, const Queue& queue, bool may_use_tma = true) {
    // TMA came with Hopper. On older GPUs the producer warp copies with `cp.async`.
    const bool uses_tma = may_use_tma && facts(queue.device).is_hopper_or_later;
    Simt::launch(queue, {work.groups(), kMaxThreads, kSharedBytes}, MmaDecode{work, uses_tma});
  }

  static FERRULE_INLINE SharedStorage& shared() { return *reinterpret_cast<SharedStorage*>(Simt::local()); }
  static FERRULE_INLINE uint8_t* tile(int stage) { return Simt::local() + sizeof(SharedStorage) + stage * kTileBytes; }

  static FERRULE_INLINE int offset_of(int key) { return key / kRunKeys * kRunPitch + key % kRunKeys * kRowBytes; }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    if (Simt::thread() < kStages) {
      shared().full[Simt::thread()].reset(uses_tma ? 1 : Simt::kLanes);
      shared().empty[Simt::thread()].reset(kWarps * Simt::kLanes);
    }
    Simt::barrier();
    RingPlace place;
    if (Simt::sub_group() == kWarps) {
      work.for_each_block(simt, [&](const QueryBlock& block) {
        for (int first = block.keys.begin; first < block.keys.end; first += kKeys, place.advance(kStages))
          feed(block, first, place);
      });
      Simt::commit_copies();
      Simt::await_copies<0>();
    } else {
      int buffer = 0;
      work.for_each_block(simt, [&](const QueryBlock& block) { attend(simt, block, place, buffer); });
    }
  }

  /// The producer. It repeats the last key, since the slots after that key may hold NaN.
  FERRULE_INLINE void feed(const QueryBlock& block, int first, const RingPlace& place) const {
    const uint8_t* row = work.args.key(block, min_of(first + Simt::lane(), block.keys.end - 1));
    Mbarrier& full = shared().full[place.stage];
    shared().empty[place.stage].await(place.parity ^ 1);
    if (uses_tma) {
      const bool follows =
          row == row_of_lane(row, Simt::lane() / kRunKeys * kRunKeys) + Simt::lane() % kRunKeys * kRowBytes;
      const int keys = __all_sync(0xffffffffU, follows) ? kRunKeys : 1;
      if (Simt::lane() == 0) full.expect(kKeys * kRowBytes);
      __syncwarp();
      if ((Simt::lane() & (keys - 1)) != 0) return;
      uint8_t* to = tile(place.stage) + offset_of(Simt::lane());
      return work.row_blocks == 1 ? full.copy_once(to, row, keys * kRowBytes) : full.copy(to, row, keys * kRowBytes);
    }
    constexpr int kRowLanes = 4 * kElement;
    FERRULE_NO_UNROLL
    for (int key = Simt::lane() / kRowLanes; key < kKeys; key += Simt::kLanes / kRowLanes) {
      const uint8_t* from = row_of_lane(row, key);
      FERRULE_UNROLL
      for (int i = 0; i < kRowBytes / 16 / kRowLanes; ++i) {
        const int at = 16 * (i * kRowLanes + Simt::lane() % kRowLanes);
        Simt::copy_async(tile(place.stage) + offset_of(key) + at, from + at);
      }
    }
    full.arrive_after_copies();
  }

  static FERRULE_INLINE int channel_of(int step) {
    return step < kSteps - 1 ? Simt::sub_group() * kChannels + 16 * step : kLatent + 16 * Simt::sub_group();
  }

  FERRULE_INLINE void attend(const Simt& simt, const QueryBlock& block, RingPlace& place, int& buffer) const {
    Array<Words4, kSteps> queries;
    const RowPair scales = Warp::load(queries, work.args, block, [](int step) { return channel_of(step); });
    const bool is_bad = work.is_bad(simt, block);
    OnlineSoftmax<1, kRunKeys> softmax(block, 0);
    Array<float, kChannels / 2> sums{};
    FERRULE_NO_UNROLL
    for (int first = block.keys.begin; first < block.keys.end; first += kKeys, place.advance(kStages), buffer ^= 1) {
      shared().full[place.stage].await(place.parity);
      const auto keys = load_operands<kSteps, true>(tile(place.stage));
      Scores scores{};
      FERRULE_UNROLL
      for (int step = 0; step < kSteps; ++step) Warp::add_scores(scores, queries[step], keys[step]);
      const auto values = load_operands<kSteps - 1, false>(tile(place.stage));
      scale_rows(scores, scales);
      add_other_warps(scores, buffer);
      shared().empty[place.stage].arrive();
      rescale(sums, softmax.to_probabilities(scores, first, 1));
      const auto probabilities = as_operands<typename Warp::Operand>(scores);
      FERRULE_UNROLL
      for (int step = 0; step < kSteps - 1; ++step) Warp::add_values(&sums[8 * step], probabilities, values[step]);
    }
    const RowPair factors = softmax.finish(work, block, 0, is_bad, Simt::sub_group() == 0);
    store_results<T>(work, block, 0, channel_of(0), Warp::in_channel_order(sums), factors);
  }

  /// Issues all loads at once, since no other warp is there to hide the latency of each.
  template <int kCount, bool kAreKeys>
  static FERRULE_INLINE Array<typename Warp::Step, kCount> load_operands(const uint8_t* rows) {
    Array<typename Warp::Step, kCount> operands;
    FERRULE_UNROLL
    for (int i = 0; i < kCount; ++i)
      operands[i] = Warp::template load_step<kAreKeys>(rows, channel_of(i), kRunPitch, kRowBytes);
    return operands;
  }

  /// Adds the warps' partial scores in a fixed order, so that all warps get the same bits.
  static FERRULE_INLINE void add_other_warps(Scores& scores, int buffer) {
    auto& parts = shared().scores[buffer];
    FERRULE_UNROLL
    for (int i = 0; i < kKeys / 8; ++i)
      parts[Simt::sub_group()][i][Simt::lane()] =
          make_float4(scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]);
    barrier_of<1, kWarps * Simt::kLanes>();
    FERRULE_UNROLL
    for (int i = 0; i < kWarps * kKeys / 8; ++i) {
      const auto part = bit_cast<Array<float, 4>>(float4{parts[i / 4][i % 4][Simt::lane()]});
      FERRULE_UNROLL
      for (int k = 0; k < 4; ++k) scores[i % 4 * 4 + k] = i < 4 ? part[k] : scores[i % 4 * 4 + k] + part[k];
    }
  }
};

template <class Decode>
struct WithoutTma : Decode {
  static void launch(const typename Decode::Work& work, const Queue& queue) { Decode::launch(work, queue, false); }
};

template <class Decode>
Kernel kernel_of(const MlaDecodeArgs& args, const Queue& queue, bool may_use_tma) {
  return may_use_tma ? simt::flash_kernel<Simt, Decode>("mma_decode", args, queue)
                     : simt::flash_kernel<Simt, WithoutTma<Decode>>("mma_decode", args, queue);
}

Kernel choose(const MlaDecodeArgs& args, const Queue& queue, bool may_use_tma) {
  if (!is_tuned(args)) return {};
  return for_half_type(args.out.dtype, [&]<class T>(T) {
    return args.key_dtype() == DType::kFloat8E4M3 ? kernel_of<MmaDecode<T, true>>(args, queue, may_use_tma)
                                                  : kernel_of<MmaDecode<T, false>>(args, queue, may_use_tma);
  });
}

}  // namespace

Kernel mma_flash(const MlaDecodeArgs& args, const Queue& queue) { return choose(args, queue, true); }

Kernel mma_flash_without_tma(const MlaDecodeArgs& args, const Queue& queue) { return choose(args, queue, false); }

}  // namespace ferrule::cuda
