// The ways in which a sub-group (warp) of xmx2d_gemm.h gets its weights. Each lane has one weight row of a fragment.
//
//     Value                        the type of both operands
//     kTokens, kColumns            the sub-group's tokens, and its fragments of 16 weight rows
//     kDown, kAcross               the most sub-groups of a work-group along the tokens, and those along the rows
//     kLocalBytes                  for each sub-group
//     Weights(xmx, share)
//     load(xmx, share, depth)      for each fragment, its 32 values from `depth` on. `depth` rises by 32 from 0.
#pragma once

#include "backends/simt/quant/staging.h"
#include "backends/sycl/primitives/xmx2d.h"
#include "formats/all.h"

namespace ferrule::intel {

/// How many values ahead of the loads the prefetches run.
inline constexpr int kPrefetchDepth = 3 * kLineValues;

/// A sub-group's rows of one matrix.
struct WeightShare {
  WeightRows matrix;
  bool is_surface;
  bool may_round_out;  // See `simt::stage`.
  int first_row;
  int sharer;  // Its place among the sub-groups that read the same rows.
  int sharers;

  FERRULE_INLINE Surface surface() const {
    return {matrix.bytes.data, static_cast<int>(matrix.bytes.width), static_cast<int>(matrix.bytes.count),
            static_cast<int>(matrix.bytes.pitches[0])};
  }

  /// Cache lines of the first 16 rows, if the matrix makes a surface.
  template <class Xmx>
  FERRULE_INLINE void prefetch_lines(const Xmx& xmx, int first, int count) const {
    FERRULE_NO_UNROLL
    for (int line = first; is_surface && line < first + count; ++line)
      xmx.template prefetch_block<kFragmentSide>(surface(), first_row, line * kLineValues);
  }

  /// Past the matrix, lanes repeat its last row.
  FERRULE_INLINE const uint8_t* row_of(int lane) const {
    return matrix.bytes.row(min_of<int64_t>(first_row + lane, matrix.bytes.count - 1));
  }
};

using WeightStep = Array<Right, 2>;

/// 16-bit weights that make a surface.
template <class Xmx, class T>
struct SurfaceWeights {
  using Value = T;
  static constexpr int kTokens = 32, kColumns = 4, kDown = 8, kAcross = 4, kLocalBytes = 0;

  FERRULE_INLINE SurfaceWeights(const Xmx& xmx, const WeightShare& share) {
    FERRULE_NO_UNROLL
    for (int depth = 0; depth < kPrefetchDepth; depth += kLineValues) prefetch(xmx, share, depth);
  }

  static FERRULE_INLINE Array<WeightStep, kColumns> load(const Xmx& xmx, const WeightShare& share, int depth) {
    prefetch(xmx, share, depth + kPrefetchDepth);
    Array<WeightStep, kColumns> steps;
    FERRULE_UNROLL_FRAGMENTS
    for (int i = 0; i < 2 * kColumns; ++i) {
      steps[i / 2][i % 2] =
          xmx.load_transposed(share.surface(), share.first_row + i / 2 * kFragmentSide, depth + i % 2 * kFragmentSide);
    }
    return steps;
  }

 private:
  static FERRULE_INLINE void prefetch(const Xmx& xmx, const WeightShare& share, int depth) {
    constexpr int kRows = kColumns * kFragmentSide / kDown;
    FERRULE_NO_UNROLL
    for (int part = share.sharer; part < kDown; part += share.sharers)
      xmx.template prefetch_block<kRows>(share.surface(), share.first_row + part * kRows, depth);
  }
};

/// For weights that the lanes convert. A tall tile spreads that cost over many tokens.
struct ConvertedWeights {
  using Value = BFloat16;
  static constexpr int kTokens = 128, kColumns = 1, kDown = 1, kAcross = 8;
};

/// Float weights of any type and alignment.
template <class Xmx>
struct FloatWeights : ConvertedWeights {
  static constexpr int kLocalBytes = 0;
  const uint8_t* row;

  FERRULE_INLINE FloatWeights(const Xmx& xmx, const WeightShare& share) : row(share.row_of(xmx.lane())) {}

  FERRULE_INLINE Array<WeightStep, 1> load(const Xmx& xmx, const WeightShare& share, int depth) const {
    const DType dtype = formats::float_dtype(share.matrix.type);
    const int lines = dtype == DType::kFloat32 ? 2 : 1;
    share.prefetch_lines(xmx, (depth + kPrefetchDepth) / kLineValues * lines, lines);
    Array<simt::Stored<BFloat16, simt::kPack>, kLineValues / simt::kPack> packs;
    FERRULE_UNROLL_FRAGMENTS
    for (int i = 0; i < kLineValues / simt::kPack; ++i) {
      const int first = depth + i * simt::kPack;
      packs[i] = simt::as_operand(simt::load_floats<simt::kPack>(xmx, row, dtype, first, share.matrix.width - first));
    }
    return {__builtin_bit_cast(WeightStep, packs)};
  }
};

/// Quantised weights. A lane stages a run of its row's blocks in local (shared) memory, and dequantises a slice for
/// each step, straight into the operand's registers.
template <class Xmx, class Format>
struct QuantizedWeights : ConvertedWeights {
  static constexpr int kRunValues = max_of(Format::kBlockSize, 128);
  static constexpr int kRunBytes = kRunValues / Format::kBlockSize * Format::kBlockBytes;
  static constexpr int kPieces = ceil_div(kRunBytes + 16 - Format::kAlignment, 16);
  /// With room for `LocalBlock`'s reads past the end. An odd number of pieces spreads the lanes over the banks.
  static constexpr int kLaneBytes = 16 * ((kPieces + 1) | 1);
  static constexpr int kLocalBytes = kFragmentSide * kLaneBytes;
  const uint8_t* row;

  FERRULE_INLINE QuantizedWeights(const Xmx& xmx, const WeightShare& share) : row(share.row_of(xmx.lane())) {}

  FERRULE_INLINE Array<WeightStep, 1> load(const Xmx& xmx, const WeightShare& share, int depth) const {
    static_assert(formats::kSliceSize == kLineValues);
    uint8_t* staged = xmx.local() + xmx.thread() * kLaneBytes;
    const int before = depth / kRunValues * kRunBytes;
    const int slice = depth % kRunValues / formats::kSliceSize;
    if (slice == 0) {
      const int size = min_of(static_cast<int>(share.matrix.bytes.width) - before, int{kRunBytes});
      simt::stage<Format, 1, kPieces>(xmx, 0, staged, row + before, size, share.may_round_out);
      share.prefetch_lines(xmx, (before + kRunBytes) / Surface::kAlignment,
                           ceil_div(kRunBytes, Surface::kAlignment) + 1);
    }
    const int start =
        simt::skew_of<Format>(simt::low_bits(row + before)) + slice / Format::kSlices * Format::kBlockBytes;
    const auto values = __builtin_bit_cast(
        Array<Sums, 4>,
        formats::dequantize_slice<Format>(simt::LocalBlock<Xmx, Format>{{}, staged, start}, slice % Format::kSlices));
    return {{{as_right<Value>(xmx, values[0], values[1]), as_right<Value>(xmx, values[2], values[3])}}};
  }
};

}  // namespace ferrule::intel
