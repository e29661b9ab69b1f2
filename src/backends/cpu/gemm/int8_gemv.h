// The int8 GEMV, for block-quantised weights and one token. The weights stream from memory once, in panels of 16 rows,
// and are unpacked in registers.
#pragma once

#include "backends/cpu/gemm/int8_microkernel.h"

namespace ferrule::cpu {

template <class Simd, class Format>
class Matvec {
 public:
  using Coding = CodingOf<Simd, Format>;

  static void multiply(const Batch& batch, int64_t begin, int64_t end) {
    const bool interleaved = batch.weight.layout == WeightLayout::kInterleaved;
    const int64_t whole_end = interleaved ? min_of(end, batch.out.width / kPanelRows) : begin;
    if (begin < whole_end) multiply_in_place(batch, begin, whole_end);
    for (int64_t panel = max_of(begin, whole_end); panel < end; ++panel) multiply_gathered(batch, panel * kPanelRows);
  }

 private:
  using Floats = typename Simd::Floats;
  static constexpr int kVectors = kPanelRows / Simd::kLanes;
  static constexpr int kPanelBlockBytes = kPanelRows * Format::kBlockBytes;
  // A core reads several distant streams a third faster than one stream, as long as their blocks fit in L1.
  static constexpr int kStreams = kPanelBlockBytes > 2500 ? 2 : 4;
  // A block's first slice may need the block's last byte, so prefetch a whole block ahead, plus the memory's latency.
  static constexpr int kPrefetchBytes = kPanelBlockBytes + kStreamAheadBytes;

  static void multiply_in_place(const Batch& batch, int64_t begin, int64_t end) {
    constexpr int kSliceBytes = kPanelBlockBytes / Format::kSlices;
    const int64_t blocks = batch.weight.width / Format::kBlockSize;
    // Each stream takes a run of panels, so that its prefetches carry on into its own next panel.
    const int64_t stream_panels = ceil_div(end - begin, kStreams);
    const int64_t stream_bytes = stream_panels * blocks * kPanelBlockBytes;
    for (int64_t first = begin; first < begin + stream_panels; ++first) {
      const int64_t streams = ceil_div(end - first, stream_panels);
      const uint8_t* first_bytes = batch.weight.bytes.row(first * kPanelRows);
      Floats totals[kStreams][kVectors] = {};
      for (int64_t block = 0; block < blocks; ++block, first_bytes += kPanelBlockBytes) {
        const auto* token = slice_of<Coding>(batch.prepared, batch.pairs->token, block * Format::kSlices);
        FERRULE_UNROLL
        for (int slice = 0; slice < Format::kSlices; ++slice) {
          FERRULE_NO_UNROLL
          for (int64_t stream = 0; stream < streams; ++stream) {
            const uint8_t* bytes = first_bytes + stream * stream_bytes;
            prefetch_run<kSliceBytes>(bytes, kPrefetchBytes + slice * kSliceBytes);
            add_slice(totals[stream], bytes, slice, token + slice);
          }
        }
      }
      for (int64_t stream = 0; stream < streams; ++stream) {
        store_panel<Simd>(batch.out, batch.pairs->out_row, (first + stream * stream_panels) * kPanelRows,
                          totals[stream]);
      }
    }
  }

  // Rows in GGUF order are interleaved 256 values at a time, so that their loads overlap the arithmetic.
  static void multiply_gathered(const Batch& batch, int64_t first_row) {
    constexpr int kStepBlocks = 256 / Format::kBlockSize;
    constexpr int kStepBytes = kStepBlocks * Format::kBlockBytes;
    const Rows& rows = batch.weight.bytes;
    const Panel<Simd, Format> panel(batch.weight, first_row);
    const int64_t blocks = batch.weight.width / Format::kBlockSize;
    Floats totals[kVectors] = {};
    alignas(kCacheLine) uint8_t buffer[kStepBlocks * kPanelBlockBytes];
    for (int64_t first = 0; first < blocks; first += kStepBlocks) {
      int64_t ahead = first * Format::kBlockBytes + 2 * kStepBytes;
      if (ahead >= rows.width) ahead += kPanelRows * rows.pitches[0] - rows.width;  // The next panel's rows.
      const int64_t count = min_of<int64_t>(kStepBlocks, blocks - first);
      const uint8_t* bytes = panel.blocks(first, count, buffer);
      const auto* token = slice_of<Coding>(batch.prepared, batch.pairs->token, first * Format::kSlices);
      for (int lane = 0; lane < 2 * count * Format::kSlices; bytes += kPanelBlockBytes) {
        FERRULE_UNROLL
        for (int slice = 0; slice < Format::kSlices; ++slice, lane += 2) {
          prefetch_run<kStepBytes>(panel.row(lane), ahead);
          prefetch_run<kStepBytes>(panel.row(lane + 1), ahead);
          add_slice(totals, bytes, slice, token++);
        }
      }
    }
    store_panel<Simd>(batch.out, batch.pairs->out_row, first_row, totals);
  }

  template <int kBytes>
  static FERRULE_INLINE void prefetch_run(const uint8_t* bytes, int64_t offset) {
    // Keeps the compiler from gathering a whole block's prefetches into one burst, which would stall the core.
    asm volatile("" : "+r"(bytes)::"memory");
    FERRULE_UNROLL
    for (int line = 0; line < kBytes; line += kCacheLine) prefetch_to_l2(bytes, offset + line);
  }

  static FERRULE_INLINE void add_slice(Floats* totals, const uint8_t* block, int slice,
                                       const TokenSlice<Coding>* token) {
    const auto add_vector = [&](int vector) FERRULE_INLINE_LAMBDA {
      WeightSlice<Simd, Coding, 1> weights;
      weights.template dequantize<Format>({block, vector * Simd::kLanes}, slice, 0);
      add_slice_product<1>(totals + vector, weights, {token}, 0);
    };
    // Unroll at most 8 slices, so that the loop fits the core's micro-op cache.
    if constexpr (Format::kSlices * kVectors <= 8) {
      FERRULE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) add_vector(vector);
    } else {
      FERRULE_NO_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) add_vector(vector);
    }
  }
};

}  // namespace ferrule::cpu
