// Quantised blocks come to local (shared) memory in aligned 16-byte copies, and are unpacked from there.
//
// Most formats align their blocks to 2 bytes only. Staging makes every global access wide and coalesced all the same,
// so GGUF order is as fast as any other, and GPUs need no packed layout.
#pragma once

#include "backends/simt/simt.h"
#include "formats/scalar_block.h"

namespace ferrule::simt {

using formats::kSliceSize;
using formats::kSliceWords;

FERRULE_INLINE uint32_t low_bits(const void* address) {
  return static_cast<uint32_t>(reinterpret_cast<uintptr_t>(address));
}

/// Kernels that dequantise in registers index a row in 32 bits.
inline constexpr int kMaxIndexedWidth = 1 << 30;

/// Staged bytes keep their offset from a 16-byte boundary.
template <class Format>
FERRULE_INLINE int skew_of(uint32_t address) {
  return Format::kAlignment == 16 ? 0 : static_cast<int>(address % 16);
}

/// Whether every row's copy may round out to 16 bytes: each row, or else each dense matrix, is whole pieces.
inline bool rounds_within_matrix(const MatmulArgs& args) {
  Rows matrices = args.weight.bytes;
  if (matrices.pitches[0] == matrices.width) matrices.pitches[0] = matrices.width *= args.out.width;
  return matrices.in_whole_pieces();
}

/// Starts the copy of `size` bytes, in at most `kPieces` pieces, shared among `kCopiers` lanes. With `may_round_out`,
/// the bytes up to the nearest 16-byte boundaries belong to the tensor too. Nothing else is read. `kOnce` says
/// that the bytes will not be needed again.
template <class Format, int kCopiers, int kPieces, bool kOnce = false, class Simt>
FERRULE_INLINE void stage(const Simt& simt, int copier, uint8_t* local, const uint8_t* bytes, int size,
                          bool may_round_out) {
  using Unit = std::conditional_t<Format::kAlignment == 1, uint8_t, uint16_t>;
  const int start = skew_of<Format>(low_bits(bytes));
  const int end = start + size;
  const uint8_t* aligned = bytes - start;
  if (Format::kAlignment == 16 || may_round_out) {
    FERRULE_UNROLL
    for (int at = 0; at < 16 * kPieces; at += 16 * kCopiers) {
      if (at >= end - 16 * copier) continue;
      if constexpr (kOnce) {
        simt.copy_async_once(local + 16 * copier + at, aligned + 16 * copier + at);
      } else {
        simt.copy_async(local + 16 * copier + at, aligned + 16 * copier + at);
      }
    }
  } else {
    FERRULE_NO_UNROLL
    for (int at = 16 * copier; at < end; at += 16 * kCopiers) {
      if (at >= start && at + 16 <= end) {
        simt.copy_async(local + at, aligned + at);
        continue;
      }
      FERRULE_UNROLL
      for (int i = at; i < at + 16; i += sizeof(Unit)) {
        if (i >= start && i < end) *reinterpret_cast<Unit*>(local + i) = *reinterpret_cast<const Unit*>(aligned + i);
      }
    }
  }
}

/// The `Block` of format.h over local memory. It may read up to 8 bytes past the block, and ignores them.
template <class Simt, class Format>
struct LocalBlock : formats::ScalarWords {
  const uint8_t* local;  // 16-byte aligned.
  int start;

  FERRULE_INLINE uint32_t word(int at) const { return read<1>(at, 0)[0]; }
  FERRULE_INLINE Array<uint32_t, 4> words(int at, int shift) const {
    if constexpr (Format::kAlignment == 16) {
      Bytes16 bytes = Simt::load16(local + start + at);
      FERRULE_UNROLL
      for (int i = 0; i < 4; ++i) bytes[i] = Simt::funnel_shift(bytes[i], bytes[i], shift & 31);
      return bytes;
    } else {
      return read<4>(at, shift);
    }
  }
  FERRULE_INLINE uint32_t value_bits(int at) const { return word(at); }
  FERRULE_INLINE uint32_t byte(int at) const { return local[start + at]; }
  FERRULE_INLINE float half(int at) const { return low_half(*reinterpret_cast<const uint16_t*>(local + start + at)); }

  template <int kCount>
  FERRULE_INLINE Array<uint32_t, kCount> read(int at, int shift) const {
    // Split so that the compiler sees one aligned base for all the words of a block.
    const int first_bit = (Format::kAlignment >= 4 ? 0 : 8 * ((start & 3) + (at & 3))) + shift;
    const auto* aligned = reinterpret_cast<const uint32_t*>(local + (start & ~3) + (at & ~3)) + (first_bit >> 5);
    Array<uint32_t, kCount> result;
    FERRULE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      // The word before the first would give only bits that are ignored, and may lie outside the buffer.
      const uint32_t low = aligned[i == 0 && first_bit < 0 ? 1 : i];
      result[i] = Simt::funnel_shift(low, aligned[i + 1], first_bit & 31);
    }
    return result;
  }
};

/// One thread's share of a format that `kSplitsByWords`.
template <class Simt, class Format>
struct WordBlock : LocalBlock<Simt, Format> {
  int own_word;

  FERRULE_INLINE uint32_t value_bits(int at) const { return this->word(at) >> (4 * own_word); }
  FERRULE_INLINE Array<uint32_t, 4> words(int at, int shift) const {
    const LocalBlock<Simt, Format> moved{{}, this->local + 4 * own_word, this->start};
    if constexpr (Format::kAlignment < 4) return {moved.template read<1>(at, shift)[0]};
    const uint32_t word = *reinterpret_cast<const uint32_t*>(moved.local + moved.start + at);
    return {Simt::funnel_shift(word, word, shift & 31)};
  }
};

/// The part of a row that a sub-group (warp) dequantises at once: a slice for each lane.
template <class Simt, class Format>
struct Segment {
  static constexpr int kBlocks = Simt::kLanes / Format::kSlices;
  static constexpr int kBytes = kBlocks * Format::kBlockBytes;
  static constexpr int kPieces = ceil_div(kBytes + 16 - Format::kAlignment, 16);
  static constexpr int kLocalBytes = 16 * kPieces;
  /// To add once to a kernel's local memory, for `LocalBlock`'s reads past the end.
  static constexpr int kSlackBytes = 16;

  static FERRULE_HOST_INLINE int64_t count(int64_t width) { return ceil_div(width, Simt::kLanes * kSliceSize); }

  /// The block of the lane's slice, in a segment that was staged to `at` from an address with these low bits.
  static FERRULE_INLINE LocalBlock<Simt, Format> block(const Simt& simt, int at, uint32_t address) {
    return {{}, simt.local() + at, skew_of<Format>(address) + simt.lane() / Format::kSlices * Format::kBlockBytes};
  }
};

}  // namespace ferrule::simt
