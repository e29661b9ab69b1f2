// A warp's 16 weight rows, on their way through local memory into matrix fragments.
#pragma once

#include "backends/cuda/fused_layout.h"
#include "backends/cuda/simt_layer.cuh"
#include "backends/simt/staging.h"

namespace ferrule::cuda {

/// A thread's part of the first operand, for the 8 products of a step.
using Fragments = Array<Array<uint32_t, 4>, formats::kSliceWords>;

/// A code becomes a float by one move of its byte, and its value by one multiply-add, which is exact.
///
/// Under the exponent of 128, a byte below 128 is 128 + code, and a small bias comes off exactly. An offset would not, so
/// other bytes go under a zero exponent, as code * 2^-133. A scale can make up only for part of that, and the sums for
/// the rest.
template <class Format>
struct CodeFloats {
  static constexpr bool kSubnormal = Format::kHasOffset || Format::kSignedCodes;
  static constexpr float kSumFactor = kSubnormal ? 0x1p28F : 1.0F;

  float scale;
  float offset;

  template <class Scaling>
  FERRULE_INLINE explicit CodeFloats(const Scaling& scaling) {
    constexpr float kBias = Format::kSignedCodes ? 128 : 128 + Format::kCodeBias;
    scale = kSubnormal ? scaling.scale * 0x1p105F : scaling.scale;
    offset = Format::kHasOffset ? scaling.offset * (1 / kSumFactor) : scaling.scale * (-kBias / kSumFactor);
  }

  /// Two of a word's four codes, as bf16.
  FERRULE_INLINE uint32_t pair(uint32_t codes, int first) const {
    const auto value = [&](int byte) {
      const uint32_t bits = formats::pick_bytes(Format::kSignedCodes ? codes ^ 0x80808080U : codes, kSubnormal ? 0 : 0x43000000U, 0x7044 | byte << 8);
      return Simt::fma(bit_cast<float>(bits), scale, offset);
    };
    return round_pair<BFloat16>(value(first), value(first + 1));
  }
};

template <class Format, int kStages>
class WeightRing {
  static constexpr int kCopiers = 16;  // For each of two rows.
  static constexpr int bytes_of(int values) { return values / Format::kBlockSize * Format::kBlockBytes; }

 public:
  /// The values of a row in a stage, whose bytes the copiers take in one go.
  static constexpr int kChunk = bytes_of(kSplitValues) + 16 <= 16 * kCopiers ? kSplitValues : kStepValues;
  static constexpr int kChunkBytes = bytes_of(kChunk);
  static constexpr int kPieces = ceil_div(kChunkBytes + 16 - Format::kAlignment, 16);
  static constexpr int kPitch = 16 * (kPieces | 1);  // An odd number of pieces puts 8 rows on different banks.
  static constexpr int kStageBytes = kWarpRows * kPitch;
  static constexpr int kBytes = kStages * kStageBytes;

  /// Holds no data until `start`.
  FERRULE_INLINE WeightRing(const FusedArgs& args, uint8_t* local, const uint8_t* matrix, int64_t first_row, int end_step)
      : args_(args), local_(local), first_(matrix + first_row * pitch()),
        rows_(static_cast<int>(min_of<int64_t>(args.rows - first_row, kWarpRows))),
        end_(min_of(end_step / (kChunk / kStepValues) * kChunkBytes, row_bytes())) {
    // In a dense matrix, the bytes around a row are the matrix's own, but for those before the first and after the last.
    const bool dense = pitch() == row_bytes();
    safe_from_ = args.whole_pieces || (dense && first_row > 0) ? 0 : (dense ? 16 : INT32_MAX);
    safe_to_ = args.whole_pieces || first_row + kWarpRows + 1 < args.rows ? INT32_MAX : row_bytes() - 32;
  }

  /// Asks L2 for each row's bytes from `chunk` on.
  FERRULE_INLINE void prefetch(int chunk) const {
    const int at = chunk * kChunkBytes;
    if (Simt::lane() < rows_) Simt::prefetch(first_ + Simt::lane() * pitch() + at, min_of(args_.prefetch_values / kChunk * kChunkBytes, end_ - at));
  }

  /// Rows 2i and 2i + 1 go to places i and i + 8, and so to one thread, which can store their results together.
  FERRULE_INLINE void start(const Simt& simt, int stage, int chunk) const {
    const int at = chunk * kChunkBytes;
    const int size = min_of(end_ - at, kChunkBytes);
    const int copier = Simt::lane() % kCopiers;
    const int odd = Simt::lane() / kCopiers;
    uint8_t* to = local_ + stage * kStageBytes + 8 * odd * kPitch;
    const uint8_t* from = first_ + odd * pitch() + at;
    if (size <= 0) {
    } else if (rows_ == kWarpRows && at >= safe_from_ && at + size <= safe_to_) {
      const int skew = args_.whole_pieces ? at % 16 : 16 - Format::kAlignment;
      if (16 * copier < size + skew) {
        from += 16 * copier;
        FERRULE_UNROLL
        for (int i = 0; i < kWarpRows / 2; ++i, from += 2 * pitch()) {
          const uintptr_t address = reinterpret_cast<uintptr_t>(from) & (Format::kAlignment == 16 ? ~uintptr_t{0} : ~uintptr_t{15});
          Simt::copy_async(to + i * kPitch + 16 * copier, reinterpret_cast<const void*>(address));
        }
      }
    } else {
      FERRULE_NO_UNROLL
      for (int row = odd; row < rows_; row += 2, from += 2 * pitch(), to += kPitch) {
        const bool is_inner = pitch() == row_bytes() && row > 0 && row + 1 < rows_;
        simt::stage<Format, kCopiers, kPieces>(simt, copier, to, from, size, args_.whole_pieces || is_inner);
      }
    }
    Simt::commit_copies();
  }

  FERRULE_INLINE Fragments decode(int stage, int chunk, int step_in_chunk) const {
    constexpr int kGroups = formats::kSliceSize / Format::kGroupSize;
    const int slice = 4 * step_in_chunk + Simt::lane() % 4;
    const int place = Simt::lane() / 4;
    const bool in_row = chunk * kChunk + slice * formats::kSliceSize < args_.width;
    Fragments fragments;
    FERRULE_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const uint32_t address = simt::low_bits(first_) + (2 * place + odd) * static_cast<uint32_t>(pitch()) + chunk * kChunkBytes;
      const simt::LocalBlock<Simt, Format> block{{}, local_ + stage * kStageBytes + (place + 8 * odd) * kPitch,
          simt::skew_of<Format>(address) + slice / Format::kSlices * Format::kBlockBytes};
      const auto codes = Format::codes(block, slice % Format::kSlices);
      FERRULE_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        // Past the row's end, stale bytes might hold an infinite scale.
        const auto scaling = Format::scaling(block, slice % Format::kSlices * kGroups + group);
        const CodeFloats<Format> floats(decltype(scaling){in_row ? scaling.scale : 0.0F, in_row ? scaling.offset : 0.0F});
        FERRULE_UNROLL
        for (int word = group * Format::kGroupSize / 4; word < (group + 1) * Format::kGroupSize / 4; ++word) {
          fragments[word][odd] = floats.pair(codes[word], 0);
          fragments[word][odd + 2] = floats.pair(codes[word], 2);
        }
      }
    }
    return fragments;
  }

 private:
  FERRULE_INLINE int64_t pitch() const { return args_.weight.pitches[0]; }
  FERRULE_INLINE int row_bytes() const { return static_cast<int>(args_.weight.width); }

  const FusedArgs& args_;
  uint8_t* local_;
  const uint8_t* first_;
  int rows_;
  int end_;  // Of the work-group's part of a row.
  int safe_from_;  // A copy within these bytes of the rows may take whole pieces.
  int safe_to_;
};

}  // namespace ferrule::cuda
