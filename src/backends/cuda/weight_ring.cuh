// A warp's weight rows, in tiles of 16, on their way through local memory.
#pragma once

#include "backends/cuda/simt_layer.cuh"
#include "backends/cuda/token_tiles.h"
#include "backends/simt/staging.h"

namespace ferrule::cuda {

template <class Format, int kStages, int kTiles = 1>
class WeightRing {
  static constexpr int kRows = kTiles * kTileRows;
  static constexpr int kCopiers = 16;  // For each of two rows.
  static constexpr int kGroups = formats::kSliceSize / Format::kGroupSize;
  static constexpr int bytes_of(int values) { return values / Format::kBlockSize * Format::kBlockBytes; }
  using Block = simt::LocalBlock<Simt, Format>;

 public:
  /// The values of a row in a stage, whose bytes the copiers take in one go.
  static constexpr int kChunk = bytes_of(kSplitValues) + 16 <= 16 * kCopiers ? kSplitValues : kStepValues;
  static constexpr int kChunkBytes = bytes_of(kChunk);
  static constexpr int kPieces = ceil_div(kChunkBytes + 16 - Format::kAlignment, 16);
  static constexpr int kPitch = 16 * (kPieces | 1);  // An odd number of pieces puts 8 rows on different banks.
  static constexpr int kStageBytes = kRows * kPitch;
  static constexpr int kBytes = kStages * kStageBytes;

  /// Holds no data until `start`.
  FERRULE_INLINE WeightRing(const TileWork& work, uint8_t* local, const uint8_t* matrix, int64_t first_row, int end_step)
      : work_(work), local_(local), first_(matrix + first_row * pitch()),
        rows_(static_cast<int>(min_of<int64_t>(work.rows - first_row, kRows))),
        end_(min_of(end_step / (kChunk / kStepValues) * kChunkBytes, row_bytes())) {
    // In a dense matrix, the bytes around a row are the matrix's own, but for those before the first and after the last.
    const bool dense = pitch() == row_bytes();
    safe_from_ = work.whole_pieces || (dense && first_row > 0) ? 0 : (dense ? 16 : INT32_MAX);
    safe_to_ = work.whole_pieces || first_row + kRows + 1 < work.rows ? INT32_MAX : row_bytes() - 32;
  }

  /// Asks L2 for some bytes of a row, if there is one of that number.
  FERRULE_INLINE void prefetch(int row, int chunk, int bytes) const {
    const int at = chunk * kChunkBytes;
    if (row < rows_) Simt::prefetch(first_ + row * pitch() + at, min_of(bytes, end_ - at));
  }

  /// Rows 2i and 2i + 1 of a tile go to places i and i + 8, and so to one thread, which can store their results together.
  FERRULE_INLINE void start(const Simt& simt, int stage, int chunk) const {
    const int at = chunk * kChunkBytes;
    const int size = min_of(end_ - at, kChunkBytes);
    const int copier = Simt::lane() % kCopiers;
    const int odd = Simt::lane() / kCopiers;
    uint8_t* to = local_ + stage * kStageBytes + 8 * odd * kPitch;
    const uint8_t* from = first_ + odd * pitch() + at;
    if (size > 0 && rows_ == kRows && at >= safe_from_ && at + size <= safe_to_) {
      const int skew = work_.whole_pieces ? at % 16 : 16 - Format::kAlignment;
      if (16 * copier < size + skew) copy_pieces(to + 16 * copier, from + 16 * copier);
    } else if (size > 0) {
      FERRULE_NO_UNROLL
      for (int row = odd; row < rows_; row += 2, from += 2 * pitch()) {
        const bool is_inner = pitch() == row_bytes() && row > 0 && row + 1 < rows_;
        simt::stage<Format, kCopiers, kPieces>(simt, copier, to + place_of(row / 2) * kPitch, from, size, work_.whole_pieces || is_inner);
      }
    }
    Simt::commit_copies();
  }

/// The block that has a chunk's slice, in the row at place `lane / 4 + 8 * odd` of a tile.
FERRULE_INLINE Block block(int stage, int chunk, int slice, int tile, int odd) const {
  const int row = tile * kTileRows + Simt::lane() / 4 * 2 + odd;
  const uint32_t address = simt::low_bits(first_) + row * static_cast<uint32_t>(pitch()) + chunk * kChunkBytes;
  return {{}, local_ + stage * kStageBytes + (tile * kTileRows + Simt::lane() / 4 + 8 * odd) * kPitch,
          simt::skew_of<Format>(address) + slice / Format::kSlices * Format::kBlockBytes};
}

/// Zeros past the row's end, where stale bytes might hold an infinite scale.
FERRULE_INLINE Array<formats::Scaling<Block>, kGroups> scalings(const Block& block, int chunk, int slice) const {
  const bool in_row = Format::kBlockSize == kSplitValues || chunk * kChunk + slice * formats::kSliceSize < work_.width;
  Array<formats::Scaling<Block>, kGroups> all;
  FERRULE_UNROLL
  for (int group = 0; group < kGroups; ++group) {
    const auto scaling = Format::scaling(block, slice % Format::kSlices * kGroups + group);
    all[group] = {in_row ? scaling.scale : 0.0F, in_row ? scaling.offset : 0.0F};
  }
  return all;
}

 private:
  FERRULE_INLINE int64_t pitch() const { return work_.weight.pitches[0]; }
  FERRULE_INLINE int row_bytes() const { return static_cast<int>(work_.weight.width); }
  static FERRULE_INLINE int place_of(int row_pair) { return row_pair / 8 * kTileRows + row_pair % 8; }

  FERRULE_INLINE void copy_pieces(uint8_t* to, const uint8_t* from) const {
    constexpr uintptr_t kSkewBits = Format::kAlignment == 16 ? 0 : 15;
    FERRULE_UNROLL
    for (int i = 0; i < kRows / 2; ++i, from += 2 * pitch()) {
      Simt::copy_async(to + place_of(i) * kPitch, reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) & ~kSkewBits));
    }
  }

  const TileWork& work_;
  uint8_t* local_;
  const uint8_t* first_;
  int rows_;
  int end_;        // Of the work-group's part of a row.
  int safe_from_;  // A copy within these bytes of the rows may take whole pieces.
  int safe_to_;
};

}  // namespace ferrule::cuda
