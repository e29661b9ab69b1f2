// Searches for the scales that give a block the least weighted squared error. Every back end does the same fp32
// operations in the same order, so all write the same bytes.
#pragma once

#include "formats/grids.h"
#include "formats/rounding.h"

namespace ferrule::formats {

/// value = scale * level + offset
struct Fit {
  float scale;
  float offset;
};

/// `importance` from value `first` on. Null stays null.
FERRULE_INLINE const float* importance_from(const float* importance, int64_t first) {
  return importance == nullptr ? nullptr : importance + first;
}

/// Adds by halves, which vectorises without a change of order.
template <int kCount>
FERRULE_INLINE float sum_by_halves(const float* terms) {
  if constexpr (kCount == 1) {
    return terms[0];
  } else {
    float sums[kCount / 2];
    FERRULE_NO_UNROLL
    for (int i = 0; i < kCount / 2; ++i) sums[i] = terms[i] + terms[i + kCount / 2];
    return sum_by_halves<kCount / 2>(sums);
  }
}

/// Values that share a scale.
template <class Grid, int kSize>
class SearchedGroup {
 public:
  template <class Values>
  FERRULE_INLINE SearchedGroup(const Values& values, const float* importance, int first) {
    for (int i = 0; i < kSize; ++i) values_[i] = values[first + i];
    for (float& weight : weights_) weight = 1.0F;
    if (importance == nullptr) return;
    // No value counts for nothing, so that a group has a fit whatever its importance.
    constexpr float kLeastWeight = 1e-5F;
    const float inverse = inverse_or_zero(magnitude(extreme_of(importance, first, kSize)));
    for (int i = 0; i < kSize; ++i) weights_[i] = magnitude(importance[first + i]) * inverse + kLeastWeight;
  }

  /// Tries the extreme value near each end of the grid, and refits the scale to the levels that result.
  FERRULE_INLINE Fit best_scale() const {
    constexpr int kLowTries = 14;
    constexpr int kHighTries = 6;
    const float peak = extreme_of(values_, 0, kSize);
    const Array<float, kSize> x = normalised({peak, 0.0F});
    float best = 1.0F / Grid::kLowest;
    float best_gain = 0.0F;
    FERRULE_NO_UNROLL
    for (int attempt = 0; attempt < kLowTries + kHighTries; ++attempt) {
      const float inverse = attempt < kLowTries
                                ? Grid::kLowest * (0.85F + 0.025F * static_cast<float>(attempt))
                                : Grid::kHighest * (0.94F + 0.03F * static_cast<float>(attempt - kLowTries));
      const Sums sums = sums_of(x, inverse, 0.0F);
      const float scale = sums.products * inverse_or_zero(sums.squares);
      if (scale * sums.products > best_gain) {
        best_gain = scale * sums.products;
        best = scale;
      }
    }
    return {best * peak, 0.0F};
  }

  /// Tries each end of the range a little further in and out, and refits. The grid starts at zero.
  template <bool kOnlySubtracts>
  FERRULE_INLINE Fit best_scale_and_offset() const {
    constexpr int kMoves = 4;
    constexpr float kMove = 0.35F / Grid::kHighest;
    const Range range = range_of(values_, 0, kSize);
    const float low = kOnlySubtracts ? min_of(range.low, 0.0F) : range.low;
    const float span = range.high - low;
    const Array<float, kSize> x = normalised({span, low});
    const float zero = -low * inverse_or_zero(span);
    float terms[kSize];
    for (int i = 0; i < kSize; ++i) terms[i] = weights_[i] * x[i];
    const float total = sum_by_halves<kSize>(terms);
    const float weight = sum_by_halves<kSize>(weights_);

    Fit best{1.0F / Grid::kHighest, 0.0F};
    float best_gain = 0.0F;
    FERRULE_NO_UNROLL
    for (int attempt = 0; attempt <= kMoves * kMoves; ++attempt) {
      const int low_moves = attempt / kMoves - 1;
      const int high_moves = attempt % kMoves - 1;
      const Fit moved{(1.0F - kMove * static_cast<float>(low_moves + high_moves)) / Grid::kHighest,
                      kMove * static_cast<float>(low_moves)};
      const Fit tried = attempt < kMoves * kMoves ? moved : best;
      const Sums sums = sums_of(x, inverse_or_zero(tried.scale), tried.offset);
      const float determinant = weight * sums.squares - sums.levels * sums.levels;
      if (!(determinant > 0.0F)) continue;
      Fit fit{(weight * sums.products - sums.levels * total) / determinant, 0.0F};
      fit.offset = (total - fit.scale * sums.levels) / weight;
      if (kOnlySubtracts && fit.offset > zero) fit = {(sums.products - zero * sums.levels) / sums.squares, zero};
      // The weighted sum of x's squares, less the error.
      const float gain = fit.scale * (2.0F * (sums.products - fit.offset * sums.levels) - fit.scale * sums.squares) +
                         fit.offset * (2.0F * total - fit.offset * weight);
      if (gain > best_gain && fit.scale > 0.0F) {
        best_gain = gain;
        best = fit;
      }
    }
    return {best.scale * span, best.offset * span + low};
  }

  FERRULE_INLINE float error(const Fit& fit) const {
    const float inverse = inverse_or_zero(fit.scale);
    float terms[kSize];
    FERRULE_NO_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const float shifted = values_[i] - fit.offset;
      const float miss = shifted - fit.scale * Grid::nearest(shifted * inverse);
      terms[i] = weights_[i] * miss * miss;
    }
    return sum_by_halves<kSize>(terms);
  }

  FERRULE_INLINE void write_codes(const Fit& fit, uint8_t* codes) const {
    const float inverse = inverse_or_zero(fit.scale);
    FERRULE_NO_UNROLL
    for (int i = 0; i < kSize; ++i) codes[i] = static_cast<uint8_t>(Grid::code((values_[i] - fit.offset) * inverse));
  }

 private:
  /// Weighted: of the levels, of their squares, and of their products with the values.
  struct Sums {
    float levels;
    float squares;
    float products;
  };

  /// Near 1, squares neither overflow nor vanish.
  FERRULE_INLINE Array<float, kSize> normalised(const Fit& by) const {
    const float inverse = inverse_or_zero(by.scale);
    Array<float, kSize> x;
    for (int i = 0; i < kSize; ++i) x[i] = (values_[i] - by.offset) * inverse;
    return x;
  }

  FERRULE_INLINE Sums sums_of(const Array<float, kSize>& x, float inverse, float offset) const {
    float levels[kSize];
    float squares[kSize];
    float products[kSize];
    FERRULE_NO_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const float level = Grid::nearest((x[i] - offset) * inverse);
      levels[i] = weights_[i] * level;
      squares[i] = levels[i] * level;
      products[i] = levels[i] * x[i];
    }
    return {sum_by_halves<kSize>(levels), sum_by_halves<kSize>(squares), sum_by_halves<kSize>(products)};
  }

  float values_[kSize];
  float weights_[kSize];
};

/// 256 values whose groups' scales, and minimums if they have any, are small multiples of an fp16 unit.
template <int kGroupSize>
struct ScaledGroups {
  static constexpr int kGroups = 256 / kGroupSize;
  int scales[kGroups];
  int minimums[kGroups];
  uint8_t codes[256];
};

/// Writes the unit of the scales to `units`, and after it that of the minimums.
template <class Grid, int kGroupSize, class ScaleGrid, bool kHasMinimums, class Values>
FERRULE_INLINE ScaledGroups<kGroupSize> search_scaled_groups(const Values& values, const float* importance,
                                                             uint8_t* units) {
  using Group = SearchedGroup<Grid, kGroupSize>;
  constexpr int kGroups = ScaledGroups<kGroupSize>::kGroups;
  float scales[kGroups];
  float minimums[kGroups];
  FERRULE_NO_UNROLL
  for (int index = 0; index < kGroups; ++index) {
    const Group group(values, importance, kGroupSize * index);
    Fit fit{};
    if constexpr (kHasMinimums) {
      fit = group.template best_scale_and_offset<true>();
    } else {
      fit = group.best_scale();
    }
    scales[index] = fit.scale;
    minimums[index] = -fit.offset;
  }
  constexpr float kFarthest = kHasMinimums ? ScaleGrid::kHighest : ScaleGrid::kLowest;
  const float scale_unit = store_half(units, extreme_of(scales, 0, kGroups) / kFarthest);
  const float minimum_unit = kHasMinimums ? store_half(units + 2, extreme_of(minimums, 0, kGroups) / kFarthest) : 0.0F;

  // A neighbour of the nearest multiple often fits better.
  ScaledGroups<kGroupSize> found;
  FERRULE_NO_UNROLL
  for (int index = 0; index < kGroups; ++index) {
    const Group group(values, importance, kGroupSize * index);
    Fit best{};
    float least = 0.0F;
    FERRULE_NO_UNROLL
    for (int attempt = 0; attempt < (kHasMinimums ? 9 : 3); ++attempt) {
      const auto multiple = [](float value, float unit, int move) FERRULE_INLINE_LAMBDA {
        return ScaleGrid::nearest(value * inverse_or_zero(unit) + static_cast<float>((move + 1) % 3 - 1));
      };
      const float scale = multiple(scales[index], scale_unit, attempt % 3);
      const float minimum = multiple(minimums[index], minimum_unit, attempt / 3);
      const Fit fit{scale_unit * scale, -(minimum_unit * minimum)};
      const float error = group.error(fit);
      if (attempt == 0 || error < least) {
        best = fit;
        least = error;
        found.scales[index] = static_cast<int>(scale);
        found.minimums[index] = static_cast<int>(minimum);
      }
    }
    group.write_codes(best, found.codes + kGroupSize * index);
  }
  return found;
}

}  // namespace ferrule::formats
