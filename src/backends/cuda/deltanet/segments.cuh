// Context parallelism for the delta rule. With few sequences, each is cut into segments that are scanned side by side.
//
// A segment takes a state S to S P + L. A first pass finds L by starting from zeros, and P by starting from the
// identity with values of zero. `JoinSegments` then has each segment's true first state, from which a second pass gives
// the results. The first segment knows its state, and so needs only the first pass.
#pragma once

#include "backends/cuda/deltanet/strip.cuh"

namespace ferrule::cuda {

struct Segments {
  static constexpr int kMost = 8;
  static constexpr int kLeastChunks = 8;

  int count;      // The most that a sequence has.
  int rows;       // Of L and P together.
  float* states;  // Those of all segments but the last.

  /// The fastest count by a model of the time in microseconds, as measured on an H100.
  static Segments best_for(const DeltaRuleArgs& args, const Queue& queue) {
    Segments best{1, args.value_size() + kChunkKeySize, nullptr};
    if (queue.is_batch_invariant || args.value_size() % (kMaxStrips * kStripRows) != 0) return best;
    const int64_t blocks = args.pool.runs.count * args.heads * (args.value_size() / (kMaxStrips * kStripRows));
    const auto chunks = static_cast<float>(args.pool.likely_longest()) / kChunkTokens;
    float least = 0.53F * chunks;
    for (int count = 3; count <= kMost && blocks * (2 * count - 3) <= Simt::limits(queue).cores; ++count) {
      const float each = max_of(0.63F, 0.018F * blocks * (count - 1));  // Many blocks are bound by memory.
      const float time = 2 * each * chunks / count + 4.0F * count + 10;
      if (time < least) best.count = count;
      least = min_of(least, time);
    }
    return best;
  }

  size_t bytes(const DeltaRuleArgs& args) const {
    return args.pool.runs.count * args.heads * (count - 1) * rows * kChunkKeySize * sizeof(float);
  }

  FERRULE_INLINE int tokens_each(const Sequence& sequence) const {
    return max_of(ceil_div(ceil_div(sequence.length(), kChunkTokens), count), int{kLeastChunks}) * kChunkTokens;
  }
  FERRULE_INLINE int used(const Sequence& sequence) const { return ceil_div(sequence.length(), tokens_each(sequence)); }

  /// `head` counts through all sequences.
  FERRULE_INLINE float* row(int64_t head, int segment, int row) const {
    return states + ((head * (count - 1) + segment) * rows + row) * kChunkKeySize;
  }
  FERRULE_INLINE StripRows strip(int64_t head, int segment, int strip) const {
    return {reinterpret_cast<uint8_t*>(row(head, segment, strip * kStripRows)), kChunkKeySize * sizeof(float),
            DType::kFloat32};
  }
};

/// Replaces each L by the state after its segment, in fp32. A block has 16 rows of one head, and a thread one column of
/// half of them.
struct JoinSegments {
  static constexpr int kMaxThreads = 2 * kChunkKeySize;
  static constexpr bool kDependentLaunch = true;
  static constexpr int kOwnRows = 8;
  static constexpr int kRows = 2 * kOwnRows;

  DeltaRuleArgs args;
  Segments segments;

  static void launch(const DeltaRuleArgs& args, const Segments& segments, const Queue& queue) {
    const int64_t blocks = args.pool.runs.count * args.heads * (args.value_size() / kRows);
    Simt::launch(queue, {blocks, kMaxThreads, kRows * kChunkKeySize * sizeof(float)}, JoinSegments{args, segments});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int head_blocks = args.value_size() / kRows;
    const int head = static_cast<int>(simt.group()) / head_blocks;
    const int column = Simt::thread() % kChunkKeySize;
    const int own = Simt::thread() / kChunkKeySize * kOwnRows;
    const int first_row = static_cast<int>(simt.group()) % head_blocks * kRows + own;
    float* before = reinterpret_cast<float*>(Simt::local()) + own * kChunkKeySize;
    Simt::await_earlier_kernels();
    const Sequence sequence = args.pool.sequence(head / args.heads);
    if (!simt::DeltaChunks::takes(sequence) || segments.used(sequence) < 3) return;
    float sums[kOwnRows];
    FERRULE_UNROLL
    for (int i = 0; i < kOwnRows; ++i) sums[i] = segments.row(head, 0, first_row + i)[column];
    FERRULE_NO_UNROLL
    for (int segment = 1; segment < segments.used(sequence) - 1; ++segment) {
      float* after = segments.row(head, segment, first_row) + column;
      float factors[kChunkKeySize];
      FERRULE_UNROLL
      for (int k = 0; k < kChunkKeySize; ++k)
        factors[k] = segments.row(head, segment, args.value_size())[k * kChunkKeySize + column];
      Simt::barrier();
      FERRULE_UNROLL
      for (int i = 0; i < kOwnRows; ++i) {
        before[i * kChunkKeySize + column] = sums[i];
        sums[i] = after[i * kChunkKeySize];
      }
      Simt::barrier();
      FERRULE_UNROLL
      for (int k = 0; k < kChunkKeySize; k += 4) {
        FERRULE_UNROLL
        for (int i = 0; i < kOwnRows; ++i) {
          const auto four = simt::Stored<float, 4>::load(simt, before + i * kChunkKeySize + k);
          FERRULE_UNROLL
          for (int j = 0; j < 4; ++j) sums[i] = Simt::fma(four[j], factors[k + j], sums[i]);
        }
      }
      FERRULE_UNROLL
      for (int i = 0; i < kOwnRows; ++i) after[i * kChunkKeySize] = sums[i];
    }
  }
};

}  // namespace ferrule::cuda
