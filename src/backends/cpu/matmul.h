// Several tokens: a chunk of a panel is decoded once into a tile in L1, and multiplied with every token.
#pragma once

#include "backends/cpu/slice_product.h"

namespace ferrule::cpu {

/// The bytes of the next tile, as 16 runs. They are fetched while the current tile is multiplied.
struct NextTile {
  const uint8_t* first = nullptr;
  int64_t pitch = 0;
  int run_bytes = 0;
};

template <class Simd, class Coding>
struct Tile {
  using Floats = typename Simd::Floats;
  static constexpr int kVectors = kPanelRows / Simd::kLanes;

  WeightSlice<Simd, Coding, kVectors> slices[kChunkSlices];
  int count;

  /// totals[token] += tile . token
  template <int kTokens = Simd::kTileTokens>
  void multiply(Floats* totals, const TokenSlice<Coding>* tokens, int64_t token_count, NextTile next) const {
    for (; token_count >= kTokens; token_count -= kTokens) {
      multiply_group<kTokens>(totals, tokens, next);
      totals += kTokens * kVectors;
      tokens += kTokens * kChunkSlices;
      next = {};
    }
    if constexpr (kTokens > 1) {
      if (token_count > 0) multiply<kTokens - 1>(totals, tokens, token_count, next);
    }
  }

 private:
  template <int kTokens>
  __attribute__((noinline)) void multiply_group(Floats* totals, const TokenSlice<Coding>* tokens,
                                                const NextTile& next) const {
    static_assert(kChunkSlices == kPanelRows, "each slice fetches one run of the next tile");
    for (int slice = 0; slice < count; ++slice) {
      for (int line = 0; line < next.run_bytes; line += kCacheLine) prefetch(next.first, slice * next.pitch + line);
      add_slice_product<kTokens>(totals, slices[slice], tokens + slice);
    }
  }
};

template <class Simd, class Format>
class Matmul {
 public:
  using Coding = CodingOf<Simd, Format>;

  static size_t scratch_bytes(const MatmulArgs& args) {
    return Activations<Coding>::bytes(min_of(args.x.count, kPassTokens), args.x.width);
  }

  static void run(const MatmulArgs& args, const Queue& queue) {
    const int64_t pass_tokens = ceil_div(args.x.count, ceil_div(args.x.count, kPassTokens));
    const int64_t panels = ceil_div(args.out.width, kPanelRows);
    for (int64_t first_token = 0; first_token < args.x.count; first_token += pass_tokens) {
      const int64_t tokens = min_of(pass_tokens, args.x.count - first_token);
      const auto activations = round_activations<Simd, Coding>(args.x, first_token, tokens, Format::kCodeBias, queue);
      // With few tokens, all of them stay in L2, and one panel at a time reads memory in order.
      const int64_t band = Activations<Coding>::bytes(tokens, args.x.width) > kL2Bytes ? kBandPanels : 1;
      parallel_for(queue, panels, tokens * kPanelRows * args.x.width / 4, [&](int64_t begin, int64_t end) {
        for (int64_t panel = begin; panel < end; panel += band) {
          multiply_band(args, activations, first_token, panel, min_of(band, end - panel));
        }
      });
    }
  }

 private:
  using Floats = typename Simd::Floats;
  static constexpr int kVectors = kPanelRows / Simd::kLanes;
  static constexpr int kChunkBlocks = kChunkSlices / Format::kSlices;
  static constexpr int kChunkBytes = kChunkBlocks * Format::kBlockBytes;
  // One chunk of this many tokens takes about 200 KiB, and stays in L2 while a band of panels uses it.
  static constexpr int64_t kPassTokens = 256;
  static constexpr int64_t kBandPanels = 4;
  static constexpr size_t kL2Bytes = 256 << 10;

  static void multiply_band(const MatmulArgs& args, const Activations<Coding>& activations, int64_t first_token,
                            int64_t first_panel, int64_t panels) {
    const int64_t tokens = activations.tokens;
    const int64_t chunks = ceil_div(args.x.width / kSliceSize, kChunkSlices);
    Floats totals[kBandPanels * kPassTokens * kVectors];
    memset(static_cast<void*>(totals), 0, panels * tokens * kVectors * sizeof(Floats));

    Tile<Simd, Coding> tile;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      for (int64_t i = 0; i < panels; ++i) {
        decode(tile, args.weight, first_panel + i, chunk);
        const bool ends_chunk = i + 1 == panels;
        const bool ends_band = ends_chunk && chunk + 1 == chunks;
        const NextTile next = ends_chunk && !ends_band
                                  ? locate(args.weight, first_panel, chunk + 1)
                                  : locate(args.weight, first_panel + i + 1, ends_band ? 0 : chunk);
        tile.multiply(totals + i * tokens * kVectors, activations.chunk(chunk, 0), tokens, next);
      }
    }
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t i = 0; i < panels; ++i) {
        store_panel<Simd>(args.out, first_token + token, (first_panel + i) * kPanelRows,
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

  static void decode(Tile<Simd, Coding>& tile, const WeightRows& weight, int64_t panel, int64_t chunk) {
    alignas(kCacheLine) uint8_t buffer[kPanelRows * kChunkBytes];
    const int64_t blocks = min_of<int64_t>(kChunkBlocks, weight.width / Format::kBlockSize - chunk * kChunkBlocks);
    const uint8_t* bytes = Panel<Simd, Format>(weight, panel * kPanelRows).blocks(chunk * kChunkBlocks, blocks, buffer);
    tile.count = static_cast<int>(blocks) * Format::kSlices;
    for (int first = 0; first < tile.count; first += Format::kSlices, bytes += kPanelRows * Format::kBlockBytes) {
      FERRULE_UNROLL
      for (int slice = 0; slice < Format::kSlices; ++slice) {
        tile.slices[first + slice].template decode<Format>(bytes, slice);
      }
    }
  }
};

}  // namespace ferrule::cpu
