// A warp's pipeline of weight rows through shared memory. TMA fills a stage where the weight has a tensor map, and
// `cp.async` otherwise.
#pragma once

#include "backends/cuda/gemm/token_tiles.h"
#include "backends/cuda/primitives/tma.cuh"
#include "backends/simt/quant/staging.h"

namespace ferrule::cuda {

template <class Format, int kStages, int kRows>
class WeightRing {
  static constexpr int kCopiers = 16;  // For each of two rows.
  static constexpr int kGroups = formats::kSliceSize / Format::kGroupSize;
  static constexpr int bytes_of(int values) { return values / Format::kBlockSize * Format::kBlockBytes; }
  using Block = simt::LocalBlock<Simt, Format>;

 public:
  /// The values of one row in a stage. The copying lanes move their bytes in one pass.
  static constexpr int kChunk = [] {
    int values = kSplitValues;
    while (bytes_of(values) + 16 > 16 * kCopiers) values /= 2;
    return values;
  }();
  static constexpr int kChunkBytes = bytes_of(kChunk);
  static constexpr int kPieces = ceil_div(kChunkBytes + 16 - Format::kAlignment, 16);
  static constexpr int kPitch = 16 * (kPieces | 1);  // An odd number of pieces puts 8 rows on different banks.
  static constexpr int kStageBytes = kRows * kPitch;

  /// `LocalBlock` may read a little past the stages.
  struct alignas(128) Buffers {
    uint8_t stages[kStages][kStageBytes];
    Mbarrier full[kStages];
  };

  FERRULE_INLINE WeightRing(const TileWork& work, const WeightSource& source, Buffers& buffers, int expert,
                            int64_t first_row, int end_chunk)
      : work_(work),
        source_(source),
        buffers_(buffers),
        matrix_(max_of(expert, 0)),
        first_row_(first_row),
        end_chunk_(end_chunk) {
    if (Simt::lane() < kStages) buffers.full[Simt::lane()].reset();
    Simt::sub_group_barrier();
  }

  /// Starts to fill a stage with a chunk of K, and copies `kExtraBytes` from `extra` along with it.
  template <int kExtraBytes = 0>
  FERRULE_INLINE void start(const Simt& simt, int stage, int chunk, uint8_t* extra_to = nullptr,
                            const uint8_t* extra = nullptr) const {
    if (source_.has_map) {
      if (chunk >= end_chunk_ || Simt::lane() != 0) return;
      Mbarrier& barrier = buffers_.full[stage];
      barrier.expect(kStageBytes + kExtraBytes);
      barrier.copy_box(buffers_.stages[stage], source_.map, chunk * kChunkBytes & ~15, static_cast<int>(first_row_),
                       matrix_);
      if constexpr (kExtraBytes > 0) barrier.copy(extra_to, extra, kExtraBytes);
      return;
    }
    if (chunk < end_chunk_) {
      FERRULE_NO_UNROLL
      for (int at = 16 * Simt::lane(); at < kExtraBytes; at += 16 * Simt::kLanes)
        Simt::copy_async(extra_to + at, extra + at);
      copy_rows(simt, buffers_.stages[stage], chunk * kChunkBytes);
    }
    Simt::commit_copies();
  }

  /// A hint, which may come before the wait for earlier kernels.
  FERRULE_INLINE void prefetch(int chunk) const {
    if (source_.has_map && chunk < end_chunk_)
      prefetch_box(source_.map, chunk * kChunkBytes & ~15, static_cast<int>(first_row_), matrix_);
  }

  /// Waits for the oldest stage, once every stage has been started. `parity` is the number of its earlier uses, modulo
  /// 2.
  FERRULE_INLINE void await(int stage, int parity) const {
    if (source_.has_map) return buffers_.full[stage].await(parity);
    Simt::await_copies<kStages - 1>();
    Simt::sub_group_barrier();
  }

  FERRULE_INLINE const uint8_t* stage(int index) const { return buffers_.stages[index]; }

  /// The quantised block that holds a slice of the chunk, in row `8 * octet + lane / 4`.
  FERRULE_INLINE Block block(int stage, int chunk, int slice, int octet) const {
    // If the row length is even, rows that are 8 apart have the same skew. Telling the compiler so saves registers.
    constexpr int kRowsDiffer = Format::kAlignment == 1 ? 8 : 0;
    const uint32_t address = low_address_ +
                             (kRowsDiffer * (octet % 2) + Simt::lane() / 4) * static_cast<uint32_t>(pitch()) +
                             chunk * (kChunkBytes % 16);
    return {{},
            buffers_.stages[stage] + (8 * octet + Simt::lane() / 4) * kPitch,
            simt::skew_of<Format>(address) + slice / Format::kSlices * Format::kBlockBytes};
  }

  /// The slice's scales and offsets. They are zeros past the row's end, where stale bytes might hold an infinite scale.
  FERRULE_INLINE Array<formats::Scaling<Block>, kGroups> scalings(const Block& block, int chunk, int slice) const {
    const bool in_row =
        Format::kBlockSize == kSplitValues || chunk * kChunk + slice * formats::kSliceSize < work_.width;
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
  FERRULE_INLINE const uint8_t* first_bytes() const {
    return work_.weight.row(matrix_ * work_.rows) + first_row_ * pitch();
  }

  /// Copies with `cp.async`, half of the warp to a row.
  FERRULE_INLINE void copy_rows(const Simt& simt, uint8_t* to, int at) const {
    const int size = min_of(row_bytes() - at, kChunkBytes);
    if (size <= 0) return;
    const int copier = Simt::lane() % kCopiers;
    const int odd = Simt::lane() / kCopiers;
    const uint8_t* from = first_bytes() + odd * pitch() + at;
    to += odd * kPitch;
    // In a dense matrix a copy may round out to 16 bytes, since the bytes around a row are the matrix's own. The
    // exceptions are the bytes before the first row and after the last.
    const bool dense = pitch() == row_bytes();
    const int64_t rows_left = work_.rows - first_row_;
    const bool inside =
        dense && (first_row_ > 0 || at >= 16) && (rows_left > kRows + 1 || at + size + 32 <= row_bytes());
    if (rows_left >= kRows && (work_.whole_pieces || inside)) {
      if (16 * copier >= size + (work_.whole_pieces ? at % 16 : 16 - Format::kAlignment)) return;
      from += 16 * copier;
      FERRULE_UNROLL
      for (int row = 0; row < kRows; row += 2, from += 2 * pitch()) {
        Simt::copy_async(to + row * kPitch + 16 * copier, from - simt::skew_of<Format>(simt::low_bits(from)));
      }
      return;
    }
    FERRULE_NO_UNROLL
    for (int row = odd; row < min_of<int64_t>(rows_left, kRows); row += 2, from += 2 * pitch(), to += 2 * kPitch) {
      const bool is_inner = dense && first_row_ + row > 0 && row + 1 < rows_left;
      simt::stage<Format, kCopiers, kPieces>(simt, copier, to, from, size, work_.whole_pieces || is_inner);
    }
  }

  const TileWork& work_;
  const WeightSource& source_;
  Buffers& buffers_;
  int matrix_;
  int64_t first_row_;
  int end_chunk_;
  uint32_t low_address_ = simt::low_bits(first_bytes());
};

}  // namespace ferrule::cuda
