// GEMM and GEMV for F32, F16 and BF16 weights, in fp32 with no operand rounded.
//
// Few tokens take dot products along K, in tiles of 3 tokens by 4 rows. From 32 tokens on, chunks of the weight are
// transposed into L1 for float_microkernel.h. That changes the order of the sums, so a batch-invariant call avoids it.
#pragma once

#include "backends/cpu/gemm/driver.h"
#include "backends/cpu/gemm/float_microkernel.h"

namespace ferrule::cpu {

template <class Simd, class W>
class FloatMatmul {
 public:
  static size_t prepared_bytes(int64_t tokens, int64_t width) { return tokens * pitch_of(width) * sizeof(float); }

  static void prepare(const Prepared& prepared, int64_t token, const void* values, DType dtype) {
    on_float_type(dtype, [&]<class T>(T) {
      convert<Simd>(row_of(prepared, token), static_cast<const T*>(values), prepared.width);
    });
  }

  static void multiply(const Batch& batch, int64_t begin, int64_t end) {
    const int64_t end_row = min_of(end * kPanelRows, batch.out.width);
    if (batch.count >= kLeastPanelTokens && !batch.is_batch_invariant) {
      for (int64_t row = begin * kPanelRows; row < end_row; row += kChunkRows)
        multiply_row_chunk(batch, row, min_of(row + kChunkRows, end_row));
      return;
    }
    // Many tokens go through a panel in groups, so that both stay in L2.
    const int64_t group = batch.count >= kLeastPanelTokens ? kTokens : batch.count;
    for (int64_t panel = begin * kPanelRows; panel < end_row; panel += kPanelRows) {
      for (int64_t first = 0; first < batch.count; first += group) {
        for (int64_t row = panel; row < min_of(panel + kPanelRows, end_row); row += kRows)
          multiply_rows<kTokens>(batch, row, batch.pairs + first, min_of(group, batch.count - first));
      }
    }
  }

 private:
  using Panel = FloatPanel<Simd>;
  // From this many tokens on, transposing the weight costs less than summing across lanes, and less than converting the
  // weight again for every 3 tokens.
  static constexpr int64_t kLeastPanelTokens = 32;
  // A transposed chunk of K takes 16 KiB of L1, and the tokens' chunks stay in L2 for a whole row chunk.
  static constexpr int64_t kChunk = 4096 / Panel::kWidth;
  static constexpr int64_t kChunkRows = 96;
  // 12 accumulators, 3 tokens and a weight fill 16 registers.
  static constexpr int kRows = 4;
  static constexpr int kTokens = 3;

  /// An odd number of cache lines, so that the tokens do not all fall into the same sets.
  static int64_t pitch_of(int64_t width) { return round_up(width, 32) + 16; }

  static float* row_of(const Prepared& prepared, int64_t token) {
    return reinterpret_cast<float*>(prepared.data) + token * pitch_of(prepared.width);
  }

  static void multiply_row_chunk(const Batch& batch, int64_t first_row, int64_t end_row) {
    const int64_t panels = ceil_div(end_row - first_row, Panel::kWidth);
    typename Panel::Line totals[kChunkRows / Panel::kWidth * kMaxBatch];
    memset(static_cast<void*>(totals), 0, panels * batch.count * sizeof(totals[0]));
    typename Panel::Line panel[kChunk];
    for (int64_t first = 0; first < batch.weight.width; first += kChunk) {
      const int64_t steps = min_of(kChunk, batch.weight.width - first);
      const auto token = [&](int64_t pair) { return row_of(batch.prepared, batch.pairs[pair].token) + first; };
      for (int64_t i = 0; i < panels; ++i) {
        transpose(panel, batch.weight.bytes, first_row + i * Panel::kWidth, end_row, first, steps);
        Panel::multiply(totals + i * batch.count, panel, steps, token, 1, 0, batch.count);
      }
    }
    for (int64_t pair = 0; pair < batch.count; ++pair) {
      for (int64_t at = 0; at < end_row - first_row; at += kPanelRows) {
        store_panel<Simd>(batch.out, batch.pairs[pair].out_row, first_row + at,
                          totals[at / Panel::kWidth * batch.count + pair].lanes() + at % Panel::kWidth);
      }
    }
  }

  static void transpose(typename Panel::Line* panel, const Rows& weight, int64_t first_row, int64_t end_row,
                        int64_t first, int64_t steps) {
    float converted[Panel::kWidth][kChunk];
    const uint8_t* rows[Panel::kWidth];
    for (int i = 0; i < Panel::kWidth; ++i) {
      const W* values = weight.row<W>(min_of(first_row + i, end_row - 1)) + first;
      for (size_t line = 0; line < kChunk * sizeof(W); line += kCacheLine)
        prefetch(values, Panel::kWidth * weight.pitches[0] + line);
      rows[i] = reinterpret_cast<const uint8_t*>(values);
      if (std::is_same_v<W, float> && steps % 4 == 0) continue;
      convert<Simd>(converted[i], values, steps);
      for (int64_t step = steps; step % 4 != 0; ++step) converted[i][step] = 0;
      rows[i] = reinterpret_cast<const uint8_t*>(converted[i]);
    }
    Panel::transpose(panel, rows, steps);
  }

  template <int kCount>
  static void multiply_rows(const Batch& batch, int64_t first_row, const Pairing* pairs, int64_t count) {
    const Rows& out = batch.out;
    const int64_t width = batch.weight.width;
    const int64_t ahead = kRows * batch.weight.bytes.pitches[0];
    const W* rows[kRows];
    for (int r = 0; r < kRows; ++r) rows[r] = batch.weight.bytes.row<W>(min_of(first_row + r, out.width - 1));

    for (; count >= kCount; count -= kCount, pairs += kCount) {
      const float* x[kCount];
      for (int t = 0; t < kCount; ++t) x[t] = row_of(batch.prepared, pairs[t].token);
      typename Simd::Floats sums[kCount][kRows] = {};
      for_each_vector<Simd>(0, width, [&](int64_t i, int64_t lanes) FERRULE_INLINE_LAMBDA {
        FERRULE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          prefetch_to_l2(rows[r] + i, ahead);
          const auto weights = load_some<Simd>(rows[r] + i, lanes);
          FERRULE_UNROLL
          for (int t = 0; t < kCount; ++t) {
            sums[t][r] = Simd::fma(weights, load_some<Simd>(x[t] + i, lanes), sums[t][r]);
          }
        }
      });
      FERRULE_UNROLL
      for (int t = 0; t < kCount; ++t) {
        FERRULE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const int64_t row = first_row + r;
          if (row < out.width) store_float(out.row(pairs[t].out_row), out.dtype, row, Simd::sum(sums[t][r]));
        }
      }
    }
    if constexpr (kCount > 1) {
      if (count > 0) multiply_rows<kCount - 1>(batch, first_row, pairs, count);
    }
  }
};

}  // namespace ferrule::cpu
