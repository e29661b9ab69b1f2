// MLA decode with `mma`, bound by memory bandwidth: flash attention over the paged latent cache.
//
// Tile: 16 queries by 32 keys of 576 channels, in 16 bits or FP8.
//
// Pipeline: a producer warp fills two stages of shared memory, with TMA on Hopper and `cp.async` before it, and signals
// mbarriers. Four consumer warps each take a quarter of the channels in both QK^T and PV, so they exchange only their
// partial scores.
#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/attention/online_softmax.cuh"
#include "backends/cuda/mla/shapes.h"

namespace ferrule::cuda {
namespace {

/// A word's four codes, as two pairs of fp16.
FERRULE_INLINE Array<uint32_t, 2> halves_of_codes(uint32_t codes) {
  Array<uint32_t, 2> halves;
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(halves[0]), "=r"(halves[1])
      : "r"(codes));
#else
  FERRULE_UNROLL
  for (int i = 0; i < 2; ++i) {
    const uint32_t spread = __byte_perm(codes, 0, i == 0 ? 0x1404 : 0x3424);
    const uint32_t sizes = spread >> 1 & 0x3f803f80U;
    const uint32_t nans = (sizes + 0x00800080U) & 0x40004000U;
    constexpr uint32_t kBiasDifference = 0x5c005c00U;  // 2^8, twice.
    asm("mul.f16x2 %0, %1, %2;" : "=r"(halves[i]) : "r"((spread & 0x80008000U) | sizes | nans), "r"(kBiasDifference));
  }
#endif
  return halves;
}

/// `T` is the result's type. With `kCodes` the cache is FP8. That converts most cheaply to fp16, so all operands are
/// fp16.
template <class T, bool kCodes>
struct MmaDecode {
  using Work = simt::FlashWork<MlaDecodeArgs>;
  using Operand = std::conditional_t<kCodes, Half, T>;
  static constexpr int kWarps = 4;
  static constexpr int kMaxThreads = (kWarps + 1) * Simt::kLanes;
  static constexpr int kCoreThreads = (kCodes ? 2 : 1) * kMaxThreads;
  static constexpr bool kAwaitsFirst = true;
  static constexpr int kRows = 16;
  static constexpr int kKeys = 32;
  static constexpr int kChannels = kLatent / kWarps;
  static constexpr int kSteps = kChannels / 16 + 1;
  static constexpr int kElement = kCodes ? 1 : 2;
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

  using Scores = Array<float, kKeys / 2>;
  using Accumulators = Array<float, kChannels / 2>;

  Work work;
  bool uses_tma;

  static Work work_for(const MlaDecodeArgs& args, const Queue& queue) {
    const simt::Limits limits = Simt::limits(queue);
    const bool fits_two = kCodes && 2 * kSharedBytes + kReservedBytes <= limits.local_bytes;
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

  /// Loads the queries for an FP8 cache: in the order in which a lane gets the codes, and scaled into fp16's range.
  /// Returns the factors that undo the scaling.
  FERRULE_INLINE RowPair load_for_codes(Array<Words4, kSteps>& queries, const QueryBlock& block) const {
    const Rows& q = work.args.q;
    float values[2][kSteps][4];
    const auto load = [&]<class Word>(Word /*four_values*/, const auto& value_of) {
      FERRULE_UNROLL
      for (int i = 0; i < 2 * kSteps; ++i) {
        const Word four = reinterpret_cast<const Word*>(
            lane_query(q, block, 0, i / kSteps))[channel_of(i % kSteps) / 4 + Simt::lane() % 4];
        FERRULE_UNROLL
        for (int k = 0; k < 4; ++k) values[i / kSteps][i % kSteps][k] = value_of(four >> (2 * sizeof(Word) * k));
      }
    };
    if (q.dtype == DType::kFloat8E4M3) {
      load(uint32_t{}, [](uint32_t code) { return to_float(Half{static_cast<uint16_t>(halves_of_codes(code)[0])}); });
    } else {
      load(uint64_t{}, [](uint64_t bits) { return to_float(T{static_cast<uint16_t>(bits)}); });
    }
    RowPair undo;
    FERRULE_UNROLL
    for (int which = 0; which < 2; ++which) {
      float largest = 0x1p-100F;
      FERRULE_UNROLL
      for (int i = 0; i < 4 * kSteps; ++i) largest = fmaxf(largest, fabsf(values[which][i / 4][i % 4]));
      undo[which] = bit_cast<float>(bit_cast<uint32_t>(row_max(largest)) & 0x7f800000U) * 0x1p-14F;
      const float factor = 1 / undo[which];
      FERRULE_UNROLL
      for (int i = 0; i < 2 * kSteps; ++i) {
        const float* pair = values[which][i / 2] + i % 2 * 2;
        queries[i / 2][i % 2 * 2 + which] = round_pair<Half>(pair[0] * factor, pair[1] * factor);
      }
    }
    return undo;
  }

  FERRULE_INLINE void attend(const Simt& simt, const QueryBlock& block, RingPlace& place, int& buffer) const {
    Array<Words4, kSteps> queries;
    RowPair scales{1, 1};
    if constexpr (kCodes) {
      scales = load_for_codes(queries, block);
    } else {
      load_queries(queries, work.args.q, block, 0, [](int step) { return channel_of(step); });
    }
    scales = {scales[0] * work.args.score_scale(), scales[1] * work.args.score_scale()};
    const bool is_bad = work.is_bad(simt, block);
    OnlineSoftmax<1, kRunKeys> softmax(block, 0);
    Accumulators sums{};
    FERRULE_NO_UNROLL
    for (int first = block.keys.begin; first < block.keys.end; first += kKeys, place.advance(kStages), buffer ^= 1) {
      shared().full[place.stage].await(place.parity);
      Scores scores = multiply_keys(queries, load_operands<kSteps, true>(tile(place.stage)));
      const auto values = load_operands<kSteps - 1, false>(tile(place.stage));
      scale_rows(scores, scales);
      add_other_warps(scores, buffer);
      shared().empty[place.stage].arrive();
      rescale(sums, softmax.to_probabilities(scores, first, 1));
      add_values(sums, as_operands<Operand>(scores), values);
    }
    const RowPair factors = softmax.finish(work, block, 0, is_bad, Simt::sub_group() == 0);
    store_results<T>(work, block, 0, channel_of(0), kCodes ? in_channel_order(sums) : sums, factors);
  }

  /// With an FP8 cache, one octet of each pair holds the even channels and the other the odd. This interleaves them.
  static FERRULE_INLINE Accumulators in_channel_order(const Accumulators& sums) {
    const int pair = Simt::lane() % 4;
    Accumulators ordered;
    FERRULE_UNROLL
    for (int i = 0; i < kChannels / 2; ++i) {
      const int from = i / 8 * 8 + i % 2 * 4 + (i & 2);
      const int lane = i / 4 % 2 * 2 + pair / 2;
      const float first = __shfl_sync(0xffffffffU, sums[from], lane, 4);
      const float second = __shfl_sync(0xffffffffU, sums[from + 1], lane, 4);
      ordered[i] = pair % 2 == 0 ? first : second;
    }
    return ordered;
  }

  /// Issues all loads at once, since no other warp is there to hide the latency of each.
  template <int kCount, bool kAreKeys>
  static FERRULE_INLINE Array<Words4, kCount * kElement> load_operands(const uint8_t* rows) {
    Array<Words4, kCount * kElement> operands;
    FERRULE_UNROLL
    for (int i = 0; i < kCount * kElement; ++i) {
      if constexpr (kCodes) {
        operands[i] = load_matrices<!kAreKeys>(rows + Simt::lane() % 8 * kRunPitch + Simt::lane() / 8 * kRowBytes +
                                               channel_of(i));
      } else {
        operands[i] = load_tile<kAreKeys>(rows + i % 2 * 2 * kRowBytes + 2 * channel_of(i / 2), kRunPitch, kRowBytes);
      }
    }
    return operands;
  }

  static FERRULE_INLINE Scores multiply_keys(const Array<Words4, kSteps>& queries,
                                             const Array<Words4, kSteps * kElement>& keys) {
    Scores scores{};
    FERRULE_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if constexpr (kCodes) {
        const Words4& codes = keys[step];
        FERRULE_UNROLL
        for (int i = 0; i < 4; ++i) {
          const auto halves = halves_of_codes(codes[i]);
          mma<Half>(&scores[4 * i], queries[step], halves[0], halves[1]);
        }
      } else {
        FERRULE_UNROLL
        for (int i = 0; i < 2; ++i) multiply_tile<T>(&scores[8 * i], queries[step], keys[2 * step + i]);
      }
    }
    return scores;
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

  static FERRULE_INLINE void add_values(Accumulators& sums, const Array<Words4, 2>& probabilities,
                                        const Array<Words4, (kSteps - 1) * kElement>& values) {
    FERRULE_UNROLL
    for (int step = 0; step < kSteps - 1; ++step) {
      if constexpr (kCodes) {
        // A word has two channels of two keys.
        FERRULE_UNROLL
        for (int i = 0; i < 2; ++i) {
          const auto first = halves_of_codes(__byte_perm(values[step][2 * i], 0, 0x3120));
          const auto second = halves_of_codes(__byte_perm(values[step][2 * i + 1], 0, 0x3120));
          mma<Half>(&sums[8 * step], probabilities[i], first[0], second[0]);
          mma<Half>(&sums[8 * step + 4], probabilities[i], first[1], second[1]);
        }
      } else {
        FERRULE_UNROLL
        for (int i = 0; i < 2; ++i) multiply_tile<T>(&sums[8 * step], probabilities[i], values[2 * step + i]);
      }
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
