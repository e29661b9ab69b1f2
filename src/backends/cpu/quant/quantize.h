#pragma once

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/vectors.h"
#include "formats/scale_search.h"

namespace ferrule::cpu {

template <class Simd, class Format>
void quantize(const QuantizeArgs& args, const Queue& queue) {
  constexpr int kCostPerValue = 16;
  parallel_for(queue, args.values.count, kCostPerValue * args.values.width, [&](int64_t begin, int64_t end) {
    float values[Format::kBlockSize];
    uint8_t bytes[Format::kBlockBytes];  // Cannot alias `values`, so the quantiser's loops vectorise.
    for (int64_t row = begin; row < end; ++row) {
      const uint8_t* from = args.values.row(row);
      uint8_t* out = args.out.row(row);
      for (int64_t block = 0; block < args.values.width / Format::kBlockSize; ++block) {
        on_float_type(args.values.dtype, [&]<class T>(T) FERRULE_INLINE_LAMBDA {
          convert<Simd>(values, reinterpret_cast<const T*>(from) + block * Format::kBlockSize, Format::kBlockSize);
        });
        Format::quantize_block(values, formats::importance_from(args.importance, block * Format::kBlockSize), bytes);
        memcpy(out + block * Format::kBlockBytes, bytes, Format::kBlockBytes);
      }
    }
  });
}

}  // namespace ferrule::cpu
