// RoPE's cos and sin, with a frequency in each lane. Angles are reduced in fp64, where fp32 would lose as many digits
// as the position has.
#pragma once

#include <numbers>

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/vectors.h"
#include "kernel/host.h"

namespace ferrule::cpu {

template <class Simd>
struct CosSin {
  using Floats = typename Simd::Floats;
  Floats cos;
  Floats sin;

  static FERRULE_INLINE CosSin of(Floats angles) {
    using Doubles = typename VectorOf<double, 8 * Simd::kLanes>::Type;
    using Longs = typename VectorOf<uint64_t, 8 * Simd::kLanes>::Type;
    constexpr double kBias = 0x1.8p52;  // As kRoundingBias.
    const Doubles quarter_turns = __builtin_convertvector(angles, Doubles) * (2 / std::numbers::pi);
    const Doubles biased = quarter_turns + kBias;
    const auto quadrant = __builtin_convertvector(__builtin_bit_cast(Longs, biased), typename Simd::Words);
    const Floats x = __builtin_convertvector((quarter_turns - (biased - kBias)) * (std::numbers::pi / 2), Floats);

    // Taylor series, within 3e-8 for |x| <= pi / 4.
    const Floats s = x * x;
    const Floats sine = (((s * (1.0F / 362880) - 1.0F / 5040) * s + 1.0F / 120) * s - 1.0F / 6) * s * x + x;
    const Floats cosine = (((s * (1.0F / 40320) - 1.0F / 720) * s + 1.0F / 24) * s - 0.5F) * s + 1.0F;
    const Floats cos = (quadrant & 1) != 0 ? -sine : cosine;
    const Floats sin = (quadrant & 1) != 0 ? cosine : sine;
    return {(quadrant & 2) != 0 ? -cos : cos, (quadrant & 2) != 0 ? -sin : sin};
  }
};

template <class Simd, class T>
void cos_sin(const CosSinArgs& args, const Queue& queue) {
  const int64_t half = args.inv_freq.width;
  check_ids(args.axes, half, args.axis_count, "axes");
  parallel_for(queue, args.cos.count, 32 * half, [&](int64_t begin, int64_t end) {
    for (int64_t first = 0; first < half; first += Simd::kLanes) {
      const int lanes = static_cast<int>(min_of<int64_t>(half - first, Simd::kLanes));
      typename Simd::Floats inv_freq{};
      for (int lane = 0; lane < lanes; ++lane)
        inv_freq[lane] = load_float(args.inv_freq.data, args.inv_freq.dtype, first + lane);
      for (int64_t token = begin; token < end; ++token) {
        auto positions = Simd::splat(args.position(token, first));
        for (int lane = 1; args.axes.data != nullptr && lane < lanes; ++lane)
          positions[lane] = args.position(token, first + lane);
        const auto results = CosSin<Simd>::of(positions * inv_freq);
        for (const int64_t at : {first, half + first}) {
          store_some<Simd>(args.cos.row<T>(token) + at, lanes, results.cos * args.scale);
          store_some<Simd>(args.sin.row<T>(token) + at, lanes, results.sin * args.scale);
        }
      }
    }
  });
}

}  // namespace ferrule::cpu
