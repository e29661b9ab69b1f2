// Where the values of a row kernel go: into rows of floats, or of FP8 codes. Each sink takes both kinds of source.
#pragma once

#include "backends/simt/norm/row_sources.h"

namespace ferrule::simt {

struct FloatSink {
  Rows out;

  template <class Simt, class Source>
  FERRULE_INLINE void store(const Simt& simt, const Member& member, const Source& source) const {
    store_held(simt, out, member, source(simt, member));
  }

  template <class Simt, class PackAt>
  FERRULE_INLINE void stream(const Simt& simt, const Member& member, const PackAt& pack_at) const {
    member.for_each_pack([&](int64_t at) FERRULE_INLINE_LAMBDA {
      store_floats(simt, out.row(member.row), out.dtype, at, pack_at(at), member.width - at);
    });
  }
};

/// The largest magnitude in a pack. It is infinite if any value is, and ignores NaN.
template <class Simt>
FERRULE_INLINE float peak_of(const Simt& simt, const Pack& values) {
  float peak = 0.0F;
  FERRULE_UNROLL
  for (int i = 0; i < kPack; ++i) peak = simt.max(peak, simt.abs(values[i]));
  return peak;
}

/// The largest finite magnitude among the first `count` values.
FERRULE_INLINE float finite_peak_of(const Pack& values, int64_t count = kPack) {
  float peak = 0.0F;
  FERRULE_UNROLL
  for (int i = 0; i < kPack; ++i) peak = max_of(peak, i < count ? finite_magnitude(values[i]) : 0.0F);
  return peak;
}

/// value / divisor, from the divisor's correctly rounded reciprocal. One correction gives the correctly rounded
/// quotient, unless a step leaves the range of floats. The signs are placed so that a zero keeps its own.
template <class Simt>
FERRULE_INLINE float quotient(const Simt& simt, float value, float divisor, float reciprocal) {
  const float estimate = value * reciprocal;
  return simt.fma(-simt.fma(estimate, divisor, -value), reciprocal, estimate);
}

/// Divides packs by a scale. `peak` is their largest magnitude.
template <class Simt, int kCount>
FERRULE_INLINE void divide_packs(const Simt& simt, Array<Pack, kCount>& packs, float peak, float scale) {
  constexpr float kSafe = 0x1p50F;
  if (simt.max(peak, scale) < kSafe && scale > 1 / kSafe) [[likely]] {
    const float reciprocal = 1.0F / scale;
    FERRULE_UNROLL
    for (int i = 0; i < kCount * kPack; ++i)
      packs[i / kPack][i % kPack] = quotient(simt, packs[i / kPack][i % kPack], scale, reciprocal);
  } else {
    FERRULE_UNROLL
    for (int i = 0; i < kCount * kPack; ++i) packs[i / kPack][i % kPack] /= scale;
  }
}

template <class Simt>
FERRULE_INLINE uint64_t codes_of(const Simt& simt, const Pack& values) {
  return simt.fp8_codes(values[0], values[1], values[2], values[3]) |
         uint64_t{simt.fp8_codes(values[4], values[5], values[6], values[7])} << 32;
}

struct Fp8Sink {
  Rows codes;
  Fp8Scales scales;
  int span_threads;  // The threads that share a span at one time.
  int span_shift;    // From an element of a held row to its span.

  template <class Simt>
  static Fp8Sink of(const Rows& codes, const Fp8Scales& scales, const Teams& teams) {
    if (scales.span == codes.width) return {codes, scales, teams.team_threads(), 31};
    const auto threads =
        static_cast<unsigned>(min_of<int64_t>(ceil_div(scales.span, kHeldPacks * kPack), Simt::kLanes));
    return {codes, scales, min_of(static_cast<int>(std::bit_ceil(threads)), teams.team_threads()),
            std::countr_zero(static_cast<uint64_t>(scales.span))};
  }

  /// Whether a held source will do: a span must be the whole row, or exactly what its threads hold.
  bool can_hold() const {
    return codes.aligned_to(kPack) &&
           (scales.span == codes.width ||
            (scales.span == span_threads * kHeldPacks * kPack && span_threads >= kLineThreads));
  }

  template <class Simt, class Source>
  FERRULE_INLINE void store(const Simt& simt, const Member& member, const Source& source) const {
    const auto stored = [&]() FERRULE_INLINE_LAMBDA {
      return scales.values.row<float>(member.row) + (member.at(0) >> span_shift);
    };
    // Load the scale first, so that its latency overlaps that of the values.
    float scale = scales.step == ScaleStep::kRead && member.holds(0) ? *stored() : 1.0F;
    const auto held = source(simt, member);
    Array<Pack, kHeldPacks> packs;
    float peak = 0.0F;
    FERRULE_UNROLL
    for (int slot = 0; slot < kHeldPacks; ++slot) {
      packs[slot] = held[slot].values();
      if (member.holds(slot)) peak = simt.max(peak, peak_of(simt, packs[slot]));
    }

    if (scales.step != ScaleStep::kRead) {
      float largest = peak;
      if (peak > 0x1.fffffep127F) [[unlikely]] {
        largest = 0.0F;
        FERRULE_UNROLL
        for (int slot = 0; slot < kHeldPacks; ++slot)
          largest = max_of(largest, finite_peak_of(packs[slot], member.holds(slot) ? kPack : 0));
      }
      if (scales.step == ScaleStep::kRaise) return raise(simt, largest);
      scale = scale_for(simt, largest_over(simt, largest, member.number, span_threads));
      if ((member.at(0) & ((1U << span_shift) - 1)) == 0 && member.holds(0)) *stored() = scale;
    }

    divide_packs(simt, packs, peak, scale);
    uint8_t* row = codes.row(member.row);
    FERRULE_UNROLL
    for (int slot = 0; slot < kHeldPacks; ++slot) {
      if (member.holds(slot)) *reinterpret_cast<uint64_t*>(row + member.at(slot)) = codes_of(simt, packs[slot]);
    }
  }

  template <class Simt, class PackAt>
  FERRULE_INLINE void stream(const Simt& simt, const Member& member, const PackAt& pack_at) const {
    const int spans_at_once = member.team_threads / span_threads;
    const int place = member.number % span_threads;
    // All threads run the same number of iterations, since they combine their values.
    for (int64_t first_span = 0; first_span < scales.values.width; first_span += spans_at_once) {
      const int64_t span = first_span + member.number / span_threads;
      const int64_t end = min_of((span + 1) * scales.span, member.width);
      float* stored = scales.values.row<float>(member.row) + span;
      float scale = 1.0F;
      // One loop serves both passes, so that the source is compiled once.
      FERRULE_NO_UNROLL
      for (int pass = scales.step == ScaleStep::kRead ? 1 : 0; pass < 2; ++pass) {
        float largest = 0.0F;
        for (int64_t at = span * scales.span + place * kPack; at < end; at += span_threads * kPack) {
          Array<Pack, 1> values{pack_at(at)};
          if (pass == 0) {
            largest = max_of(largest, finite_peak_of(values[0], end - at));
            continue;
          }
          if (scales.step == ScaleStep::kRead) scale = *stored;
          divide_packs(simt, values, peak_of(simt, values[0]), scale);
          store_codes(codes.row(member.row) + at, codes_of(simt, values[0]), end - at);
        }
        if (pass == 1) break;
        if (scales.step == ScaleStep::kRaise) return raise(simt, largest);
        scale = scale_for(simt, largest_over(simt, largest, place, span_threads));
        if (place == 0 && span * scales.span < end) *stored = scale;
      }
    }
  }

 private:
  template <class Simt>
  FERRULE_INLINE float scale_for(const Simt& simt, float largest) const {
    return simt.max(quotient(simt, min_of(largest, scales.upper_bound()), kLargestFp8, 1 / kLargestFp8),
                    kLeastFp8Scale);
  }

  // One atomic for the work-group: more would queue up on the one address.
  template <class Simt>
  FERRULE_INLINE void raise(const Simt& simt, float largest) const {
    largest = largest_over(simt, largest, simt.thread(), simt.threads());

    if (simt.thread() == 0)
      simt.atomic_max(scales.values.row<uint32_t>(0), bit_cast<uint32_t>(scale_for(simt, largest)));
  }

  static FERRULE_INLINE void store_codes(uint8_t* to, uint64_t bytes, int64_t count) {
    if (count >= kPack && reinterpret_cast<uintptr_t>(to) % kPack == 0) {
      *reinterpret_cast<uint64_t*>(to) = bytes;
      return;
    }
    FERRULE_NO_UNROLL
    for (int i = 0; i < min_of<int64_t>(count, kPack); ++i) to[i] = static_cast<uint8_t>(bytes >> (8 * i));
  }
};

}  // namespace ferrule::simt
