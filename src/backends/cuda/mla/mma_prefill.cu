// MLA prefill for GPUs without wgmma, after FlashAttention-2.
//
// Tile: 128 queries by 64 keys. Each of 8 warps keeps 16 queries, their scores and their accumulators in registers.
//
// Pipeline: all threads fetch the next keys and values with `cp.async`, into the second of two stages of shared memory.
#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/attention/online_softmax.cuh"
#include "backends/cuda/mla/shapes.h"

namespace ferrule::cuda {
namespace {

template <class T>
struct MmaPrefill {
  using Work = simt::FlashWork<MlaPrefillArgs>;
  static constexpr int kMaxThreads = 256;
  static constexpr int kRows = kMaxThreads / 2;
  static constexpr int kKeys = 64;
  static constexpr int kPitch = 2 * (kKeyWidth + kValueWidth) + 16;  // A key, and then its value.

  Work work;

  static Work work_for(const MlaPrefillArgs& args, const Queue& /*queue*/) { return {args, kRows}; }

  static void launch(const Work& work, const Queue& queue) {
    Simt::launch(queue, {work.groups(), kMaxThreads, 2 * kKeys * kPitch}, MmaPrefill{work});
  }

  static FERRULE_INLINE uint8_t* tile(int first) { return Simt::local() + first / kKeys % 2 * (kKeys * kPitch); }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    work.for_each_block(simt, [&](const QueryBlock& block) { attend(block); });
  }

  /// Repeats the last key, since the rows after it may hold NaN.
  FERRULE_INLINE void fetch(const QueryBlock& block, int first) const {
    FERRULE_UNROLL
    for (int pass = 0; pass < kKeys * 8 / kMaxThreads && first < block.keys.end; ++pass) {
      const int row = (pass * kMaxThreads + Simt::thread()) / 8;
      const int key = min_of(first + row, block.keys.end - 1);
      const int piece = Simt::thread() % 8 * 16;
      uint8_t* to = tile(first) + row * kPitch + piece;
      const uint8_t* keys = work.args.key(block, key) + piece;
      const uint8_t* values = work.args.value(block, key) + piece;
      FERRULE_UNROLL
      for (int at = 0; at < 2 * kKeyWidth; at += 128) Simt::copy_async(to + at, keys + at);
      FERRULE_UNROLL
      for (int at = 0; at < 2 * kValueWidth; at += 128) Simt::copy_async(to + 2 * kKeyWidth + at, values + at);
    }
    Simt::commit_copies();
  }

  FERRULE_INLINE void attend(const QueryBlock& block) const {
    const int top = 16 * Simt::sub_group();
    fetch(block, 0);
    Array<Words4, kKeyWidth / 16> queries;
    load_queries(queries, work.args.q, block, top, [](int step) { return 16 * step; });
    const float scale = work.args.score_scale();
    const int end = top < block.rows ? block.end_of(top + 15) : 0;
    OnlineSoftmax<> softmax(block, top);
    Array<float, kValueWidth / 2> sums{};
    FERRULE_NO_UNROLL
    for (int first = 0; first < block.keys.end; first += kKeys) {
      Simt::await_copies<0>();
      Simt::barrier();
      fetch(block, first + kKeys);
      if (first >= end) continue;
      Array<float, kKeys / 2> scores{};
      FERRULE_UNROLL
      for (int i = 0; i < kKeyWidth / 16 * 4; ++i)
        multiply_tile<T>(&scores[i % 4 * 8], queries[i / 4],
                         load_tile<true>(tile(first) + i % 4 * 16 * kPitch + i / 4 * 32, kPitch));
      if (scale <= 0) scale_rows(scores, {scale, scale});
      rescale(sums, softmax.to_probabilities(scores, first, scale > 0 ? scale : 1));
      const auto probabilities = as_operands<T>(scores);
      FERRULE_UNROLL
      for (int i = 0; i < kKeys / 16 * 8; ++i)
        multiply_tile<T>(&sums[i % 8 * 8], probabilities[i / 8],
                         load_tile<false>(tile(first) + i / 8 * 16 * kPitch + 2 * kKeyWidth + i % 8 * 32, kPitch));
    }
    store_results<T>(work, block, top, 0, sums, softmax.finish(work, block, top, block.is_bad, true));
  }
};

}  // namespace

Kernel mma_flash(const MlaPrefillArgs& args, const Queue& queue) {
  if (!is_tuned(args)) return {};
  return for_half_type(args.out.dtype,
                       [&]<class T>(T) { return simt::flash_kernel<Simt, MmaPrefill<T>>("mma_prefill", args, queue); });
}

}  // namespace ferrule::cuda
