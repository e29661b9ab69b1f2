// How every back end chooses a token, with no sort.
//
// Top-k, top-p and min-p each keep the scores from some floor up, and bisection finds that floor. The draw is the
// Gumbel-max trick, as an exponential race: the token with the largest probability / waiting time wins. A token's
// waiting time is a hash of the seed and the token, so it is the same on every back end and for every model.
#pragma once

#include "kernel/sample_args.h"
#include "kernel/sigmoid.h"

namespace ferrule {

struct Best {
  float score;  // NaN if any is.
  int32_t token;
};

/// A row's scores, split at a pivot.
struct Tally {
  float weight;          // Of those from the pivot up: their count, or their probabilities relative to the best one's.
  float least;           // Of those.
  float greatest_below;  // Or -inf.
};

class Noise {
 public:
  /// The seed is mixed as in SplitMix64, so that consecutive seeds give unrelated noise.
  FERRULE_INLINE explicit Noise(int64_t seed) {
    uint64_t key = (static_cast<uint64_t>(seed) + 1) * 0x9e3779b97f4a7c15U;
    key = (key ^ (key >> 30)) * 0xbf58476d1ce4e5b9U;
    key = (key ^ (key >> 27)) * 0x94d049bb133111ebU;
    key ^= key >> 31;
    keys_ = {static_cast<uint32_t>(key), static_cast<uint32_t>(key >> 32)};
  }

  /// An odd number below 2^31, for scalars and vectors. Times `kUnit`, it is uniform in (0, 1].
  template <class Word>
  FERRULE_INLINE Word bits(Word token) const {
    return mixed(mixed(token ^ keys_[0]) + keys_[1]) >> 1 | 1U;
  }
  static constexpr float kUnit = 0x1p-31F;

  /// -ln(1 - uniform), which is no less than `uniform`. The series keeps the digits of the short times that win.
  template <class Math>
  static FERRULE_INLINE float waiting_time(const Math& math, float uniform) {
    if (uniform < 0.03F) return uniform * (1 + uniform * (0.5F + uniform * (1.0F / 3 + uniform / 4)));
    return -math.log2(1 - uniform) / kLog2E;
  }

 private:
  /// MurmurHash3's finaliser.
  template <class Word>
  static FERRULE_INLINE Word mixed(Word word) {
    word = (word ^ (word >> 16)) * 0x85ebca6bU;
    word = (word ^ (word >> 13)) * 0xc2b2ae35U;
    return word ^ (word >> 16);
  }

  Array<uint32_t, 2> keys_;
};

/// The least score from `low` up for which the scores above it weigh less than `limit`. The best one always stays.
template <class Row>
FERRULE_INLINE float find_floor(const Row& row, bool by_probability, float limit, float low, float high) {
  while (low < high) {
    const float middle = low / 2 + high / 2;
    const Tally tally = row.tally(middle > low ? middle : high, by_probability);
    if (tally.weight < limit) {
      high = tally.greatest_below;
    } else {
      low = tally.least;
    }
  }
  return low;
}

/// A `Row` has `find_best()`, which comes first, `tally(pivot, by_probability)` and `race(floor, noise)`.
template <class Row>
FERRULE_INLINE int32_t choose_token(const SampleArgs& args, Row& row, int64_t index) {
  // No waiting time is short enough for a token that is 2^-64 as likely as the best.
  constexpr float kLeastExponent = -64;
  const Best best = row.find_best();
  if (magnitude_bits(best.score) >= 0x7f800000U) return kNoToken;
  if (!args.is_random) return best.token;
  float floor = max_of(best.score + kLeastExponent / args.scale, bit_cast<float>(0xff7fffffU));
  if (args.top_k > 0) floor = find_floor(row, false, args.top_k, floor, best.score);
  if (args.top_p < 1) floor = find_floor(row, true, args.top_p * row.tally(floor, true).weight, floor, best.score);
  return row.race(max_of(floor, best.score + args.min_exponent / args.scale), Noise(args.seeds[index]));
}

}  // namespace ferrule
