// One token: the weights stream from memory once, and are decoded in registers.
#pragma once

#include "backends/cpu/slice_product.h"

namespace ferrule::cpu {

template <class Simd, class Format>
class Matvec {
 public:
  using Coding = CodingOf<Simd, Format>;

  static size_t scratch_bytes(const MatmulArgs& args) { return Activations<Coding>::bytes(1, args.x.width); }

  static void run(const MatmulArgs& args, const Queue& queue) {
    const auto token = round_activations<Simd, Coding>(args.x, 0, 1, Format::kCodeBias, queue);
    const int64_t panels = ceil_div(args.out.width, kPanelRows);
    parallel_for(queue, panels, kPanelRows * args.weight.bytes.width, [&](int64_t begin, int64_t end) {
      for (int64_t panel = begin; panel < end; ++panel) multiply_panel(args, panel * kPanelRows, token.slices);
    });
  }

 private:
  using Floats = typename Simd::Floats;
  static constexpr int kVectors = kPanelRows / Simd::kLanes;
  static constexpr int kPanelBlockBytes = kPanelRows * Format::kBlockBytes;
  // Rows in GGUF order are interleaved 256 values at a time, so that their loads overlap the arithmetic.
  static constexpr int kStepBlocks = 256 / Format::kBlockSize;
  static constexpr int kStepBytes = kStepBlocks * Format::kBlockBytes;
  // Covers the latency of memory, and the page boundaries at which the hardware's prefetchers stop.
  static constexpr int kPrefetchBytes = 4096;

  static void multiply_panel(const MatmulArgs& args, int64_t first_row, const TokenSlice<Coding>* token) {
    const Panel<Simd, Format> panel(args.weight, first_row);
    const int64_t blocks = args.x.width / Format::kBlockSize;
    Floats totals[kVectors] = {};
    if (panel.in_place()) {
      add_blocks<true>(totals, panel.row(0), blocks, token);
    } else {
      alignas(kCacheLine) uint8_t buffer[kStepBlocks * kPanelBlockBytes];
      for (int64_t block = 0; block < blocks; block += kStepBlocks) {
        prefetch_rows(panel, args.weight.bytes, block * Format::kBlockBytes);
        const int64_t count = min_of<int64_t>(kStepBlocks, blocks - block);
        add_blocks<false>(totals, panel.blocks(block, count, buffer), count, token + block * Format::kSlices);
      }
    }
    store_panel<Simd>(args.out, 0, first_row, totals);
  }

  static FERRULE_INLINE void prefetch_rows(const Panel<Simd, Format>& panel, const Rows& bytes, int64_t at) {
    int64_t ahead = at + round_up(kPrefetchBytes / kPanelRows, kStepBytes);
    if (ahead >= bytes.width) ahead += kPanelRows * bytes.pitches[0] - bytes.width;  // The next panel's rows.
    for (int lane = 0; lane < kPanelRows; ++lane) {
      FERRULE_UNROLL
      for (int line = 0; line < kStepBytes; line += kCacheLine) prefetch(panel.row(lane), ahead + line);
    }
  }

  template <bool kFromMemory>
  static FERRULE_INLINE void add_blocks(Floats* totals, const uint8_t* bytes, int64_t blocks,
                                        const TokenSlice<Coding>* token) {
    constexpr int kSliceBytes = kPanelBlockBytes / Format::kSlices;
    for (int64_t block = 0; block < blocks; ++block, bytes += kPanelBlockBytes) {
      FERRULE_UNROLL
      for (int slice = 0; slice < Format::kSlices; ++slice, ++token) {
        if constexpr (kFromMemory) {
          FERRULE_UNROLL
          for (int line = 0; line < kSliceBytes; line += kCacheLine) {
            prefetch(bytes, kPrefetchBytes + slice * kSliceBytes + line);
          }
        }
        FERRULE_UNROLL
        for (int vector = 0; vector < kVectors; ++vector) {
          WeightSlice<Simd, Coding, 1> weights;
          weights.template decode<Format>(bytes, slice, vector);
          add_slice_product<1>(totals + vector, weights, token);
        }
      }
    }
  }
};

}  // namespace ferrule::cpu
