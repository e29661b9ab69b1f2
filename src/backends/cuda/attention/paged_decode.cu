// Grouped-query attention over paged caches with `mma`, bound by memory bandwidth. It is flash attention, with the keys
// shared out by simt/mla/tile_scheduler.h.
//
// Tile: the up to 16 queries of a sequence that share a key head, by 32 keys, in 16 bits or FP8.
//
// Pipeline: a block is one warp, so it needs no barrier. Tiles of keys and of values take turns in a ring of shared
// memory, which `cp.async` fills. So every page size is equally fast.
#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/attention/online_softmax.cuh"
#include "backends/cuda/attention/warp_attention.cuh"
#include "backends/simt/mla/flash_tiles.h"

namespace ferrule::cuda {
namespace {

using simt::PagedFlashArgs;

template <class T, int kSize, bool kCodes>
struct PagedDecode {
  using Work = simt::FlashWork<PagedFlashArgs>;
  using Warp = WarpAttention<T, kCodes>;
  static constexpr int kMaxThreads = Simt::kLanes;
  static constexpr int kMostBlocks = 8;  // On an SM.
  static constexpr int kCoreThreads = kMostBlocks * kMaxThreads;
  static constexpr bool kAwaitsFirst = true;
  static constexpr int kKeys = Warp::kKeys;
  static constexpr int kSteps = kSize / 16;
  static constexpr int kRowBytes = kSize * Warp::kElement;
  static constexpr int kPitch = kRowBytes + 16;
  static constexpr int kStageBytes = kKeys * kPitch;
  static constexpr int kStages = 3;  // More are no faster.

  Work work;

  static Work work_for(const PagedFlashArgs& args, const Queue& queue) {
    const simt::Limits limits = Simt::limits(queue);
    int blocks = kMostBlocks;
    while (blocks > 1 && shared_bytes_each(limits, blocks) < kStages * kStageBytes) --blocks;
    return Work::of(args, Warp::kRows, blocks * limits.cores, queue);
  }

  static void launch(const Work& work, const Queue& queue) {
    Simt::launch(queue, {work.groups(), kMaxThreads, kStages * kStageBytes}, PagedDecode{work});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    work.for_each_block(simt, [&](const QueryBlock& block) { attend(simt, block); });
  }

  /// A lane looks up one key of each tile, a tile ahead. The last key repeats, since the slots after it may hold NaN.
  class Ring {
   public:
    FERRULE_INLINE Ring(const PagedFlashArgs& args, const QueryBlock& block)
        : args_(args), block_(block), first_(block.keys.begin) {
      look_up(first_);
      __syncwarp();
      FERRULE_UNROLL
      for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage % 2 == 1, stage);
    }

    /// Waits for the next tile, and reuses the previous one's stage.
    FERRULE_INLINE const uint8_t* next(bool are_values) {
      Simt::await_copies<kStages - 2>();
      __syncwarp();
      fetch(are_values, stage_);
      stage_ = stage_ + 1 < kStages ? stage_ + 1 : 0;
      return Simt::local() + stage_ * kStageBytes;
    }

   private:
    FERRULE_INLINE int own_key(int first) const { return min_of(first + Simt::lane(), block_.keys.end - 1); }

    /// Each hint gains about 2% for its size of row.
    static FERRULE_INLINE void copy(uint8_t* to, const uint8_t* from) {
      if constexpr (kRowBytes < 256) {
        Simt::copy_async_once(to, from);
      } else {
        asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
                     : "memory");
      }
    }

    FERRULE_INLINE void look_up(int first) {
      if (first < block_.keys.end) next_page_ = args_.keys.page_bits(block_.source, args_.keys.column(own_key(first)));
    }

    FERRULE_INLINE void fetch(bool are_values, int stage) {
      constexpr int kRowLanes = min_of(kRowBytes / 16, 8);
      if (first_ < block_.keys.end) {
        if (!are_values) {
          page_ = next_page_;
          look_up(first_ + kKeys);
        }
        const PagedHeads& cache = args_;
        const uint8_t* row = are_values ? cache.value(page_, block_.key_head, own_key(first_))
                                        : cache.key(page_, block_.key_head, own_key(first_));
        const int piece = Simt::lane() % kRowLanes * 16;
        uint8_t* to = Simt::local() + stage * kStageBytes + Simt::lane() / kRowLanes * kPitch + piece;
        FERRULE_UNROLL
        for (int key = 0; key < kKeys; key += Simt::kLanes / kRowLanes) {
          const uint8_t* from = row_of_lane(row, key + Simt::lane() / kRowLanes) + piece;
          FERRULE_UNROLL
          for (int at = 0; at < kRowBytes; at += 16 * kRowLanes) copy(to + key * kPitch + at, from + at);
        }
      }
      if (are_values) first_ += kKeys;
      Simt::commit_copies();
    }

    const PagedFlashArgs& args_;
    const QueryBlock& block_;
    int first_;
    int page_ = 0;
    int next_page_ = 0;
    int stage_ = kStages - 1;
  };

  FERRULE_INLINE void attend(const Simt& simt, const QueryBlock& block) const {
    const PagedFlashArgs& args = work.args;
    Ring ring(args, block);
    Array<Words4, kSteps> queries;
    const RowPair scales = Warp::load(queries, args, block, [](int step) { return 16 * step; });
    const bool is_bad = work.is_bad(simt, block);
    const int begins[] = {args.begin_of(block, lane_row(0, 0)), args.begin_of(block, lane_row(0, 1))};
    const int last_begin = args.begin_of(block, block.rows - 1);
    OnlineSoftmax<> softmax(block, 0);
    Array<float, kSize / 2> sums{};
    FERRULE_NO_UNROLL
    for (int first = block.keys.begin; first < block.keys.end; first += kKeys) {
      const uint8_t* keys = ring.next(false);
      typename Warp::Scores scores{};
      FERRULE_UNROLL
      for (int step = 0; step < kSteps; ++step)
        Warp::add_scores(scores, queries[step], Warp::template load_step<true>(keys, 16 * step, kPitch, 8 * kPitch));
      scale_rows(scores, scales);
      if (args.softcap != 0 || first < last_begin) {
        FERRULE_UNROLL
        for (int i = 0; i < kKeys / 2; ++i) {
          const int key = first + i / 4 * 8 + Simt::lane() % 4 * 2 + i % 2;
          scores[i] = key < begins[i / 2 % 2] ? no_score() : args.capped(simt, scores[i]);
        }
      }
      rescale(sums, softmax.to_probabilities(scores, first, 1));
      const auto probabilities = as_operands<typename Warp::Operand>(scores);
      const uint8_t* values = ring.next(true);
      FERRULE_UNROLL
      for (int step = 0; step < kSteps; ++step)
        Warp::add_values(&sums[8 * step], probabilities,
                         Warp::template load_step<false>(values, 16 * step, kPitch, 8 * kPitch));
    }
    store_results<T>(work, block, 0, 0, Warp::in_channel_order(sums), softmax.finish(work, block, 0, is_bad, true));
  }
};

template <int kSize>
Kernel of_size(const PagedAttentionArgs& args, const Queue& queue) {
  return for_half_type(args.q.dtype, [&]<class T>(T) {
    return args.keys.dtype == DType::kFloat8E4M3
               ? simt::flash_kernel<Simt, PagedDecode<T, kSize, true>>("mma_paged", args, queue)
               : simt::flash_kernel<Simt, PagedDecode<T, kSize, false>>("mma_paged", args, queue);
  });
}

}  // namespace

Kernel mma_flash(const PagedAttentionArgs& args, const Queue& queue) {
  const bool has_operands =
      args.q.dtype != DType::kFloat32 && (args.keys.dtype == args.q.dtype || args.keys.dtype == DType::kFloat8E4M3);
  if (!has_operands || !args.q.aligned_to(16) || !args.out.aligned_to(16) || args.cache.values.pages > INT32_MAX ||
      !simt::FlashLayout::is_aligned(simt::flash_view(args)))
    return {};
  if (args.q.width == 64) return of_size<64>(args, queue);
  if (args.q.width == 128) return of_size<128>(args, queue);
  return args.q.width == 256 ? of_size<256>(args, queue) : Kernel{};
}

}  // namespace ferrule::cuda
