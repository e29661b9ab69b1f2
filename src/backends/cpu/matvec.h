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
      const bool interleaved = args.weight.layout == WeightLayout::kInterleaved;
      const int64_t whole_end = interleaved ? min_of(end, args.out.width / kPanelRows) : begin;
      if (begin < whole_end) multiply_in_place(args, begin, whole_end, token.slices);
      for (int64_t panel = whole_end; panel < end; ++panel) multiply_gathered(args, panel * kPanelRows, token.slices);
    });
  }

 private:
  using Floats = typename Simd::Floats;
  static constexpr int kVectors = kPanelRows / Simd::kLanes;
  static constexpr int kPanelBlockBytes = kPanelRows * Format::kBlockBytes;
  // A core reads several distant streams a third faster than one.
  static constexpr int kStreams = 4;
  // A block's first slice may need its last byte, so the latency of memory comes on top of a whole block.
  static constexpr int kPrefetchBytes = kPanelBlockBytes + 1536;

  static void multiply_in_place(const MatmulArgs& args, int64_t begin, int64_t end, const TokenSlice<Coding>* token) {
    constexpr int kSliceBytes = kPanelBlockBytes / Format::kSlices;
    const int64_t blocks = args.x.width / Format::kBlockSize;
    // Each stream takes a run of panels, so that its prefetches carry on into its own next panel.
    const int64_t stream_panels = ceil_div(end - begin, kStreams);
    const int64_t stream_bytes = stream_panels * blocks * kPanelBlockBytes;
    for (int64_t first = begin; first < begin + stream_panels; ++first) {
      const int64_t streams = ceil_div(end - first, stream_panels);
      const uint8_t* first_bytes = args.weight.bytes.row(first * kPanelRows);
      Floats totals[kStreams][kVectors] = {};
      for (int64_t block = 0; block < blocks; ++block, first_bytes += kPanelBlockBytes) {
        FERRULE_UNROLL
        for (int slice = 0; slice < Format::kSlices; ++slice) {
          FERRULE_NO_UNROLL
          for (int64_t stream = 0; stream < streams; ++stream) {
            const uint8_t* bytes = first_bytes + stream * stream_bytes;
            prefetch_run<kSliceBytes>(bytes, kPrefetchBytes + slice * kSliceBytes);
            add_slice(totals[stream], bytes, slice, token + block * Format::kSlices + slice);
          }
        }
      }
      for (int64_t stream = 0; stream < streams; ++stream) {
        store_panel<Simd>(args.out, 0, (first + stream * stream_panels) * kPanelRows, totals[stream]);
      }
    }
  }

  // Rows in GGUF order are interleaved 256 values at a time, so that their loads overlap the arithmetic.
  static void multiply_gathered(const MatmulArgs& args, int64_t first_row, const TokenSlice<Coding>* token) {
    constexpr int kStepBlocks = 256 / Format::kBlockSize;
    constexpr int kStepBytes = kStepBlocks * Format::kBlockBytes;
    const Rows& rows = args.weight.bytes;
    const Panel<Simd, Format> panel(args.weight, first_row);
    const int64_t blocks = args.x.width / Format::kBlockSize;
    Floats totals[kVectors] = {};
    alignas(kCacheLine) uint8_t buffer[kStepBlocks * kPanelBlockBytes];
    for (int64_t first = 0; first < blocks; first += kStepBlocks) {
      int64_t ahead = first * Format::kBlockBytes + 2 * kStepBytes;
      if (ahead >= rows.width) ahead += kPanelRows * rows.pitches[0] - rows.width;  // The next panel's rows.
      const int64_t count = min_of<int64_t>(kStepBlocks, blocks - first);
      const uint8_t* bytes = panel.blocks(first, count, buffer);
      for (int lane = 0; lane < 2 * count * Format::kSlices; bytes += kPanelBlockBytes) {
        FERRULE_UNROLL
        for (int slice = 0; slice < Format::kSlices; ++slice, lane += 2) {
          prefetch_run<kStepBytes>(panel.row(lane), ahead);
          prefetch_run<kStepBytes>(panel.row(lane + 1), ahead);
          add_slice(totals, bytes, slice, token++);
        }
      }
    }
    store_panel<Simd>(args.out, 0, first_row, totals);
  }

  template <int kBytes>
  static FERRULE_INLINE void prefetch_run(const uint8_t* bytes, int64_t offset) {
    // Keeps the compiler from gathering a whole block's prefetches into one burst, which would stall the core.
    asm volatile("" : "+r"(bytes)::"memory");
    FERRULE_UNROLL
    for (int line = 0; line < kBytes; line += kCacheLine) prefetch(bytes, offset + line);
  }

  static FERRULE_INLINE void add_slice(Floats* totals, const uint8_t* block, int slice,
                                       const TokenSlice<Coding>* token) {
    FERRULE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      WeightSlice<Simd, Coding, 1> weights;
      weights.template decode<Format>(block, slice, vector);
      add_slice_product<1>(totals + vector, weights, token);
    }
  }
};

}  // namespace ferrule::cpu
