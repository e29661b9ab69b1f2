// The levels that a format's codes stand for, before scaling.
#pragma once

#include "formats/levels.h"

namespace ferrule::formats {

/// The integers from `kLow` to `kHigh`.
template <int kLow, int kHigh>
struct EvenGrid {
  static constexpr float kLowest = kLow;
  static constexpr float kHighest = kHigh;

  /// Clamps as an integer, since compilers do not vectorise a choice between floats that may be NaN.
  static FERRULE_INLINE float nearest(float value) {
    const auto zero = bit_cast<int32_t>(float{kRoundingBias});
    // A NaN's sign differs between devices.
    const int32_t rounded = bit_cast<int32_t>(value + kRoundingBias) & -static_cast<int32_t>(value == value);
    return bit_cast<float>(min_of(max_of(rounded, zero + kLow), zero + kHigh)) - kRoundingBias;
  }

  static FERRULE_INLINE int code(float value) { return static_cast<int>(nearest(value)) - kLow; }
};

template <class Choices>
struct UnevenGrid;

/// Levels in rising order.
template <int kFirst, int... kRest>
struct UnevenGrid<Levels<0, kFirst, kRest...>> {
  static constexpr float kLowest = kFirst;
  static constexpr float kHighest = Array<int, sizeof...(kRest)>{kRest...}.items[sizeof...(kRest) - 1];

  static FERRULE_INLINE float nearest(float value) {
    int level = kFirst;
    int below = kFirst;
    ((level += is_above(value, below, kRest) * (kRest - below), below = kRest), ...);
    return static_cast<float>(level);
  }

  static FERRULE_INLINE int code(float value) {
    int code = 0;
    int below = kFirst;
    ((code += is_above(value, below, kRest), below = kRest), ...);
    return code;
  }

 private:
  static FERRULE_INLINE int is_above(float value, int below, int above) {
    return static_cast<int>(value > 0.5F * static_cast<float>(below + above));
  }
};

}  // namespace ferrule::formats
