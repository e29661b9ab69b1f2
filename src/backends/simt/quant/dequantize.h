// Dequantises rows of a weight, or gathers them by id for an embedding.
#pragma once

#include "backends/simt/primitives/floats.h"
#include "backends/simt/quant/staging.h"
#include "formats/all.h"

namespace ferrule::simt {

/// The weight row of an output row, or -1 for an id outside the table, whose output becomes NaN.
FERRULE_INLINE int64_t source_row(const DequantizeArgs& args, int64_t row) {
  const int64_t id = args.ids[row];
  return id >= 0 && id < args.weight.bytes.count ? id : -1;
}

/// A sub-group (warp) takes one segment of one row: it stages the bytes, and each lane dequantises a slice.
template <class Simt, class Format>
struct Dequantize {
  using RowSegment = Segment<Simt, Format>;
  static constexpr int kMaxThreads = 128;
  static constexpr int kSubGroups = kMaxThreads / Simt::kLanes;
  // A slice as fp32, and 16 bytes that put neighbouring lanes on other banks.
  static constexpr int kLaneBytes = kSliceSize * sizeof(float) + 16;
  static constexpr int kSubGroupBytes = RowSegment::kLocalBytes + Simt::kLanes * kLaneBytes;
  DequantizeArgs args;
  bool whole_pieces;

  static void run(const DequantizeArgs& args, const Queue& queue) {
    const int64_t segments = args.out.count * RowSegment::count(args.out.width);
    Simt::launch(queue, {ceil_div(segments, kSubGroups), kMaxThreads, kSubGroups * kSubGroupBytes},
                 Dequantize{args, args.weight.bytes.in_whole_pieces()});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int64_t segments = RowSegment::count(args.out.width);
    const int64_t item = simt.group() * kSubGroups + simt.sub_group();
    const int64_t row = divide(item, segments);
    const int64_t segment = item - row * segments;
    const bool has_row = row < args.out.count;
    const int64_t source = has_row ? source_row(args, row) : -1;

    uint8_t* staged = simt.local() + simt.sub_group() * kSubGroupBytes;
    const int64_t before = segment * RowSegment::kBytes;
    const uint8_t* bytes = args.weight.bytes.row(max_of<int64_t>(source, 0)) + before;
    if (source >= 0) {
      const int64_t rest = args.weight.bytes.width - before;
      const auto size = static_cast<int>(min_of<int64_t>(rest, RowSegment::kBytes));
      stage<Format, Simt::kLanes, RowSegment::kPieces>(simt, simt.lane(), staged, bytes, size, whole_pieces);
    }
    simt.commit_copies();
    simt.template await_copies<0>();
    simt.sub_group_barrier();

    // The values change lanes through local (shared) memory, so that the stores are coalesced.
    const int64_t first = segment * Simt::kLanes * kSliceSize;
    const int64_t count = has_row ? args.out.width - first : 0;
    uint8_t* dequantized = staged + RowSegment::kLocalBytes;
    if (simt.lane() * kSliceSize < count) {
      const auto values = source < 0 ? filled<kSliceSize>(quiet_nan())
                                     : formats::dequantize_slice<Format>(
                                           RowSegment::block(simt, simt.sub_group() * kSubGroupBytes, low_bits(bytes)),
                                           simt.lane() % Format::kSlices);
      Stored<float, kSliceSize>::round(values).store(simt,
                                                     reinterpret_cast<float*>(dequantized + simt.lane() * kLaneBytes));
    }
    simt.sub_group_barrier();

    uint8_t* out = args.out.row(row);
    for (int at = simt.lane() * kPack; at < min_of<int64_t>(count, Simt::kLanes * kSliceSize);
         at += Simt::kLanes * kPack) {
      const float* run = reinterpret_cast<const float*>(dequantized + at / kSliceSize * kLaneBytes) + at % kSliceSize;
      store_floats(simt, out, args.out.dtype, first + at, Stored<float, kPack>::load(simt, run).values());
    }
  }
};

/// For F32, F16 and BF16 weights.
template <class Simt>
struct ConvertRows {
  static constexpr int kMaxThreads = kUsualThreads;
  DequantizeArgs args;
  DType weight_dtype;

  static void run(const DequantizeArgs& args, const Queue& queue) {
    Simt::launch(queue, thread_per_run(args.out.count, args.out.width, kPack),
                 ConvertRows{args, formats::float_dtype(args.weight.type)});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const RowRun run = row_run<kPack>(simt, args.out.width);
    if (run.row >= args.out.count) return;
    const int64_t source = source_row(args, run.row);
    const auto values =
        source < 0 ? filled<kPack>(quiet_nan())
                   : load_floats<kPack>(simt, args.weight.bytes.row(source), weight_dtype, run.first, run.count);
    store_floats(simt, args.out.row(run.row), args.out.dtype, run.first, values, run.count);
  }
};

}  // namespace ferrule::simt
