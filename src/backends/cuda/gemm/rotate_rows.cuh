// Rounds rows to int8 with one scale for each, after a Hadamard rotation of every 128 values. The rotation spreads an
// outlier over its neighbours, and keeps the dot product of two rows up to a constant factor.
//
// A block takes one token, or a weight's rows in turn while the next one loads. A thread takes a slice. An MMA mixes 16
// values of four neighbouring threads, and three rounds of butterflies within each thread do the rest. Both operands
// get the same order, so it need not be natural.
#pragma once

#include "backends/cuda/gemm/dequant_fragments.cuh"
#include "backends/cuda/primitives/wgmma.cuh"
#include "backends/simt/primitives/floats.h"
#include "kernel/int8_activations.h"

namespace ferrule::cuda {

inline constexpr int kRotatedValues = 128;
inline constexpr int kMaxRotatedWidth = 1024 * formats::kSliceSize;

using SlicePairs = Array<uint32_t, formats::kSliceSize / 2>;

struct RotatedRows {
  Rows codes;
  float* scales;
};

struct TokenRows {
  static constexpr int kWarpBytes = 0;
  static constexpr float kScaleFactor = 1;
  Rows rows;

  static FERRULE_INLINE int place_of(int row) { return row; }

  static FERRULE_INLINE void fetch(const Simt& /*simt*/, uint8_t* /*shared*/, int64_t /*row*/) {}

  FERRULE_INLINE SlicePairs load(const Simt& simt, const uint8_t* /*shared*/, int64_t row) const {
    const int first = Simt::thread() * formats::kSliceSize;
    const uint8_t* from = rows.row(row);
    Array<simt::Bytes16, 4> pieces{};
    if (first >= rows.width) return {};
    if (rows.dtype == DType::kBFloat16 && simt::is_aligned(from)) {
      FERRULE_UNROLL
      for (int i = 0; i < 4; ++i) pieces[i] = Simt::load16(from + 2 * first + 16 * i);
    } else {
      FERRULE_UNROLL
      for (int i = 0; i < 4; ++i)
        pieces[i] = simt::as_operand(simt::load_floats<8>(simt, from, rows.dtype, first + 8 * i)).pieces[0];
    }
    return bit_cast<SlicePairs>(pieces);
  }
};

template <class Format>
struct WeightRowsOf {
  using RowSegment = simt::Segment<Simt, Format>;
  static constexpr int kWarpBytes = RowSegment::kLocalBytes;
  /// It also undoes the factor of both rotations.
  static constexpr float kScaleFactor = CodeFloats<Format>::kSumFactor * kRotatedValues;
  Rows rows;

  /// Within every 32, rows are stored so that a thread's sums in the GEMM are of 8 adjacent ones.
  static FERRULE_INLINE int place_of(int row) { return (row & ~30) | (row & 6) << 2 | (row & 24) >> 2; }

  /// Starts to copy the warp's segment of a row.
  FERRULE_INLINE void fetch(const Simt& simt, uint8_t* shared, int64_t row) const {
    const bool may_round_out = rows.pitches[0] == rows.width && row > 0 && row + 1 < rows.count;
    simt::stage<Format, Simt::kLanes, RowSegment::kPieces, true>(simt, Simt::lane(), shared, segment(row), size(),
                                                                 may_round_out);
  }

  FERRULE_INLINE SlicePairs load(const Simt& /*simt*/, const uint8_t* shared, int64_t row) const {
    Simt::await_copies<1>();
    Simt::sub_group_barrier();
    const int first_byte = Simt::lane() / Format::kSlices * Format::kBlockBytes;
    if (first_byte >= size()) return {};
    const simt::LocalBlock<Simt, Format> block{
        {}, shared, simt::skew_of<Format>(simt::low_bits(segment(row))) + first_byte};
    const int slice = Simt::lane() % Format::kSlices;
    const auto codes = Format::codes(block, slice);
    constexpr int kGroupWords = Format::kGroupSize / 4;
    SlicePairs pairs;
    FERRULE_UNROLL
    for (int first = 0; first < formats::kSliceWords; first += kGroupWords) {
      const CodeFloats<Format> floats(
          Format::scaling(block, slice * (formats::kSliceWords / kGroupWords) + first / kGroupWords));
      FERRULE_UNROLL
      for (int i = 2 * first; i < 2 * (first + kGroupWords); ++i) pairs[i] = floats.pair(codes[i / 2], i % 2 * 2);
    }
    return pairs;
  }

 private:
  FERRULE_INLINE const uint8_t* segment(int64_t row) const {
    return rows.data + row * rows.pitches[0] + Simt::sub_group() * RowSegment::kBytes;
  }
  FERRULE_INLINE int size() const {
    return min_of(static_cast<int>(rows.width) - Simt::sub_group() * RowSegment::kBytes, RowSegment::kBytes);
  }
};

template <class Source>
struct RotateRows {
  static constexpr int kMaxThreads = kMaxRotatedWidth / formats::kSliceSize;
  static constexpr bool kDependentLaunch = true;
  static constexpr int kHeaderBytes = Simt::kLanes * sizeof(uint32_t);

  Source source;
  int64_t first_row;
  RotatedRows to;

  static void launch(const Rows& rows, int64_t first_row, const RotatedRows& to, const Queue& queue) {
    const auto warps = static_cast<int>(ceil_div(to.codes.width, Simt::kLanes * formats::kSliceSize));
    const int resident = Simt::limits(queue).cores * (kMaxThreads / Simt::kLanes / warps);
    Simt::launch(queue,
                 {Source::kWarpBytes == 0 ? to.codes.count : min_of<int64_t>(to.codes.count, resident),
                  warps * Simt::kLanes, 2 * (kHeaderBytes + warps * Source::kWarpBytes) + 16},
                 RotateRows{{rows}, first_row, to});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const auto step = static_cast<int>(gridDim.x);
    const auto staged = [&](int stage) {
      return Simt::local() + 2 * kHeaderBytes + (2 * Simt::sub_group() + stage) * Source::kWarpBytes;
    };
    const auto fetch = [&](int stage, int row) FERRULE_INLINE_LAMBDA {
      if (row < to.codes.count) source.fetch(simt, staged(stage), first_row + row);
      Simt::commit_copies();
    };
    Words4 mixer;
    FERRULE_UNROLL
    for (int i = 0; i < 4; ++i)
      mixer[i] = kept(entries(Simt::lane() % 4 * 2 + i % 2 * 8, i / 2 * 8 + Simt::lane() / 4));
    Simt::await_earlier_kernels();
    fetch(0, static_cast<int>(blockIdx.x));
    FERRULE_NO_UNROLL
    for (int row = static_cast<int>(blockIdx.x), stage = 0; row < to.codes.count; row += step, stage ^= 1) {
      fetch(stage ^ 1, row + step);
      const auto values = rotated(source.load(simt, staged(stage), first_row + row), mixer);
      store(values, int8_scale(largest_bits(values, stage)), row);
    }
  }

  FERRULE_INLINE void store(const Array<float, formats::kSliceSize>& values, const Int8Scale& int8, int row) const {
    if (Simt::thread() == 0) to.scales[row] = int8.scale * Source::kScaleFactor;
    const int first = Simt::thread() * formats::kSliceSize;
    if (first >= to.codes.width) return;

    const auto code = [&](int i) { return bit_cast<uint32_t>(Simt::fma(values[i], int8.inverse, kRoundingBias)); };
    const auto word = [&](int i) {
      return __byte_perm(__byte_perm(code(i), code(i + 1), 0x40), __byte_perm(code(i + 2), code(i + 3), 0x40), 0x5410);
    };
    // Four threads fill 64 adjacent bytes at a time.
    uint8_t* codes = to.codes.data + Source::place_of(row) * to.codes.pitches[0] + first - Simt::lane() % 4 * 16;
    FERRULE_UNROLL
    for (int i = 0; i < formats::kSliceSize; i += 16)
      Simt::store16(codes + 4 * i, {word(i), word(i + 4), word(i + 8), word(i + 12)});
  }

  /// Two entries of the B operand, each 1 / 128 or its negative. Fixed signs for the inputs keep a constant row from
  /// ending in one value.
  static FERRULE_INLINE uint32_t entries(int first_input, int output) {
    const auto entry = [&](int input) {
      return 0x3c00U | (__popc((input & output) ^ (input & input >> 1 & 5)) & 1U) << 15;
    };
    return entry(first_input) | entry(first_input + 1) << 16;
  }

  static FERRULE_INLINE Array<float, formats::kSliceSize> rotated(const SlicePairs& pairs, const Words4& mixer) {
    Array<float, formats::kSliceSize> values{};
    FERRULE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int at = i % 4 * 4;
      mma<BFloat16>(&values[4 * i], {pairs[at], pairs[at + 1], pairs[at + 2], pairs[at + 3]}, mixer[i / 4 * 2],
                    mixer[i / 4 * 2 + 1]);
    }
    // Bits 1 to 3 of an index tell apart the eight sets of 16 values.
    FERRULE_UNROLL
    for (int i = 0; i < formats::kSliceSize; ++i) values[i] = (i & 6) == 6 ? -values[i] : values[i];
    FERRULE_UNROLL
    for (int bit = 2; bit < 16; bit *= 2) {
      FERRULE_UNROLL
      for (int i = 0; i < formats::kSliceSize; ++i) {
        if ((i & bit) != 0) continue;
        const float other = values[i + bit];
        values[i + bit] = values[i] - other;
        values[i] += other;
      }
    }
    return values;
  }

  /// Of the whole row. A NaN is the largest.
  static FERRULE_INLINE uint32_t largest_bits(const Array<float, formats::kSliceSize>& values, int stage) {
    float largest = 0;
    FERRULE_UNROLL
    for (const float value : values.items) asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(value)));
    auto* of_warps = reinterpret_cast<uint32_t*>(Simt::local() + stage * kHeaderBytes);
    const uint32_t own = Simt::max_over_lanes(magnitude_bits(largest));
    if (Simt::lane() == 0) of_warps[Simt::sub_group()] = own;
    Simt::barrier();
    return Simt::max_over_lanes(Simt::lane() < Simt::threads() / Simt::kLanes ? of_warps[Simt::lane()] : 0);
  }
};

}  // namespace ferrule::cuda
