// The dequantising GEMM on AMX, for many tokens.
//
// Tile: 32 tokens by 32 weight rows, in four AMX tiles of accumulators. A chunk of 512 values of K is dequantised to
// bf16 in L1 for two panels, and then multiplied with every token of the batch.
//
// A panel has a weight row in each lane, which is the layout of AMX's B operand: each line holds two values of each
// row.
#pragma once

#include "backends/cpu/gemm/amx_tile_scope.h"
#include "backends/cpu/gemm/panel.h"
#include "backends/cpu/simd/avx512.h"

namespace ferrule::cpu {

/// The part that is the same for all formats.
class AmxTiles {
 public:
  /// A CPU with AMX has the L2 for this many, and each batch dequantises the weight anew.
  static constexpr int64_t kBatchTokens = 2 * kMaxBatch;

  /// Tokens are stored by chunk of K, and then by token. A tile may read, and ignores, up to 31 rows past the last.
  static size_t prepared_bytes(int64_t tokens, int64_t width) {
    return (tokens * ceil_div(width, kChunk) + kGroup) * kPitch * sizeof(BFloat16);
  }

  static void prepare(const Prepared& prepared, int64_t token, const void* values, DType dtype) {
    on_float_type(dtype, [&]<class T>(T) {
      for (int64_t at = 0; at < prepared.width; at += Avx512::kLanes) {
        const Floats loaded = Avx512::load(static_cast<const T*>(values) + at);
        // The top of fp32's range would round to infinity, so it is truncated instead.
        const auto cut = bit_cast<Floats>(bit_cast<Words>(loaded) & 0xffff0000U);
        Avx512::store(row_of(prepared, at / kChunk, token) + at % kChunk,
                      finite_magnitude<Words>(loaded) > 0x1.fep127F ? cut : loaded);
      }
    });
  }

 protected:
  using Floats = Avx512::Floats;
  using Words = Avx512::Words;
  static constexpr int kSide = 16;
  static constexpr int kGroup = 2 * kSide;    // Of tokens.
  static constexpr int kChunk = 512;          // Of K. Two dequantised panels take 32 KiB of the 48 in L1.
  static constexpr int kPitch = kChunk + 32;  // One more cache line spreads the tokens over all sets.

  /// Dequantises a chunk of a panel, as a line for each two values.
  using Dequantize = void (*)(Words* lines, const WeightRows& weight, int64_t panel, int64_t chunk);

  static void multiply(const Batch& batch, int64_t first_panel, int64_t end_panel, Dequantize dequantize) {
    Floats totals[kRowChunkPanels][kBatchTokens];
    Words lines[2][kChunk / 2];
    const TileScope tiles(64);
    for (int64_t row_chunk = first_panel; row_chunk < end_panel; row_chunk += kRowChunkPanels) {
      const int64_t panels = min_of(kRowChunkPanels, end_panel - row_chunk);
      for (int64_t chunk = 0; chunk * kChunk < batch.prepared.width; ++chunk) {
        for (int64_t i = 0; i < panels; i += 2) {
          // An odd last panel is paired with itself.
          for (const int64_t half : {0, 1})
            dequantize(lines[half], batch.weight, row_chunk + min_of(i + half, panels - 1), chunk);
          for (int64_t first = 0; first < batch.count; first += kGroup) {
            multiply_group(batch, chunk, first, lines[0], lines[1], totals[i] + first, totals[i + 1] + first,
                           {static_cast<int>(i * kGroup / round_up(panels, 2)),
                            static_cast<int>((i + 2) * kGroup / round_up(panels, 2))});
          }
        }
      }
      for (int64_t pair = 0; pair < batch.count; ++pair) {
        for (int64_t i = 0; i < panels; ++i)
          store_panel<Avx512>(batch.out, batch.pairs[pair].out_row, (row_chunk + i) * kPanelRows, &totals[i][pair]);
      }
    }
  }

 private:
  static BFloat16* row_of(const Prepared& prepared, int64_t chunk, int64_t token) {
    return reinterpret_cast<BFloat16*>(prepared.data) + (chunk * prepared.tokens + token) * kPitch;
  }

  /// The tile instructions do not tell the compiler what memory they touch.
  static FERRULE_INLINE void expose(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

  /// It also prefetches the next chunk of the group's tokens from `fetched[0]` up to `fetched[1]`.
  static void multiply_group(const Batch& batch, int64_t chunk, int64_t first, const Words* left, const Words* right,
                             Floats* left_totals, Floats* right_totals, Array<int, 2> fetched) {
    const int64_t count = min_of<int64_t>(kGroup, batch.count - first);
    const int64_t depth = min_of<int64_t>(kChunk, batch.prepared.width - chunk * kChunk);
    const Pairing* pairs = batch.pairs + first;
    const BFloat16* x = row_of(batch.prepared, chunk, pairs[0].token);
    bool adjacent = true;
    for (int64_t i = 1; i < count; ++i) adjacent &= pairs[i].token == pairs[0].token + i;
    alignas(kCacheLine) BFloat16 gathered[kGroup * kPitch];
    for (int64_t i = 0; !adjacent && i < count; ++i)
      memcpy(gathered + i * kPitch, row_of(batch.prepared, chunk, pairs[i].token), depth * sizeof(BFloat16));
    const BFloat16* next =
        row_of(batch.prepared, (chunk + 1) * kChunk < batch.prepared.width ? chunk + 1 : 0, pairs[0].token);
    if (!adjacent) x = gathered;

    expose(x);
    expose(left);
    expose(left_totals);
    if (chunk == 0) {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    } else {
      _tile_loadd(0, left_totals, sizeof(Floats));
      _tile_loadd(1, right_totals, sizeof(Floats));
      _tile_loadd(2, left_totals + kSide, sizeof(Floats));
      _tile_loadd(3, right_totals + kSide, sizeof(Floats));
    }
    for (int64_t at = 0; at < depth; at += 2 * kSide) {
      for (int i = fetched[0]; adjacent && i < fetched[1]; ++i)
        prefetch_to_l2(next, (i * kPitch + at) * sizeof(BFloat16));
      _tile_stream_loadd(4, x + at, kPitch * sizeof(BFloat16));
      _tile_loadd(6, left + at / 2, sizeof(Words));
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, right + at / 2, sizeof(Words));
      _tile_dpbf16ps(1, 4, 7);
      _tile_stream_loadd(5, x + kSide * kPitch + at, kPitch * sizeof(BFloat16));
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, left_totals, sizeof(Floats));
    _tile_stored(1, right_totals, sizeof(Floats));
    _tile_stored(2, left_totals + kSide, sizeof(Floats));
    _tile_stored(3, right_totals + kSide, sizeof(Floats));
    expose(x);
  }
};

template <class Format>
class AmxBf16Matmul : public AmxTiles {
 public:
  static void multiply(const Batch& batch, int64_t first_panel, int64_t end_panel) {
    AmxTiles::multiply(batch, first_panel, end_panel, dequantize);
  }

 private:
  static void dequantize(Words* lines, const WeightRows& weight, int64_t panel, int64_t chunk) {
    constexpr int kChunkBlocks = kChunk / Format::kBlockSize;
    constexpr int kPanelBlockBytes = kPanelRows * Format::kBlockBytes;
    alignas(kCacheLine) uint8_t buffer[kChunkBlocks * kPanelBlockBytes];
    const int64_t blocks = min_of<int64_t>(kChunkBlocks, weight.width / Format::kBlockSize - chunk * kChunkBlocks);
    const Panel<Avx512, Format> rows(weight, panel * kPanelRows);
    const uint8_t* bytes = rows.blocks(chunk * kChunkBlocks, blocks, buffer);
    FERRULE_NO_UNROLL
    for (int slice = 0; slice < blocks * Format::kSlices; ++slice) {
      rows.prefetch_part((chunk + 1) * kChunkBlocks, kChunkBlocks, slice);
      dequantize_slice(lines + slice * formats::kSliceSize / 2, {bytes + slice / Format::kSlices * kPanelBlockBytes, 0},
                       slice % Format::kSlices);
    }
  }

  static FERRULE_INLINE void dequantize_slice(Words* lines, const PanelBlock<Avx512>& block, int slice) {
    constexpr int kGroups = formats::kSliceSize / Format::kGroupSize;
    const auto codes = Format::codes(block, slice);
    FERRULE_UNROLL
    for (int line = 0; line < formats::kSliceSize / 2; ++line) {
      const auto scaling = Format::scaling(block, slice * kGroups + 2 * line / Format::kGroupSize);
      const Floats offset =
          Format::kHasOffset ? scaling.offset : scaling.scale * -float{Format::kSignedCodes ? 128 : Format::kCodeBias};
      const auto value = [&](int byte) FERRULE_INLINE_LAMBDA {
        const Words place = Words{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} + (0x80808000U + byte);
        const Words code = Avx512::pick_bytes(codes[line / 2] ^ (Format::kSignedCodes ? 0x80808080U : 0), place);
        // A NaN comes from an fp16 or from arithmetic, so its low bits are clear, and rounding leaves it one.
        return bit_cast<Words>(Avx512::fma(Avx512::to_floats(bit_cast<Avx512::Ints>(code)), scaling.scale, offset)) +
               0x8000U;
      };
      lines[line] = value(line % 2 * 2) >> 16 | (value(line % 2 * 2 + 1) & 0xffff0000U);
    }
  }
};

}  // namespace ferrule::cpu
