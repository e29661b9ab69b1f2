// A few tokens times block-quantised weights, at the speed of memory and in one launch.
//
// A thread rounds one slice of each token to int8 and keeps it in registers. Its sub-group then streams that segment
// of the work-group's rows through a ring of local buffers, with no barrier between sub-groups until the final sum.
#pragma once

#include "backends/simt/floats.h"
#include "backends/simt/staging.h"
#include "kernel/int8_activations.h"

namespace ferrule::simt {

/// One slice of one token as int8.
template <class Format>
struct TokenSlice {
  static constexpr int kGroups = kSliceSize / Format::kGroupSize;
  static constexpr int kGroupWords = Format::kGroupSize / 4;

  uint32_t codes[kSliceWords];
  int32_t seeds[kGroups];    // Takes the format's bias off a dot product.
  float code_sums[kGroups];  // What a weight's offset multiplies.
  float scale;

  template <class Simt>
  FERRULE_INLINE void round(const Simt& simt, const Array<float, kSliceSize>& values) {
    uint32_t largest = 0;
    FERRULE_UNROLL
    for (int i = 0; i < kSliceSize; ++i) largest = max_of(largest, magnitude_bits(values[i]));
    const Int8Scale int8 = int8_scale(largest);
    scale = int8.scale;
    const auto code = [&](int i) FERRULE_INLINE_LAMBDA {
      return (bit_cast<uint32_t>(simt.fma(values[i], int8.inverse, kRoundingBias)) & 0xffU) << (8 * (i % 4));
    };
    FERRULE_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      int32_t sum = 0;
      FERRULE_UNROLL
      for (int word = group * kGroupWords; word < (group + 1) * kGroupWords; ++word) {
        codes[word] = code(4 * word) | code(4 * word + 1) | code(4 * word + 2) | code(4 * word + 3);
        sum = simt.dot4(0x01010101U, codes[word], sum);
      }
      seeds[group] = -Format::kCodeBias * sum;
      code_sums[group] = static_cast<float>(sum);
    }
  }
};

/// Sums each of `kCount` values over the sub-group, in fewer shuffles than `kCount` separate sums take.
/// Lane l gets the sum of value l / (kLanes / kCount).
template <int kCount, int kLanes, class Simt>
FERRULE_INLINE float sum_each_over_lanes(const Simt& simt, const Array<float, kCount>& values) {
  if constexpr (kCount == 1) {
    return sum_over_lanes(simt, values[0], kLanes);
  } else {
    const bool upper = (simt.lane() & (kLanes / 2)) != 0;
    Array<float, kCount / 2> kept;
    FERRULE_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      const float low = values[i];
      const float high = values[i + kCount / 2];
      kept[i] = (upper ? high : low) + simt.shuffle_xor(upper ? low : high, kLanes / 2);
    }
    return sum_each_over_lanes<kCount / 2, kLanes / 2>(simt, kept);
  }
}

template <class Simt, class Format, int kTokens, class Tuning = typename Simt::MatvecTuning>
struct Matvec {
  using Stretch = Segment<Simt, Format>;
  static constexpr int kMaxThreads = 512;
  static constexpr int kStepRows = Tuning::kStepRows;
  static constexpr int kStages = Tuning::kStages;
  static constexpr int kRingBytes = kStages * kStepRows * Stretch::kLocalBytes;
  static constexpr int kMaxTeamRows = 64;  // Bounds the local memory for partial sums.
  static constexpr int kMaxSumBytes = kMaxTeamRows * kTokens * sizeof(float);

  MatmulArgs args;
  int64_t first_token;
  int tokens;
  int team_sub_groups;  // A team shares rows, and splits them into segments.
  int team_rows;
  int group_rows;

  static void launch(const MatmulArgs& args, const Queue& queue, int64_t first_token, int tokens) {
    const Limits limits = Simt::limits(queue);
    const int most_sub_groups = min_of(min_of(kMaxThreads, limits.max_threads) / Simt::kLanes,
                                       (limits.local_bytes - Stretch::kSlackBytes) / (kRingBytes + kMaxSumBytes));
    const int64_t segments = Stretch::count(args.x.width);
    const auto team_sub_groups = static_cast<int>(ceil_div(segments, ceil_div(segments, most_sub_groups)));
    const int teams = max_of(min_of(kUsualThreads / Simt::kLanes, most_sub_groups) / team_sub_groups, 1);
    const int sub_groups = teams * team_sub_groups;

    // As many work-groups as run at once, where the rows allow: each must round the tokens for itself.
    const int resident = min_of(Tuning::kCoreThreads / Simt::kLanes, limits.local_bytes / (kRingBytes + kMaxSumBytes));
    const int64_t all_teams = int64_t{limits.cores} * max_of(resident / sub_groups, 1) * teams;
    const auto team_rows =
        static_cast<int>(min_of<int64_t>(round_up(ceil_div(args.out.width, all_teams), kStepRows), kMaxTeamRows));
    const int local_bytes =
        sub_groups * (kRingBytes + team_rows * kTokens * static_cast<int>(sizeof(float))) + Stretch::kSlackBytes;
    Simt::launch(queue, {ceil_div(args.out.width, teams * team_rows), sub_groups * Simt::kLanes, local_bytes},
                 Matvec{args, first_token, tokens, team_sub_groups, team_rows, teams * team_rows});
  }

  /// Starts the first rows on their way to L2 while the kernel before this one drains.
  FERRULE_INLINE void prefetch(const Simt& simt) const {
    constexpr int kLine = 128;
    const Place place = place_of(simt);
    const int64_t at = place.first_segment * int64_t{Stretch::kBytes} + simt.lane() % kCopiers * kLine;
    const int64_t end = min_of<int64_t>((place.first_segment + 1) * int64_t{Stretch::kBytes}, args.weight.bytes.width);
    for (int row = simt.lane() / kCopiers; row < min_of(place.rows, Tuning::kPrefetchRows); row += kStepRows) {
      for (int64_t line = at; line < end; line += kCopiers * kLine)
        simt.prefetch(row_bytes(place.first_row + row) + line);
    }
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const Place place = place_of(simt);
    const int sub_groups = simt.threads() / Simt::kLanes;
    auto* all_sums = reinterpret_cast<float*>(simt.local() + sub_groups * kRingBytes + Stretch::kSlackBytes);
    float* sums = all_sums + simt.sub_group() * team_rows * kTokens;
    for (int i = simt.lane(); i < team_rows * kTokens; i += Simt::kLanes) sums[i] = 0.0F;
    for (int64_t segment = place.first_segment; segment < Stretch::count(args.x.width); segment += team_sub_groups) {
      add_segment(simt, place, segment, sums);
    }
    simt.barrier();

    for (int i = simt.thread(); i < group_rows * tokens; i += simt.threads()) {
      const int token = i / group_rows;
      const int row = i - token * group_rows;
      const int team = row / team_rows;
      const float* parts = all_sums + (team * team_sub_groups * team_rows + row - team * team_rows) * kTokens + token;
      float total = 0.0F;
      for (int part = 0; part < team_sub_groups; ++part) total += parts[part * team_rows * kTokens];
      const int64_t column = simt.group() * group_rows + row;
      if (column < args.out.width) store_float(args.out.row(first_token + token), args.out.dtype, column, total);
    }
  }

  // Each row of a step is copied by its own share of the lanes.
  static constexpr int kCopiers = Simt::kLanes / kStepRows;

  struct Place {
    int first_segment;
    int64_t first_row;
    int rows;
  };

  FERRULE_INLINE Place place_of(const Simt& simt) const {
    const int team = simt.sub_group() / team_sub_groups;
    const int64_t first_row = simt.group() * group_rows + int64_t{team} * team_rows;
    const int64_t rows = max_of<int64_t>(min_of<int64_t>(args.out.width - first_row, team_rows), 0);
    return {simt.sub_group() - team * team_sub_groups, first_row, static_cast<int>(rows)};
  }

  FERRULE_INLINE const uint8_t* row_bytes(int64_t row) const {
    return args.weight.bytes.data + row * args.weight.bytes.pitches[0];
  }

  FERRULE_INLINE void add_segment(const Simt& simt, const Place& place, int64_t segment, float* sums) const {
    const Rows& weight = args.weight.bytes;
    const int64_t offset = segment * Stretch::kBytes;
    const auto size = static_cast<int>(min_of<int64_t>(weight.width - offset, Stretch::kBytes));
    uint8_t* ring = simt.local() + simt.sub_group() * kRingBytes;
    const auto buffer = [&](int row) FERRULE_INLINE_LAMBDA {
      return ring + static_cast<unsigned>(row) % (kStages * kStepRows) * Stretch::kLocalBytes;
    };
    const auto start_step = [&](int first_row) FERRULE_INLINE_LAMBDA {
      const int row = first_row + simt.lane() / kCopiers;
      if (row < place.rows) {
        // In a dense matrix, the bytes around an inner row are the matrix's own.
        const int64_t index = place.first_row + row;
        const int margin = weight.pitches[0] == weight.width && index > 0 && index + 1 < weight.count ? 16 : 0;
        Stretch::template stage<kCopiers>(simt, simt.lane() % kCopiers, buffer(row), row_bytes(index) + offset, size,
                                          offset + margin, weight.width - offset - size + margin);
      }
      simt.commit_copies();
    };

    FERRULE_UNROLL
    for (int stage = 0; stage < kStages; ++stage) start_step(stage * kStepRows);

    const int64_t first_value = (segment * Simt::kLanes + simt.lane()) * kSliceSize;
    const bool has_slice = first_value < args.x.width;
    TokenSlice<Format> slices[kTokens] = {};
    FERRULE_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      if (!has_slice || token >= tokens) continue;
      slices[token].round(simt,
                          load_floats<kSliceSize>(simt, args.x.row(first_token + token), args.x.dtype, first_value));
    }

    for (int first_row = 0; first_row < place.rows; first_row += kStepRows) {
      simt.template await_copies<kStages - 1>();
      simt.sub_group_barrier();
      // Rows past the last are stale local memory. Their sums are never stored.
      Array<float, kStepRows * kTokens> products{};
      if (has_slice) {
        FERRULE_UNROLL
        for (int i = 0; i < kStepRows; ++i) {
          const uint8_t* bytes = row_bytes(place.first_row + first_row + i) + offset;
          multiply(simt, Stretch::block(simt, buffer(first_row) + i * Stretch::kLocalBytes, bytes), slices,
                   &products[i * kTokens]);
        }
      }
      simt.sub_group_barrier();
      start_step(first_row + kStages * kStepRows);

      constexpr int kLanesPerSum = Simt::kLanes / (kStepRows * kTokens);
      const float sum = sum_each_over_lanes<kStepRows * kTokens, Simt::kLanes>(simt, products);
      if (simt.lane() % kLanesPerSum == 0) sums[first_row * kTokens + simt.lane() / kLanesPerSum] += sum;
    }
  }

  static FERRULE_INLINE void multiply(const Simt& simt, const LocalBlock<Simt, Format>& block,
                                      const TokenSlice<Format>* slices, float* products) {
    using Token = TokenSlice<Format>;
    const int slice = simt.lane() % Format::kSlices;
    const auto codes = Format::codes(block, slice);
    FERRULE_UNROLL
    for (int group = 0; group < Token::kGroups; ++group) {
      const auto scaling = Format::scaling(block, slice * Token::kGroups + group);
      FERRULE_UNROLL
      for (int token = 0; token < kTokens; ++token) {
        int32_t dot = slices[token].seeds[group];
        FERRULE_UNROLL
        for (int i = group * Token::kGroupWords; i < (group + 1) * Token::kGroupWords; ++i) {
          dot = simt.dot4(codes[i], slices[token].codes[i], dot);
        }
        // The token's scale comes last: it may be huge, and then only a huge result overflows.
        float product = static_cast<float>(dot) * scaling.scale;
        if constexpr (Format::kHasOffset) product = simt.fma(scaling.offset, slices[token].code_sums[group], product);
        products[token] = simt.fma(product, slices[token].scale, products[token]);
      }
    }
  }
};

/// Four tokens at a time. Passes after the first find much of the matrix in L2.
template <class Simt, class Format>
void matvec(const MatmulArgs& args, const Queue& queue) {
  constexpr int kPassTokens = 4;
  for (int64_t first = 0; first < args.x.count; first += kPassTokens) {
    const auto tokens = static_cast<int>(min_of<int64_t>(args.x.count - first, kPassTokens));
    (tokens == 1 ? Matvec<Simt, Format, 1>::launch : Matvec<Simt, Format, kPassTokens>::launch)(args, queue, first,
                                                                                                tokens);
  }
}

}  // namespace ferrule::simt
