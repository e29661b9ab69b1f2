// The int8 GEMM, for block-quantised weights and several tokens.
//
// Tile: a panel of 16 weight rows by a chunk of 512 values of K. It is unpacked once into L1, and multiplied with every
// token of the batch, while the next tile's bytes are prefetched.
#pragma once

#include "backends/cpu/gemm/int8_gemv.h"

namespace ferrule::cpu {

/// The bytes of the next tile, as 16 runs. They are fetched while the current tile is multiplied.
struct NextTile {
  const uint8_t* first = nullptr;
  int64_t pitch = 0;
  int run_bytes = 0;
  int ahead = 0;  // Where memory is read in order, the bytes this much further on are fetched instead.

  FERRULE_INLINE void fetch(int run) const {
    static_assert(kChunkSlices == kPanelRows, "each slice fetches one run");
    for (int line = 0; line < run_bytes; line += kCacheLine) prefetch_to_l2(first, ahead + run * pitch + line);
  }
};

template <class Simd, class Coding>
struct Tile {
  using Floats = typename Simd::Floats;
  static constexpr int kVectors = kPanelRows / Simd::kLanes;

  WeightSlice<Simd, Coding, kVectors> slices[kChunkSlices];
  int count;

  /// totals[pair] += tile . the pair's token. The tokens' slices start at `chunk`.
  template <int kTokens = Simd::kTileTokens>
  void multiply(Floats* totals, const TokenSlice<Coding>* chunk, const Pairing* pairs, int64_t pair_count,
                NextTile next) const {
    for (; pair_count >= kTokens; pair_count -= kTokens) {
      multiply_group<kTokens>(totals, chunk, pairs, next);
      totals += kTokens * kVectors;
      pairs += kTokens;
      next = {};
    }
    if constexpr (kTokens > 1) {
      if (pair_count > 0) multiply<kTokens - 1>(totals, chunk, pairs, pair_count, next);
    }
  }

 private:
  template <int kTokens>
  __attribute__((noinline)) void multiply_group(Floats* totals, const TokenSlice<Coding>* chunk, const Pairing* pairs,
                                                const NextTile& next) const {
    Array<const TokenSlice<Coding>*, kTokens> tokens;
    FERRULE_UNROLL
    for (int i = 0; i < kTokens; ++i) tokens[i] = chunk + pairs[i].token * kChunkSlices;
    for (int slice = 0; slice < count; ++slice) {
      next.fetch(slice);
      // With narrow vectors, totals that stayed in registers would push out the weights, which are used more often.
      if constexpr (kVectors > 1) asm volatile("" : "+r"(totals));
      add_slice_product<kTokens>(totals, slices[slice], tokens, slice);
    }
  }
};

/// The `GemmSteps` for a block format. A `PanelTile` has the members of `Tile`.
template <class Simd, class Format, class PanelTile>
class TiledMatmul {
 public:
  using Coding = CodingOf<Simd, Format>;

  static size_t prepared_bytes(int64_t tokens, int64_t width) {
    return tokens * round_up(width / kSliceSize, kChunkSlices) * sizeof(TokenSlice<Coding>);
  }

  static void prepare(const Prepared& prepared, int64_t token, const void* values, DType dtype) {
    round_token<Simd, Coding>(prepared, token, values, dtype, kCentreOf<Format>);
  }

  static void multiply(const Batch& batch, int64_t begin, int64_t end) {
    // Few tokens all stay in L2, so the panels go one at a time, which reads memory in order.
    const int64_t row_chunk = prepared_bytes(batch.count, batch.weight.width) > kL2Bytes ? kRowChunkPanels : 1;
    for (int64_t panel = begin; panel < end; panel += row_chunk)
      multiply_row_chunk(batch, panel, min_of(row_chunk, end - panel));
  }

 private:
  using Floats = typename Simd::Floats;
  static constexpr int kVectors = kPanelRows / Simd::kLanes;
  static constexpr int kChunkBlocks = kChunkSlices / Format::kSlices;
  static constexpr int kChunkBytes = kChunkBlocks * Format::kBlockBytes;

  static void multiply_row_chunk(const Batch& batch, int64_t first_panel, int64_t panels) {
    const int64_t tokens = batch.count;
    const int64_t chunks = ceil_div(batch.weight.width / kSliceSize, kChunkSlices);
    Floats totals[kRowChunkPanels * kMaxBatch * kVectors];
    memset(static_cast<void*>(totals), 0, panels * tokens * kVectors * sizeof(Floats));

    PanelTile tile;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      for (int64_t i = 0; i < panels; ++i) {
        dequantize(tile, batch.weight, first_panel + i, chunk);
        const bool ends_chunk = i + 1 == panels;
        const bool ends_row_chunk = ends_chunk && chunk + 1 == chunks;
        NextTile next = ends_chunk && !ends_row_chunk
                            ? locate(batch.weight, first_panel, chunk + 1)
                            : locate(batch.weight, first_panel + i + 1, ends_row_chunk ? 0 : chunk);
        if (panels == 1 && batch.weight.layout == WeightLayout::kInterleaved) next.ahead = kStreamAheadBytes;
        tile.multiply(totals + i * tokens * kVectors, slice_of<Coding>(batch.prepared, 0, chunk * kChunkSlices),
                      batch.pairs, tokens, next);
      }
    }
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t i = 0; i < panels; ++i) {
        store_panel<Simd>(batch.out, batch.pairs[token].out_row, (first_panel + i) * kPanelRows,
                          totals + (i * tokens + token) * kVectors);
      }
    }
  }

  static NextTile locate(const WeightRows& weight, int64_t panel, int64_t chunk) {
    if (panel * kPanelRows >= weight.bytes.count) return {};
    const uint8_t* first_row = weight.bytes.row(panel * kPanelRows);
    if (weight.layout == WeightLayout::kGguf)
      return {first_row + chunk * kChunkBytes, weight.bytes.pitches[0], kChunkBytes};
    return {first_row + chunk * kPanelRows * kChunkBytes, kChunkBytes, kChunkBytes};
  }

  static void dequantize(PanelTile& tile, const WeightRows& weight, int64_t panel, int64_t chunk) {
    alignas(kCacheLine) uint8_t buffer[kPanelRows * kChunkBytes];
    const int64_t blocks = min_of<int64_t>(kChunkBlocks, weight.width / Format::kBlockSize - chunk * kChunkBlocks);
    const uint8_t* bytes = Panel<Simd, Format>(weight, panel * kPanelRows).blocks(chunk * kChunkBlocks, blocks, buffer);
    tile.count = static_cast<int>(blocks) * Format::kSlices;
    for (int first = 0; first < tile.count; first += Format::kSlices, bytes += kPanelRows * Format::kBlockBytes) {
      FERRULE_NO_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        FERRULE_UNROLL
        for (int slice = 0; slice < Format::kSlices; ++slice) {
          tile.slices[first + slice].template dequantize<Format>({bytes, vector * Simd::kLanes}, slice, vector);
        }
      }
    }
  }
};

template <class Simd, class Format>
struct Matmul : TiledMatmul<Simd, Format, Tile<Simd, CodingOf<Simd, Format>>> {
  static void multiply(const Batch& batch, int64_t begin, int64_t end) {
    (batch.count == 1 ? Matvec<Simd, Format>::multiply : Matmul::TiledMatmul::multiply)(batch, begin, end);
  }
};

}  // namespace ferrule::cpu
