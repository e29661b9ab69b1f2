// LayerNorm as a source of rows, held and streamed. Both add in the same order, and so give the same bits.
#pragma once

#include "backends/simt/norm/row_sources.h"

namespace ferrule::simt {

struct RowStatistics {
  float mean;
  float correction;
  float scale;

  /// `for_each(visit)` calls `visit(pack, count)` for each of the thread's packs, of which `count` values are in the
  /// row.
  template <class Simt, class ForEach>
  static FERRULE_INLINE RowStatistics of(const Simt& simt, const LayerNormArgs& args, const Member& member,
                                         const ForEach& for_each) {
    const auto add = [](float sum, const Pack& values) FERRULE_INLINE_LAMBDA {
      return sum + (((values[0] + values[1]) + (values[2] + values[3])) +
                    ((values[4] + values[5]) + (values[6] + values[7])));
    };
    // Dividing, unlike multiplying by a reciprocal, centres a constant row exactly.
    const auto width = static_cast<float>(args.x.width);
    float sum = 0.0F;
    for_each([&](const Pack& values, int64_t /*count*/) FERRULE_INLINE_LAMBDA { sum = add(sum, values); });
    const float mean = sum_over_team<0>(simt, sum, member) / width;

    sum = 0.0F;
    float squares = 0.0F;
    for_each([&](Pack values, int64_t count) FERRULE_INLINE_LAMBDA {
      FERRULE_UNROLL
      for (int i = 0; i < kPack; ++i) values[i] = i < count ? values[i] - mean : 0.0F;
      sum = add(sum, values);
      squares = add_squares(simt, squares, values);
    });
    const float correction = sum_over_team<1>(simt, sum, member) / width;
    const float variance = sum_over_team<0>(simt, squares, member) / width - correction * correction;
    return {mean, correction, simt.rsqrt(max_of(variance, 0.0F) + args.eps)};
  }

  FERRULE_INLINE Pack standardised(const Pack& values) const {
    return (values + filled<kPack>(-mean) + filled<kPack>(-correction)) * filled<kPack>(scale);
  }
};

template <class T>
struct HeldLayerNorm {
  static constexpr int kInputs = 2;  // The bias takes the registers of a second one.
  LayerNormArgs args;

  template <class Simt>
  FERRULE_INLINE Held<T> operator()(const Simt& simt, const Member& member) const {
    Held<T> x = load_held<T>(simt, args.x, member);
    const Array<Pack, kHeldPacks> gains = load_held_plus(simt, args.weight, args.weight_offset, member);
    const RowStatistics statistics =
        RowStatistics::of(simt, args, member, [&](const auto& visit) FERRULE_INLINE_LAMBDA {
          FERRULE_UNROLL
          for (int slot = 0; slot < kHeldPacks; ++slot) {
            if (member.holds(slot)) visit(x[slot].values(), int64_t{kPack});
          }
        });
    const Array<Pack, kHeldPacks> biases = load_held_plus(simt, args.bias, 0.0F, member);
    FERRULE_UNROLL
    for (int slot = 0; slot < kHeldPacks; ++slot)
      x[slot] = Stored<T, kPack>::round(statistics.standardised(x[slot].values()) * gains[slot] + biases[slot]);
    return x;
  }
};

struct StreamedLayerNorm {
  LayerNormArgs args;

  template <class Simt>
  FERRULE_INLINE auto open(const Simt& simt, const Member& member) const {
    const RowStatistics statistics =
        RowStatistics::of(simt, args, member, [&](const auto& visit) FERRULE_INLINE_LAMBDA {
          member.for_each_pack(
              [&](int64_t at) FERRULE_INLINE_LAMBDA { visit(load_pack(simt, args.x, member, at), member.width - at); });
        });
    return [this, &simt, &member, statistics](int64_t at) FERRULE_INLINE_LAMBDA {
      const auto load_plus = [&](const Rows& rows, float offset) FERRULE_INLINE_LAMBDA {
        return (rows.exists() ? load_pack(simt, rows, member, at) : Pack{}) + filled<kPack>(offset);
      };
      return statistics.standardised(load_pack(simt, args.x, member, at)) * load_plus(args.weight, args.weight_offset) +
             load_plus(args.bias, 0.0F);
    };
  }
};

}  // namespace ferrule::simt
