// Dequantises rows of a weight in either layout, or gathers them by id for an embedding.
#pragma once

#include "backends/cpu/gemm/panel.h"
#include "backends/cpu/parallel.h"
#include "formats/all.h"
#include "formats/scalar_block.h"
#include "kernel/host.h"

namespace ferrule::cpu {

template <class Simd, class Format>
FERRULE_INLINE void dequantize_block(float* values, const formats::ScalarBlock& block) {
  using formats::kSliceSize;
  formats::Codes<formats::ScalarBlock> codes[Format::kSlices];
  FERRULE_UNROLL
  for (int slice = 0; slice < Format::kSlices; ++slice) codes[slice] = Format::codes(block, slice);
  const auto* bytes = reinterpret_cast<const uint8_t*>(codes);
  for (int group = 0; group < Format::kBlockSize / Format::kGroupSize; ++group) {
    const auto scaling = Format::scaling(block, group);
    FERRULE_UNROLL
    for (int lane = 0; lane < Format::kGroupSize; lane += Simd::kLanes) {
      const int i = group * Format::kGroupSize + lane;
      const auto centred = Simd::template widen_bytes<Format::kSignedCodes>(bytes + i) - float{Format::kCodeBias};
      const auto scaled = centred * scaling.scale;
      Simd::store(values + i, Format::kHasOffset ? scaled + scaling.offset : scaled);
    }
  }
}

template <class Simd, class Format>
void dequantize(const DequantizeArgs& args, const Queue& queue) {
  check_ids(args.ids, args.out.count, args.weight.bytes.count);
  parallel_for(queue, args.out.count, args.out.row_bytes(), [&](int64_t begin, int64_t end) {
    uint8_t gathered[Format::kBlockBytes];
    float values[Format::kBlockSize];
    for (int64_t row = begin; row < end; ++row) {
      const WeightRow<Format> from(args.weight, args.ids[row]);
      uint8_t* out = args.out.row(row);
      for (int64_t block = 0; block < args.out.width / Format::kBlockSize; ++block) {
        dequantize_block<Simd, Format>(values, {{}, from.block(block, gathered)});
        on_float_type(args.out.dtype, [&]<class T>(T) FERRULE_INLINE_LAMBDA {
          convert<Simd>(reinterpret_cast<T*>(out) + block * Format::kBlockSize, values, Format::kBlockSize);
        });
      }
    }
  });
}

/// For F32, F16 and BF16 weights.
template <class Simd>
void convert_rows(const DequantizeArgs& args, const Queue& queue) {
  check_ids(args.ids, args.out.count, args.weight.bytes.count);
  parallel_for(queue, args.out.count, args.out.row_bytes(), [&](int64_t begin, int64_t end) {
    on_float_type(args.out.dtype, [&]<class To>(To) {
      on_float_type(formats::float_dtype(args.weight.type), [&]<class From>(From) {
        for (int64_t row = begin; row < end; ++row) {
          convert<Simd>(args.out.row<To>(row), args.weight.bytes.row<From>(args.ids[row]), args.out.width);
        }
      });
    });
  });
}

}  // namespace ferrule::cpu
