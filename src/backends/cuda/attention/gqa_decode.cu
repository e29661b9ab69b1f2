// Grouped-query attention (GQA) for few queries with `mma`, after Flash-Decoding: split-KV across blocks, and a second
// kernel to merge the parts.
//
// Tile: up to 8 query heads of one token by 16 keys, for each of 4 warps.
//
// Pipeline: none in shared memory. Keys and values go from global memory straight into the operands' registers. A dot
// product takes its channels in any order, so each lane can load whole 16-byte pieces.
#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/primitives/mma.cuh"
#include "backends/simt/attention/decode.h"

namespace ferrule::cuda {
namespace {

/// A block takes a token, up to 8 heads that share their keys, and one part of those keys.
template <class T, int kSize>
struct GroupedAttention : simt::AttentionWork {
  static constexpr int kWarps = 4;
  static constexpr int kMaxThreads = kWarps * Simt::kLanes;
  static constexpr int kHeads = 8;
  static constexpr int kWarpKeys = 16;

  struct SharedStorage {
    float sums[kWarps][kHeads][kSize + 4];
    float largest[kWarps][kHeads];
    float totals[kWarps][kHeads];
  };

  struct Head {
    Words4 query[kSize / 32];
    float sums[kSize / 8][4];
    float largest;
    float total;
  };

  static KeySplit split_for(const AttentionArgs& args, const Queue& queue) {
    return split_of<Simt>(args, kHeads, 2, queue);
  }

  static Kernel kernel(const AttentionArgs& args, const Queue& queue) {
    return make_kernel<run>("mma_attention", split_for(args, queue).bytes(args.out.count));
  }

  static void run(const AttentionArgs& args, const Queue& queue) {
    AttentionWork work{args, split_for(args, queue)};
    work.split.partials = reinterpret_cast<float*>(queue.scratch);
    const int64_t groups = args.tokens * args.key_heads * ceil_div(args.group, kHeads) * work.split.parts;
    Simt::launch(queue, {groups, kMaxThreads, sizeof(SharedStorage)}, GroupedAttention{work});
    simt::MergeParts<Simt>::launch(work, queue);
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const Share share = share_of(simt.group(), kHeads);
    const uint8_t* query = args.q.row(share.first_row + min_of(Simt::lane() / 4, share.heads - 1));
    Simt::await_earlier_kernels();
    Head head{{}, {}, no_score(), 0.0F};
    FERRULE_UNROLL
    for (int i = 0; i < kSize / 32; ++i) head.query[i] = Simt::load16(query + 64 * i + Simt::lane() % 4 * 16);
    const KeyRange visible = args.visible(share.token);
    if (share.part >= split.used(visible)) return;
    const KeyRange range = split.part(visible, share.part);
    FERRULE_NO_UNROLL
    for (int first = range.begin + Simt::sub_group() * kWarpKeys; first < range.end; first += kWarps * kWarpKeys)
      add_keys(simt, head, share, first, range.end);
    finish(simt, head, share);
  }

  FERRULE_INLINE void add_keys(const Simt& simt, Head& head, const Share& share, int first, int end) const {
    const int row = Simt::lane() / 4;
    const int pair = Simt::lane() % 4;
    Words4 keys[2][kSize / 32];
    FERRULE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint8_t* key = share.keys + min_of(first + 8 * half + row, end - 1) * args.keys.pitches[0];
      FERRULE_UNROLL
      for (int i = 0; i < kSize / 32; ++i) keys[half][i] = Simt::load16(key + 64 * i + 16 * pair);
    }
    Words4 values[4][kSize / 64];
    bool sees[4];
    FERRULE_UNROLL
    for (int k = 0; k < 4; ++k) {
      const int key = first + k / 2 * 8 + 2 * pair + k % 2;
      sees[k] = key < end && (share.mask == nullptr || share.mask[key] != 0);
      FERRULE_UNROLL
      for (int i = 0; i < kSize / 64; ++i)
        values[k][i] =
            sees[k] ? Simt::load16(share.values + key * args.values.pitches[0] + 128 * i + 16 * row) : Words4{};
    }

    float products[2][4] = {};
    FERRULE_UNROLL
    for (int i = 0; i < kSize / 16; ++i) {
      const int word = i % 2 * 2;
      const Words4 query{head.query[i / 2][word], 0, head.query[i / 2][word + 1], 0};
      FERRULE_UNROLL
      for (int half = 0; half < 2; ++half)
        mma<T>(products[half], query, keys[half][i / 2][word], keys[half][i / 2][word + 1]);
    }
    float probabilities[4];
    float largest = head.largest;
    FERRULE_UNROLL
    for (int k = 0; k < 4; ++k) {
      probabilities[k] = sees[k] ? score_of(simt, products[k / 2][k % 2]) : no_score();
      largest = fmaxf(largest, probabilities[k]);
    }
    largest = row_max(largest);
    const float factor = Simt::exp2(head.largest - score_base(largest));
    head.largest = largest;
    head.total *= factor;
    FERRULE_UNROLL
    for (float& probability : probabilities) head.total += probability = Simt::exp2(probability - score_base(largest));

    // The A operand's eight spare rows carry the rounding error of the probabilities.
    Words4 split_probabilities;
    FERRULE_UNROLL
    for (int k = 0; k < 4; k += 2) {
      const auto rest = [](float probability) { return probability - to_float(round_to<T>(probability)); };
      split_probabilities[k] = round_pair<T>(probabilities[k], probabilities[k + 1]);
      split_probabilities[k + 1] = round_pair<T>(rest(probabilities[k]), rest(probabilities[k + 1]));
    }
    FERRULE_UNROLL
    for (int i = 0; i < kSize / 8; ++i) {
      const auto of_keys = [&](int k) {
        return __byte_perm(values[k][i / 8][i % 8 / 2], values[k + 1][i / 8][i % 8 / 2], i % 2 == 0 ? 0x5410 : 0x7632);
      };
      FERRULE_UNROLL
      for (float& sum : head.sums[i]) sum *= factor;
      mma<T>(head.sums[i], split_probabilities, of_keys(0), of_keys(2));
    }
  }

  FERRULE_INLINE void finish(const Simt& simt, const Head& head, const Share& share) const {
    SharedStorage& shared = *reinterpret_cast<SharedStorage*>(Simt::local());
    const int warp = Simt::sub_group();
    const int row = Simt::lane() / 4;
    shared.totals[warp][row] = row_sum(head.total);
    shared.largest[warp][row] = head.largest;
    FERRULE_UNROLL
    for (int i = 0; i < kSize / 4; ++i) {
      const float* sums = head.sums[i / 2];
      shared.sums[warp][row][i / 16 * 64 + Simt::lane() % 4 * 16 + i % 2 * 8 + i / 2 % 8] =
          sums[i % 2] + sums[i % 2 + 2];
    }
    Simt::barrier();
    FERRULE_NO_UNROLL
    for (int h = warp; h < share.heads; h += kWarps) {
      float largest = no_score();
      FERRULE_UNROLL
      for (int other = 0; other < kWarps; ++other) largest = fmaxf(largest, shared.largest[other][h]);
      float sums[kSize / 32] = {};
      float total = 0;
      FERRULE_UNROLL
      for (int other = 0; other < kWarps; ++other) {
        const float factor = Simt::exp2(shared.largest[other][h] - score_base(largest));
        total = Simt::fma(factor, shared.totals[other][h], total);
        FERRULE_UNROLL
        for (int i = 0; i < kSize / 32; ++i)
          sums[i] = Simt::fma(factor, shared.sums[other][h][32 * i + Simt::lane()], sums[i]);
      }
      if (split.parts == 1) {
        total += sink_share(simt, share.first_row + h, largest);
        FERRULE_UNROLL
        for (int i = 0; i < kSize / 32; ++i)
          store(share.token, share.first_row + h, 32 * i + Simt::lane(), sums[i], total);
        continue;
      }
      float* partial = split.partial(share.first_row + h, share.part);
      FERRULE_UNROLL
      for (int i = 0; i < kSize / 32; ++i) partial[32 * i + Simt::lane()] = sums[i];
      if (Simt::lane() < 2) partial[kSize + Simt::lane()] = Simt::lane() == 0 ? largest : total;
    }
  }
};

template <class T>
Kernel of_size(const AttentionArgs& args, const Queue& queue) {
  if (args.q.width == 64) return GroupedAttention<T, 64>::kernel(args, queue);
  if (args.q.width == 128) return GroupedAttention<T, 128>::kernel(args, queue);
  return args.q.width == 256 ? GroupedAttention<T, 256>::kernel(args, queue) : Kernel{};
}

}  // namespace

Kernel grouped_attention(const AttentionArgs& args, const Queue& queue) {
  if (args.q.dtype == DType::kFloat32 || !args.q.aligned_to(16) || !args.keys.aligned_to(16) ||
      !args.values.aligned_to(16))
    return {};
  return for_half_type(args.q.dtype, [&]<class T>(T) { return of_size<T>(args, queue); });
}

}  // namespace ferrule::cuda
