// GEMM and GEMV of bf16 by bf16 with `vdpbf16ps`, which adds two exact products to each fp32 lane.
//
// Tile: 3 vectors of tokens by 8 weight rows. A vector holds a few values of K for each of a group of tokens, and the
// same values of a row are broadcast to all of them. So the weight is read in place, and only the tokens are
// rearranged. The order of a sum does not depend on the number of tokens.
#pragma once

#include "backends/cpu/gemm/driver.h"
#include "backends/cpu/simd/avx512.h"

namespace ferrule::cpu {

struct Avx512Bf16 : Avx512 {
  /// Each lane of `a` and `b` is a pair of bf16 values.
  static FERRULE_INLINE Floats fma(Floats a, Floats b, Floats c) {
    return _mm512_dpbf16_ps(c, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
  }
  static FERRULE_INLINE Floats splat(float pair) { return _mm512_set1_ps(pair); }
};

/// For a matrix without experts, whose width is a multiple of `kStep`. With steps of 8 values a group is 4 tokens.
/// With steps of 2 it is 16, which take longer to rearrange, but the broadcasts leave the multipliers alone.
template <int kStep>
class Bf16Matmul {
 public:
  static size_t prepared_bytes(int64_t tokens, int64_t width) {
    return (tokens + kGroup - 1) * width * sizeof(BFloat16);
  }

  /// The lanes after the last token keep what they held. Their sums are never read.
  static void prepare(const Prepared& prepared, int64_t token, const void* values, DType /*dtype*/) {
    copy_steps(prepared, token, static_cast<const uint8_t*>(values), 0);
  }

  static void prepare_group(const Prepared& prepared, int64_t first, const uint8_t* const* rows)
    requires(kStep == 2)
  {
    uint8_t* to = group_at(prepared, first / kGroup);
    const int64_t whole = prepared.width / kStep / 4 * 4;
    for (int64_t step = 0; step < whole; step += 4)
      store_unaligned(to + step * sizeof(Floats), Avx512::transpose(rows, step * kStepBytes));
    for (int i = 0; i < kGroup; ++i) copy_steps(prepared, first + i, rows[i], whole);
  }

  static void multiply(const Batch& batch, int64_t first_panel, int64_t end_panel) {
    const int64_t groups = ceil_div(batch.count, kGroup);
    const int64_t block = round_up(ceil_div(groups, ceil_div(groups, kBlockGroups)), kGroups);
    const int64_t end_row = min_of(end_panel * kPanelRows, batch.out.width);
    for (int64_t row = first_panel * kPanelRows; row < end_row; row += kChunkRows) {
      for (int64_t first = 0; first < groups; first += block)
        multiply_block(batch, row, min_of(kChunkRows, end_row - row), first, min_of(block, groups - first));
    }
  }

 private:
  using Floats = Avx512::Floats;
  static constexpr int kStepBytes = kStep * sizeof(BFloat16);
  static constexpr int kGroup = sizeof(Floats) / kStepBytes;  // Of tokens.
  // 24 accumulators, 3 groups and a weight take 28 registers.
  static constexpr int kGroups = 3;
  static constexpr int kRows = 8;
  // A block of tokens by a chunk of K takes 384 KiB, and stays in L2 while a chunk of rows goes by.
  static constexpr int kBlockGroups = 96 / kGroup;
  static constexpr int64_t kChunkBytes = 4096;
  static constexpr int64_t kChunkRows = kRowChunkPanels * kPanelRows;
  using Totals = float[kChunkRows + kPanelRows];  // The padding spreads the tokens over the cache's sets.

  /// A chunk of 8 rows. All its tiles together fetch the next one, at an even pace.
  struct Strip {
    Array<const uint8_t*, kRows> rows;
    int64_t bytes;
    int64_t group_pitch;
    const uint8_t* next;
    int64_t row_pitch;
    int64_t pace;
    int64_t fetched = 0;
  };

  static uint8_t* group_at(const Prepared& prepared, int64_t group) {
    return prepared.data + group * kGroup * prepared.width * sizeof(BFloat16);
  }

  static void copy_steps(const Prepared& prepared, int64_t token, const uint8_t* values, int64_t first) {
    uint8_t* to = group_at(prepared, token / kGroup) + token % kGroup * kStepBytes;
    const int64_t steps = prepared.width / kStep;
    for (int64_t step = first; step < steps; ++step)
      memcpy(to + step * sizeof(Floats), values + step * kStepBytes, kStepBytes);
  }

  static void multiply_block(const Batch& batch, int64_t first_row, int64_t row_count, int64_t first_group,
                             int64_t groups) {
    alignas(kCacheLine) Totals totals[kBlockGroups * kGroup];
    const Rows& weight = batch.weight.bytes;
    const int64_t row_bytes = batch.weight.width * int64_t{sizeof(BFloat16)};
    // Few tokens fit L2 whole, and whole rows stream best from memory.
    const bool is_cut = kStep == 2 && row_bytes > kChunkBytes;
    const int64_t chunk = is_cut ? round_up(ceil_div(row_bytes, ceil_div(row_bytes, kChunkBytes)), 64) : row_bytes;
    for (int64_t at = 0; at < row_bytes; at += chunk) {
      for (int64_t column = 0; column < row_count; column += kRows) {
        Strip strip{{},
                    min_of(chunk, row_bytes - at),
                    kGroup * row_bytes,
                    nullptr,
                    weight.pitches[0],
                    ceil_div<int64_t>(kCacheLine, ceil_div(groups, kGroups))};
        for (int r = 0; r < kRows; ++r) strip.rows[r] = weight.row(first_row + min_of(column + r, row_count - 1)) + at;
        const bool turns = column + kRows >= row_count && at + chunk < row_bytes;
        strip.next = turns ? weight.row(first_row) + at + chunk : strip.rows[0] + kRows * strip.row_pitch;
        multiply_strip(totals, column, group_at(batch.prepared, first_group) + at * kGroup, groups, strip, at > 0);
      }
    }
    const int64_t first = first_group * kGroup;
    on_float_type(batch.out.dtype, [&]<class T>(T) {
      for (int64_t i = 0; i < min_of(groups * kGroup, batch.count - first); ++i)
        convert<Avx512Bf16>(batch.out.row<T>(batch.pairs[first + i].out_row) + first_row, totals[i], row_count);
    });
  }

  static void multiply_strip(Totals* totals, int64_t column, const uint8_t* x, int64_t groups, Strip& strip,
                             bool adds) {
    for (int64_t group = 0; group < groups;) {
      // Two tiles of two groups hide the latency of the sums, which one of a single group would not.
      const int64_t count = groups - group == 4 ? 2 : min_of<int64_t>(kGroups, groups - group);
      const auto run = count == 3 ? multiply_tile<3> : count == 2 ? multiply_tile<2> : multiply_tile<1>;
      run(totals + group * kGroup, column, x + group * strip.group_pitch, strip, adds);
      group += count;
    }
  }

  template <int kCount>
  static void multiply_tile(Totals* totals, int64_t column, const uint8_t* x, Strip& given, bool adds) {
    const Strip strip = given;
    Floats sums[kCount][kRows] = {};
    for (int64_t line = 0; line < strip.bytes; line += kCacheLine, given.fetched += strip.pace) {
      FERRULE_UNROLL
      for (int r = 0; r < kRows; ++r) prefetch_to_l2(strip.next, r * strip.row_pitch + given.fetched);
      const int64_t end = min_of<int64_t>(line + kCacheLine, strip.bytes);
      FERRULE_NO_UNROLL
      for (int64_t at = line; at < end; at += kStepBytes) {
        Floats tokens[kCount];
        FERRULE_UNROLL
        for (int g = 0; g < kCount; ++g) tokens[g] = load_unaligned<Floats>(x + g * strip.group_pitch + at * kGroup);
        FERRULE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Floats weights = broadcast(strip.rows[r] + at);
          FERRULE_UNROLL
          for (int g = 0; g < kCount; ++g) sums[g][r] = Avx512Bf16::fma(weights, tokens[g], sums[g][r]);
        }
      }
    }
    FERRULE_UNROLL
    for (int i = 0; i < kCount * kRows / 4; ++i) {
      const int g = i / (kRows / 4);
      const int r = i % (kRows / 4) * 4;
      store_rows(totals + g * kGroup, column + r, {sums[g][r], sums[g][r + 1], sums[g][r + 2], sums[g][r + 3]}, adds);
    }
  }

  static FERRULE_INLINE Floats broadcast(const uint8_t* step) {
    if constexpr (kStep == 2) return _mm512_set1_ps(load_unaligned<float>(step));
    return _mm512_broadcast_f32x4(load_unaligned<__m128>(step));
  }

  /// Transposes four rows' accumulators within each quarter of a vector, which belongs to one token or to four.
  static FERRULE_INLINE void store_rows(Totals* totals, int64_t column, const Array<Floats, 4>& rows, bool adds) {
    const Floats low[] = {_mm512_unpacklo_ps(rows[0], rows[1]), _mm512_unpacklo_ps(rows[2], rows[3])};
    const Floats high[] = {_mm512_unpackhi_ps(rows[0], rows[1]), _mm512_unpackhi_ps(rows[2], rows[3])};
    const auto first = [](Floats a, Floats b) FERRULE_INLINE_LAMBDA -> Floats { return _mm512_shuffle_ps(a, b, 0x44); };
    const auto second = [](Floats a, Floats b)
                            FERRULE_INLINE_LAMBDA -> Floats { return _mm512_shuffle_ps(a, b, 0xee); };
    const auto put = [&](float* to, __m128 four)
                         FERRULE_INLINE_LAMBDA { _mm_store_ps(to, adds ? _mm_load_ps(to) + four : four); };
    const auto store = [&](int token, Floats quarters) FERRULE_INLINE_LAMBDA {
      put(totals[token] + column, _mm512_castps512_ps128(quarters));
      put(totals[token + kGroup / 4] + column, _mm512_extractf32x4_ps(quarters, 1));
      put(totals[token + kGroup / 2] + column, _mm512_extractf32x4_ps(quarters, 2));
      put(totals[token + 3 * kGroup / 4] + column, _mm512_extractf32x4_ps(quarters, 3));
    };
    if constexpr (kGroup == 4) {
      const Floats halves[] = {low[0] + high[0], low[1] + high[1]};
      store(0, first(halves[0], halves[1]) + second(halves[0], halves[1]));
    } else {
      store(0, first(low[0], low[1]));
      store(1, second(low[0], low[1]));
      store(2, first(high[0], high[1]));
      store(3, second(high[0], high[1]));
    }
  }
};

}  // namespace ferrule::cpu
