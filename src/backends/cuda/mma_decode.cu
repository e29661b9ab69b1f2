// Latent decode for 16 queries, at the speed of memory. One warp feeds a ring of tiles of the cache. Four others each
// take a quarter of the channels in both products, so they exchange only their partial scores.
#include "backends/cuda/attention.h"
#include "backends/cuda/flash_softmax.cuh"
#include "backends/cuda/mla_shapes.h"

namespace ferrule::cuda {
namespace {

/// Of the two codes in a word's low half.
FERRULE_INLINE uint32_t halves_of_codes(uint32_t codes) {
  uint32_t halves;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(codes)));
#else
  const uint32_t spread = __byte_perm(codes, 0, 0x1404);
  const uint32_t sizes = spread >> 1 & 0x3f803f80U;
  const uint32_t nans = (sizes + 0x00800080U) & 0x40004000U;
  constexpr uint32_t kBiasDifference = 0x5c005c00U;  // 2^8, twice.
  asm("mul.f16x2 %0, %1, %2;" : "=r"(halves) : "r"((spread & 0x80008000U) | sizes | nans), "r"(kBiasDifference));
#endif
  return halves;
}

/// `T` is the result's type. With `kCodes` the cache is FP8, which becomes fp16 most cheaply, so all operands are that.
template <class T, bool kCodes>
struct MmaDecode {
  using Work = simt::FlashWork<MlaDecodeArgs>;
  using Operand = std::conditional_t<kCodes, Half, T>;
  static constexpr int kWarps = 4;
  static constexpr int kMaxThreads = (kWarps + 1) * Simt::kLanes;
  static constexpr int kCoreThreads = 2 * kMaxThreads;
  static constexpr bool kStartsEarly = true;
  static constexpr int kRows = 16;
  static constexpr int kKeys = 32;
  static constexpr int kChannels = kLatent / kWarps;
  static constexpr int kSteps = kChannels / 16 + 1;
  static constexpr int kElement = kCodes ? 1 : 2;
  static constexpr int kRowBytes = kCacheWidth * kElement;
  static constexpr int kPitch = kRowBytes + 16;
  static constexpr int kMaxStages = 8;

  struct Local {
    Arrival full[kMaxStages];
    Arrival empty[kMaxStages];
    float4 scores[2][kWarps][kKeys / 8][Simt::kLanes];
  };

  using Scores = Array<float, kKeys / 2>;
  using Sums = Array<float, kChannels / 2>;

  Work work;
  int stages;
  bool uses_copy_engine;

  static int fitting_stages(const Queue& queue, int core_groups) {
    constexpr int kReservedBytes = 1024;
    const int bytes = (Simt::limits(queue).local_bytes + kReservedBytes) / core_groups - kReservedBytes;
    return min_of<int>((bytes - sizeof(Local)) / (kKeys * kPitch), int{kMaxStages});
  }

  static int core_groups(const MlaDecodeArgs& args, const Queue& queue) {
    if (getenv("FK_G")) return atoi(getenv("FK_G"));
    return (kCodes || args.sequence_rows() > kRows) && fitting_stages(queue, 2) >= 2 ? 2 : 1;
  }

  static Work work_for(const MlaDecodeArgs& args, const Queue& queue) {
    return Work::of(args, kRows, core_groups(args, queue) * Simt::limits(queue).cores, queue);
  }

  static void launch(const Work& work, const Queue& queue) {
    int stages = fitting_stages(queue, core_groups(work.args, queue));
    if (getenv("FK_S")) stages = min_of(stages, atoi(getenv("FK_S")));
    Simt::launch(queue, {work.groups(), kMaxThreads, static_cast<int>(sizeof(Local)) + stages * kKeys * kPitch},
                 MmaDecode{work, stages, facts(queue.device).has_copy_engine && !getenv("FK_A")});
  }

  static FERRULE_INLINE Local& local() { return *reinterpret_cast<Local*>(Simt::local()); }
  static FERRULE_INLINE uint8_t* tile(int stage) { return Simt::local() + sizeof(Local) + stage * (kKeys * kPitch); }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    if (Simt::thread() < stages) {
      local().full[Simt::thread()].reset(Simt::kLanes);
      local().empty[Simt::thread()].reset(kWarps);
    }
    Simt::barrier();
    Simt::await_earlier_kernels();
    RingPlace place;
    if (Simt::sub_group() == kWarps) {
      work.for_each_block(simt, [&](const QueryBlock& block) {
        for (int first = block.keys.begin; first < block.keys.end; first += kKeys, place.advance(stages)) feed(block, first, place);
      });
      Simt::commit_copies();
      Simt::await_copies<0>();
    } else {
      int turn = 0;
      work.for_each_block(simt, [&](const QueryBlock& block) { attend(simt, block, place, turn); });
    }
  }

  /// The last key is repeated, since the slots after it may hold NaN.
  FERRULE_INLINE void feed(const QueryBlock& block, int first, const RingPlace& place) const {
    const uint8_t* row = work.args.key(block, min_of(first + Simt::lane(), block.keys.end - 1));
    Arrival& full = local().full[place.stage];
    local().empty[place.stage].await(place.parity ^ 1);
    if (uses_copy_engine) {
      full.expect(kRowBytes);
      return full.copy(tile(place.stage) + Simt::lane() * kPitch, row, kRowBytes);
    }
    constexpr int kRowLanes = 4 * kElement;
    FERRULE_NO_UNROLL
    for (int key = Simt::lane() / kRowLanes; key < kKeys; key += Simt::kLanes / kRowLanes) {
      const auto* from = reinterpret_cast<const uint8_t*>(__shfl_sync(0xffffffffU, reinterpret_cast<uintptr_t>(row), key));
      FERRULE_UNROLL
      for (int i = 0; i < kRowBytes / 16 / kRowLanes; ++i) {
        const int at = 16 * (i * kRowLanes + Simt::lane() % kRowLanes);
        Simt::copy_async(tile(place.stage) + key * kPitch + at, from + at);
      }
    }
    full.arrive_after_copies();
  }

  static FERRULE_INLINE int channel_of(int step) {
    return step < kSteps - 1 ? Simt::sub_group() * kChannels + 16 * step : kLatent + 16 * Simt::sub_group();
  }

  /// In the order in which a lane gets the codes, and scaled into fp16's range. Returns what undoes that.
  FERRULE_INLINE RowPair load_for_codes(Array<Words4, kSteps>& queries, const QueryBlock& block) const {
    const Rows& q = work.args.q;
    float values[2][kSteps][4];
    const auto load = [&]<class Word>(Word /*four_values*/, const auto& value_of) {
      FERRULE_UNROLL
      for (int i = 0; i < 2 * kSteps; ++i) {
        const Word four = reinterpret_cast<const Word*>(lane_query(q, block, 0, i / kSteps))[channel_of(i % kSteps) / 4 + Simt::lane() % 4];
        FERRULE_UNROLL
        for (int k = 0; k < 4; ++k) values[i / kSteps][i % kSteps][k] = value_of(four >> (2 * sizeof(Word) * k));
      }
    };
    if (q.dtype == DType::kFloat8E4M3) {
      load(uint32_t{}, [](uint32_t code) { return to_float(Half{static_cast<uint16_t>(halves_of_codes(code))}); });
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

  FERRULE_INLINE void attend(const Simt& simt, const QueryBlock& block, RingPlace& place, int& turn) const {
    Array<Words4, kSteps> queries;
    RowPair scales{1, 1};
    if constexpr (kCodes) {
      scales = load_for_codes(queries, block);
    } else {
      load_queries(queries, work.args.q, block, 0, [](int step) { return channel_of(step); });
    }
    scales = {scales[0] * work.args.score_scale(), scales[1] * work.args.score_scale()};
    const bool is_bad = work.is_bad(simt, block);
    RunningSoftmax softmax(block, 0);
    Sums sums{};
    FERRULE_NO_UNROLL
    for (int first = block.keys.begin; first < block.keys.end; first += kKeys, place.advance(stages), turn ^= 1) {
      local().full[place.stage].await(place.parity);
      Scores scores = multiply_keys(queries, tile(place.stage));
      scale_rows(scores, scales);
      add_other_warps(scores, turn);
      rescale(sums, softmax.weigh(scores, first, 1));
      add_values(sums, as_operands<Operand>(scores), tile(place.stage));
      __syncwarp();
      if (Simt::lane() == 0) local().empty[place.stage].arrive();
    }
    const RowPair factors = softmax.finish(work, block, 0, is_bad, Simt::sub_group() == 0);
    const int pair = Simt::lane() % 4;
    if constexpr (kCodes) {
      // Of two tiles of sums, one has the even channels and one the odd.
      FERRULE_UNROLL
      for (int i = 0; i < kChannels / 8; ++i) {
        float* row = &sums[i / 2 * 8 + i % 2 * 2];
        const float third = row[1];
        row[1] = row[4];
        row[4] = third;
      }
    }
    store_results<T>(work, block, 0, sums, factors, [&](int i) { return channel_of(i / 2) + (kCodes ? 4 * pair + i % 2 * 2 : i % 2 * 8 + 2 * pair); });
  }

  static FERRULE_INLINE Scores multiply_keys(const Array<Words4, kSteps>& queries, const uint8_t* keys) {
    Scores scores{};
    FERRULE_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if constexpr (kCodes) {
        const Words4 codes = load_matrices<false>(keys + Simt::lane() * kPitch + channel_of(step));
        FERRULE_UNROLL
        for (int i = 0; i < 4; ++i) mma<Half>(&scores[4 * i], queries[step], halves_of_codes(codes[i]), halves_of_codes(codes[i] >> 16));
      } else {
        FERRULE_UNROLL
        for (int i = 0; i < 2; ++i) multiply_tile<T, true>(&scores[8 * i], queries[step], keys + 16 * i * kPitch + 2 * channel_of(step), kPitch);
      }
    }
    return scores;
  }

  /// In one order, so that all get the same bits.
  static FERRULE_INLINE void add_other_warps(Scores& scores, int turn) {
    auto& parts = local().scores[turn];
    FERRULE_UNROLL
    for (int i = 0; i < kKeys / 8; ++i)
      parts[Simt::sub_group()][i][Simt::lane()] = make_float4(scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]);
    barrier_of<1, kWarps * Simt::kLanes>();
    FERRULE_UNROLL
    for (int i = 0; i < kWarps * kKeys / 8; ++i) {
      const auto part = bit_cast<Array<float, 4>>(float4{parts[i / 4][i % 4][Simt::lane()]});
      FERRULE_UNROLL
      for (int k = 0; k < 4; ++k) scores[i % 4 * 4 + k] = i < 4 ? part[k] : scores[i % 4 * 4 + k] + part[k];
    }
  }

  static FERRULE_INLINE void add_values(Sums& sums, const Array<Words4, 2>& weights, const uint8_t* values) {
    FERRULE_UNROLL
    for (int step = 0; step < kSteps - 1; ++step) {
      if constexpr (kCodes) {
        // A word has two channels of two keys.
        Words4 codes = load_matrices<true>(values + Simt::lane() * kPitch + channel_of(step));
        FERRULE_UNROLL
        for (uint32_t& word : codes.items) word = __byte_perm(word, 0, 0x3120);
        FERRULE_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int shift = i % 2 * 16;
          mma<Half>(&sums[8 * step + i % 2 * 4], weights[i / 2], halves_of_codes(codes[i / 2 * 2] >> shift), halves_of_codes(codes[i / 2 * 2 + 1] >> shift));
        }
      } else {
        FERRULE_UNROLL
        for (int i = 0; i < 2; ++i) multiply_tile<T, false>(&sums[8 * step], weights[i], values + 16 * i * kPitch + 2 * channel_of(step), kPitch);
      }
    }
  }
};

template <class T>
Kernel of_type(const MlaDecodeArgs& args, const Queue& queue) {
  if (args.key_dtype() == DType::kFloat8E4M3) return simt::flash_kernel<Simt, MmaDecode<T, true>>("mma_decode", args, queue);
  return simt::flash_kernel<Simt, MmaDecode<T, false>>("mma_decode", args, queue);
}

}  // namespace

Kernel mma_flash(const MlaDecodeArgs& args, const Queue& queue) {
  if (!is_tuned(args)) return {};
  return args.out.dtype == DType::kFloat16 ? of_type<Half>(args, queue) : of_type<BFloat16>(args, queue);
}

}  // namespace ferrule::cuda
