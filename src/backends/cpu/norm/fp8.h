// FP8 quantisation. A norm's result passes through a buffer in the cache, so it gets the codes of the unfused pair.
#pragma once

#include <atomic>

#include "backends/cpu/norm/norm.h"

namespace ferrule::cpu {

template <class Simd, class T>
class Fp8 {
 public:
  static void quantize(const Fp8Args& args, const Queue& queue) {
    parallel_for(queue, args.x.count, kCostPerValue * args.codes.width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const T* x = args.x.row<T>(row);
        encode_row(args.codes, args.scales, row, [&](int64_t at) {
          if (at < args.x.width) return Part{x + at, args.x.width - at};
          return Part{args.tail.row<T>(row) + (at - args.x.width), args.codes.width - at};
        });
      }
    });
  }

  template <NormForm kForm>
  static void norm(const NormFp8Args& args, const Queue& queue) {
    const Rows& codes = args.norm.out;
    parallel_for(queue, codes.count, kCostPerValue * codes.width, [&](int64_t begin, int64_t end) {
      const RowNorm<Simd, T, kForm> passes(args.norm);
      alignas(kCacheLine) T buffer[kBufferValues];
      for (int64_t row = begin; row < end; ++row) {
        const auto measured = passes.measure(row);
        int64_t held_begin = 0;
        int64_t held_end = 0;
        encode_row(codes, args.scales, row, [&](int64_t at) __attribute__((noinline)) {
          if (at < held_begin || at >= held_end) {
            held_begin = at;
            held_end = min_of(at + kBufferValues, codes.width);
            passes.finish(measured, passes.inverse_rms(measured), held_begin, held_end, buffer);
          }
          return Part{buffer + (at - held_begin), held_end - at};
        });
      }
    });
  }

 private:
  using Floats = typename Simd::Floats;
  using Words = typename Simd::Words;
  static constexpr int64_t kBufferValues = 8192;
  static constexpr int64_t kCostPerValue = 6;

  /// Adjacent values of a row.
  struct Part {
    const T* values;
    int64_t count;
  };

  /// `part_at(index)` gives the row's values from there on, as many as lie together.
  template <class PartAt>
  static FERRULE_INLINE void encode_row(const Rows& codes, const Fp8Scales& scales, int64_t row,
                                        const PartAt& part_at) {
    float* scale = scales.values.row<float>(row);
    for (int64_t first = 0; first < codes.width; first += scales.span, ++scale) {
      const auto for_each_part = [&](const auto& visit) FERRULE_INLINE_LAMBDA {
        for (int64_t at = first; at < first + scales.span;) {
          const Part part = part_at(at);
          visit(at, Part{part.values, min_of(part.count, first + scales.span - at)});
          at += part.count;
        }
      };
      if (scales.step != ScaleStep::kRead) {
        float largest = 0;
        for_each_part([&](int64_t /*at*/, const Part& part) { largest = max_of(largest, largest_of(part)); });
        if (scales.step == ScaleStep::kRaise) return raise(*scale, scales.scale_for(largest));
        *scale = scales.scale_for(largest);
      }
      for_each_part([&](int64_t at, const Part& part) { quantize_part(codes.row(row) + at, part, *scale); });
    }
  }

  static void raise(float& scale, float least) {
    const std::atomic_ref shared(scale);
    float seen = shared.load(std::memory_order_relaxed);
    while (seen < least && !shared.compare_exchange_weak(seen, least, std::memory_order_relaxed)) {
    }
  }

  static float largest_of(Part part) {
    const auto larger = [](Floats a, Floats b) FERRULE_INLINE_LAMBDA { return a > b ? a : b; };
    Floats largest{};
    for_each_pair<Simd>(0, part.count, [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
      const auto [first, second] = Pair<Simd>::load(part.values + i, count);
      largest = larger(largest, larger(finite_magnitude<Words>(first), finite_magnitude<Words>(second)));
    });
    return Simd::reduce(largest, larger);
  }

  static void quantize_part(uint8_t* codes, Part part, float scale) {
    for_each_vector<Simd>(0, part.count, [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
      uint8_t bytes[Simd::kLanes];
      Simd::store_bytes(bytes, fp8_code<Words>(load_some<Simd>(part.values + i, count) / scale));
      memcpy(codes + i, bytes, count);
    });
  }
};

}  // namespace ferrule::cpu
