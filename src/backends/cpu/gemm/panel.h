// The interleaved layout, in which one vector load gets the same word of several rows.
//
// A panel is 16 rows of a matrix. It holds their first blocks, then their second blocks, and so on. Within those,
// each field of the block is followed by the same field of the other rows. Rows after a matrix's last whole panel
// stay in GGUF order, so the layout takes no extra byte, and it is the same for every instruction set.
#pragma once

#include <type_traits>

#include "backends/cpu/gemm/driver.h"
#include "formats/format.h"

namespace ferrule::cpu {

/// Calls `visit(at, size)`, with a compile-time size, for each piece of a block: 16 bytes, a word, or the short field.
template <class Format, int kAt = 0, class Visit>
FERRULE_INLINE void for_each_piece(const Visit& visit) {
  if constexpr (kAt < Format::kBlockBytes) {
    constexpr int kShortBytes = Format::kBlockBytes % 4;
    constexpr int kWordsEnd =
        kShortBytes > 0 && kAt <= Format::kShortFieldAt ? Format::kShortFieldAt : Format::kBlockBytes;
    constexpr int kSize = kAt == kWordsEnd ? kShortBytes : (kWordsEnd - kAt >= 16 ? 16 : 4);
    visit(kAt, std::integral_constant<int, kSize>{});
    for_each_piece<Format, kAt + kSize>(visit);
  }
}

/// Interleaves `blocks` blocks of 16 rows.
template <class Simd, class Format>
void interleave(uint8_t* __restrict to, const uint8_t* const* rows, int64_t first_block, int64_t blocks) {
  for (int64_t block = first_block; block < first_block + blocks; ++block, to += kPanelRows * Format::kBlockBytes) {
    for_each_piece<Format>([&](int at, auto size) FERRULE_INLINE_LAMBDA {
      const int64_t from = block * Format::kBlockBytes + at;
      if constexpr (size == 16) {
        FERRULE_UNROLL
        for (int lane = 0; lane < kPanelRows; lane += Simd::kLanes) {
          const auto words = Simd::transpose(rows + lane, from);
          FERRULE_UNROLL
          for (int i = 0; i < 4; ++i) store_unaligned(to + (at + 4 * i) * kPanelRows + 4 * lane, words[i]);
        }
      } else {
        FERRULE_UNROLL
        for (int lane = 0; lane < kPanelRows; ++lane)
          memcpy(to + at * kPanelRows + size * lane, rows[lane] + from, size);
      }
    });
  }
}

/// One row of a weight in either layout.
template <class Format>
class WeightRow {
 public:
  FERRULE_INLINE WeightRow(const WeightRows& weight, int64_t row) {
    const int64_t in_matrix = weight.layout == WeightLayout::kInterleaved ? row % weight.rows_per_matrix : -1;
    if (in_matrix >= 0 && in_matrix < weight.rows_per_matrix / kPanelRows * kPanelRows) {
      lane_ = static_cast<int>(in_matrix % kPanelRows);
    }
    bytes_ = weight.bytes.row(row - max_of(lane_, 0));
  }

  /// The block's bytes in GGUF order. If they are interleaved, they are gathered into `buffer`.
  FERRULE_INLINE const uint8_t* block(int64_t index, uint8_t* buffer) const {
    if (lane_ < 0) return bytes_ + index * Format::kBlockBytes;
    const uint8_t* from = bytes_ + index * kPanelRows * Format::kBlockBytes;
    for_each_piece<Format>([&](int at, auto size) FERRULE_INLINE_LAMBDA {
      constexpr int kField = min_of<int>(size, 4);
      for (int i = at; i < at + size; i += kField) memcpy(buffer + i, from + i * kPanelRows + kField * lane_, kField);
    });
    return buffer;
  }

 private:
  const uint8_t* bytes_;
  int lane_ = -1;  // The row's place in its panel, or -1 if it is in GGUF order.
};

/// The `Block` of format.h over one block of a panel, with a row in each lane.
template <class Simd>
struct PanelBlock {
  using Word = typename Simd::Words;
  using Float = typename Simd::Floats;

  const uint8_t* bytes;
  int first_lane;

  FERRULE_INLINE Word word(int at) const { return load_unaligned<Word>(bytes + at * kPanelRows + 4 * first_lane); }
  FERRULE_INLINE Array<Word, 4> words(int at, int shift) const { return formats::shifted_words(*this, at, shift); }
  FERRULE_INLINE Float half(int at) const {
    return Simd::load(reinterpret_cast<const Half*>(bytes + at * kPanelRows) + first_lane);
  }
  FERRULE_INLINE Word value_bits(int at) const { return word(at); }
  FERRULE_INLINE Word byte(int at) const { return Simd::load_bytes(bytes + at * kPanelRows + first_lane); }

  template <class Levels>
  static FERRULE_INLINE Array<Word, 2> choose(Word nibbles) {
    Word levels;
    FERRULE_UNROLL
    for (int lane = 0; lane < Simd::kLanes; ++lane) {
      levels[lane] = Array<uint32_t, 4>{Levels::template kWord<0>, Levels::template kWord<1>, Levels::template kWord<2>,
                                        Levels::template kWord<3>}[lane % 4];
    }
    return {Simd::pick_bytes(levels, nibbles & formats::kLowNibbles),
            Simd::pick_bytes(levels, (nibbles >> 4) & formats::kLowNibbles)};
  }

  static FERRULE_INLINE Float low_half(Word word) { return Simd::low_half(word); }
  static FERRULE_INLINE Float to_float(Word word) { return Simd::to_floats(bit_cast<typename Simd::Ints>(word)); }
  static FERRULE_INLINE Word lookup(const uint32_t* table, Word index) { return Simd::lookup(table, index); }
};

/// 16 rows of a matrix, whatever their layout. Past the last row, that row repeats.
template <class Simd, class Format>
class Panel {
 public:
  Panel(const WeightRows& weight, int64_t first_row)
      : in_place_(weight.layout == WeightLayout::kInterleaved && first_row + kPanelRows <= weight.bytes.count) {
    for (int lane = 0; lane < kPanelRows; ++lane) {
      rows_[lane] = weight.bytes.row(min_of(first_row + lane, weight.bytes.count - 1));
    }
  }

  const uint8_t* row(int lane) const { return rows_[lane]; }

  /// Prefetches one sixteenth of a run of blocks.
  FERRULE_INLINE void prefetch_part(int64_t first, int count, int part) const {
    const int bytes = count * Format::kBlockBytes;
    const int64_t at =
        in_place_ ? first * kPanelRows * Format::kBlockBytes + part * bytes : first * Format::kBlockBytes;
    for (int line = 0; line < bytes; line += kCacheLine) prefetch(rows_[in_place_ ? 0 : part], at + line);
  }

  /// A run of interleaved blocks. If the panel is in GGUF order, they are interleaved into `buffer`.
  FERRULE_INLINE const uint8_t* blocks(int64_t first, int64_t count, uint8_t* buffer) const {
    if (in_place_) return rows_[0] + first * kPanelRows * Format::kBlockBytes;
    interleave<Simd, Format>(buffer, rows_, first, count);
    return buffer;
  }

 private:
  bool in_place_;
  const uint8_t* rows_[kPanelRows];
};

}  // namespace ferrule::cpu
