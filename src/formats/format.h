// The vocabulary of block formats.
//
// A format says how a block's bytes unpack to small integer codes, and to a scale and an offset per group:
//
//     value = scale * (code - kCodeBias) + offset
//
// It reads the bytes through a `Block`, and computes with `Block::Word` and `Block::Float` alone. Those are scalars
// in a GPU thread, and vectors with one weight row per lane on the CPU, so one description serves every back end.
//
//     Word word(int at)                the little-endian 32 bits at a byte offset
//     Array<Word, 4> words(at, shift)  16 bytes, each word shifted right by -7 to 7 bits, with any bits shifted in;
//                                      `at` is a multiple of 16 if the block's size is
//     Float half(int at)               the fp16 number at `kShortFieldAt`
//     Word byte(int at)                or the byte there
//     Word value_bits(int at)          a word with a bit for each value of a slice; see `kSplitsByWords`
//     static Float low_half(Word)      the fp16 number in a word's low 16 bits
//     static Float to_float(Word)      a word as a signed integer
//     static Word lookup(table, Word)  an entry of a code book
//     static choose<Levels>(Word)      two words of codes: those that its low nibbles choose, and its high ones
//
// A block is unpacked in slices of 32 values: `codes(block, slice)` gives 8 words of 4 codes, in the values' order.
#pragma once

#include "base/float16.h"
#include "ferrule/quant_type.h"

namespace ferrule::formats {

inline constexpr int kSliceSize = 32;
inline constexpr int kSliceWords = kSliceSize / 4;

inline constexpr uint32_t kLowNibbles = 0x0f0f0f0fU;

template <class Block>
using Codes = Array<typename Block::Word, kSliceWords>;

template <class Block>
struct Scaling {
  typename Block::Float scale;
  typename Block::Float offset{};  // Ignored unless the format has `kHasOffset`.
};

/// The defaults, which a format overrides as it needs.
template <QuantType kId, int kValues, int kBytes>
struct Format {
  static constexpr QuantType kType = kId;
  static constexpr int kBlockSize = kValues;
  static constexpr int kBlockBytes = kBytes;
  static constexpr int kSlices = kValues / kSliceSize;
  /// The alignment that every block has if the first has it. Kernels may rely on it.
  static constexpr int kAlignment = min_of(kBytes & -kBytes, 16);
  /// A block is whole 32-bit words but for one short field, of `kBlockBytes % 4` bytes.
  static constexpr int kShortFieldAt = 0;
  /// Values that share a `scaling(block, group)`: 16 or 32.
  static constexpr int kGroupSize = 32;
  /// Codes are int8. Otherwise they are unsigned.
  static constexpr bool kSignedCodes = false;
  static constexpr int kMaxCode = 127;
  static constexpr int kCodeBias = 0;
  static constexpr bool kHasOffset = false;
  /// Words i and i + 4 of `codes` need only word i of each `words`, byte for byte, and nibbles i and i + 4 of
  /// `value_bits`. So four threads can share a slice, each through a block that gives its own values the first places.
  static constexpr bool kSplitsByWords = false;
  /// There is a `quantize_block(values, importance, bytes)`, which reads `values[i]` and writes one block. Unless it is
  /// null, `importance[i]` weighs the value's squared error.
  static constexpr bool kCanQuantize = false;
};

/// Moves bits 0 to 3 to bit `kBit` of bytes 0 to 3.
template <int kBit, class Word>
FERRULE_INLINE Word spread_bits(const Word& bits) {
  return ((bits & 0xfU) * (0x00204081U << kBit)) & (0x01010101U << kBit);
}

template <class Word>
FERRULE_INLINE Word byte_of(const Word& word, int index) {
  return (word >> (8 * index)) & 0xffU;
}

/// Number `index` of the fields of `kBits` bits that start at byte `at`, where a word starts.
template <int kBits, class Block>
FERRULE_INLINE typename Block::Word field(const Block& block, int at, int index) {
  return (block.word(at + 4 * (index * kBits >> 5)) >> (index * kBits & 31)) & ((1U << kBits) - 1);
}

/// `words` for a block that has `word`.
template <class Block>
FERRULE_INLINE Array<typename Block::Word, 4> shifted_words(const Block& block, int at, int shift) {
  Array<typename Block::Word, 4> words;
  FERRULE_UNROLL
  for (int i = 0; i < 4; ++i)
    words[i] = shift >= 0 ? block.word(at + 4 * i) >> shift : block.word(at + 4 * i) << -shift;
  return words;
}

/// The field of `kBits` bits, from bit `from_bit` of each of 32 bytes, moved to bit `kToBit`.
template <int kBits, int kToBit = 0, class Block>
FERRULE_INLINE Codes<Block> slice_fields(const Block& block, int at, int from_bit) {
  constexpr uint32_t kMask = 0x01010101U * ((1U << kBits) - 1) << kToBit;
  const auto first = block.words(at, from_bit - kToBit);
  const auto second = block.words(at + 16, from_bit - kToBit);
  Codes<Block> fields;
  FERRULE_UNROLL
  for (int i = 0; i < 4; ++i) {
    fields[i] = first[i] & kMask;
    fields[i + 4] = second[i] & kMask;
  }
  return fields;
}

/// From runs of 32 bytes, each of which holds four slices.
template <class Block>
FERRULE_INLINE Codes<Block> bit_pairs(const Block& block, int at, int slice) {
  return slice_fields<2>(block, at + 32 * (slice >> 2), 2 * (slice & 3));
}

template <class Word>
FERRULE_INLINE Array<Word, kSliceWords> merged(Array<Word, kSliceWords> low, const Array<Word, kSliceWords>& high) {
  FERRULE_UNROLL
  for (int i = 0; i < kSliceWords; ++i) low[i] |= high[i];
  return low;
}

}  // namespace ferrule::formats
