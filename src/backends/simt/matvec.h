// A few tokens times block-quantised weights, at the speed of memory and in one launch.
//
// A thread rounds one slice of each token to int8 and keeps it in registers. Its sub-group then streams that segment
// of the work-group's rows through a ring of local buffers, with no barrier between sub-groups until the final sum.
#pragma once

#include "backends/simt/floats.h"
#include "backends/simt/staging.h"
#include "kernel/int8_activations.h"

namespace ferrule::simt {

/// A slice of a token. A misaligned one is shifted in by a loop: slower than 32 loads written out, but far less code.
template <class Simt>
FERRULE_INLINE Array<float, kSliceSize> load_slice(const Simt& simt, const uint8_t* token, DType dtype, int first) {
  Array<float, kSliceSize> values{};
  if (is_aligned(token)) {
    on_float_type(dtype, [&]<class T>(T) FERRULE_INLINE_LAMBDA {
      values = Stored<T, kSliceSize>::load(simt, reinterpret_cast<const T*>(token) + first).values();
    });
    return values;
  }
  FERRULE_NO_UNROLL
  for (int next = first; next < first + kSliceSize; ++next) {
    FERRULE_UNROLL
    for (int i = 0; i + 1 < kSliceSize; ++i) values[i] = values[i + 1];
    values[kSliceSize - 1] = load_float(token, dtype, next);
  }
  return values;
}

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

/// items[index], with no run-time index into registers.
template <class T, int kCount>
FERRULE_INLINE T pick(const T (&items)[kCount], int index) {
  T picked = items[0];
  FERRULE_UNROLL
  for (int i = 1; i < kCount; ++i) picked = i == index ? items[i] : picked;
  return picked;
}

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
  static constexpr int kCoreThreads = kTokens == 1 ? Tuning::kCoreThreads : kMaxThreads;
  static constexpr bool kStartsEarly = true;
  static constexpr bool kWantsRegisters = true;
  static constexpr int kStepRows = Tuning::kStepRows;
  static constexpr int kStages = Tuning::kStages;
  static constexpr int kStepBytes = kStepRows * Stretch::kLocalBytes;
  static constexpr int kRingBytes = kStages * kStepBytes;
  static constexpr int kCopiers = Simt::kLanes / kStepRows;  // The lanes that copy one row of a step.
  static constexpr int kMaxTeamRows = 128;                   // Bounds the local memory for partial sums.

  // A thread has a few hundred instructions to spend, so the host works out all that it can, in 32 bits.
  const uint8_t* weight;
  int64_t pitch;
  int64_t rows;
  int row_bytes;
  int width;
  bool whole_pieces;
  DType dtype;
  int tokens;
  const uint8_t* x[kTokens];
  uint8_t* out[kTokens];
  int teams;  // A team shares rows, and its sub-groups split them into segments.
  int team_sub_groups;
  int team_reciprocal;  // 2^16 / team_sub_groups, rounded up.
  int team_rows;

  static void launch(const MatmulArgs& args, const Queue& queue, int64_t first_token, int tokens) {
    const Rows& bytes = args.weight.bytes;
    Matvec kernel{bytes.data,
                  bytes.pitches[0],
                  bytes.count,
                  static_cast<int>(bytes.width),
                  static_cast<int>(args.x.width),
                  in_whole_pieces(bytes),
                  args.x.dtype,
                  tokens,
                  {},
                  {},
                  0,
                  0,
                  0,
                  0};
    for (int token = 0; token < tokens; ++token) {
      kernel.x[token] = args.x.row(first_token + token);
      kernel.out[token] = args.out.row(first_token + token);
    }
    const Grid grid = kernel.divide_work(Simt::limits(queue));
    Simt::launch(queue, grid, kernel);
  }

  Grid divide_work(const Limits& limits) {
    constexpr int kRowSumBytes = kTokens * sizeof(float);
    const int fitting = (limits.local_bytes - Stretch::kSlackBytes) / (kRingBytes + kMaxTeamRows * kRowSumBytes);
    const int most_sub_groups = min_of(min_of(kMaxThreads, limits.max_threads) / Simt::kLanes, fitting);
    const int64_t segments = Stretch::count(width);
    team_sub_groups = static_cast<int>(ceil_div(segments, ceil_div(segments, most_sub_groups)));
    team_reciprocal = ceil_div(1 << 16, team_sub_groups);
    teams = max_of(min_of(kUsualThreads / Simt::kLanes, most_sub_groups) / team_sub_groups, 1);
    const int sub_groups = teams * team_sub_groups;

    // As many work-groups as run at once, where the rows allow: each must round the tokens for itself.
    const int core_groups = max_of(min_of(kCoreThreads / Simt::kLanes, fitting) / sub_groups, 1);
    const int64_t even_share = ceil_div(rows, int64_t{limits.cores} * core_groups * teams);
    team_rows = static_cast<int>(min_of<int64_t>(round_up(even_share, kStepRows), kMaxTeamRows));
    return {ceil_div(rows, teams * team_rows), sub_groups * Simt::kLanes,
            sub_groups * (kRingBytes + team_rows * kRowSumBytes) + Stretch::kSlackBytes};
  }

  /// A team's rows.
  struct Share {
    const uint8_t* bytes;
    int rows;
    bool may_round_out;
  };

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int team = simt.sub_group() * team_reciprocal >> 16;
    const int member = simt.sub_group() - team * team_sub_groups;
    const int64_t first_row = (simt.group() * teams + team) * team_rows;
    const int64_t rows_left = rows - first_row;
    // In a dense matrix, the bytes around an inner row are the matrix's own.
    const Share share{weight + first_row * pitch, static_cast<int>(min_of<int64_t>(rows_left, team_rows)),
                      whole_pieces || (pitch == row_bytes && first_row > 0 && rows_left > team_rows)};
    if (member == 0 && simt.lane() < min_of(share.rows, Tuning::kPrefetchRows)) {
      simt.prefetch(share.bytes + simt.lane() * pitch, row_bytes);
    }

    const int sums_at = simt.threads() / Simt::kLanes * kRingBytes + Stretch::kSlackBytes;
    float* sums = reinterpret_cast<float*>(simt.local() + sums_at) + simt.sub_group() * team_rows * kTokens;
    FERRULE_NO_UNROLL
    for (int segment = member; segment * Stretch::kBytes < row_bytes; segment += team_sub_groups) {
      add_segment(simt, share, segment, sums, segment == member);
    }
    simt.barrier();

    if (member != 0) return;
    FERRULE_NO_UNROLL
    for (int i = simt.lane(); i < share.rows * kTokens; i += Simt::kLanes) {
      float total = 0.0F;
      for (int part = 0; part < team_sub_groups; ++part) total += sums[part * team_rows * kTokens + i];
      if (i % kTokens < tokens) store_float(pick(out, i % kTokens), dtype, first_row + i / kTokens, total);
    }
  }

  FERRULE_INLINE void add_segment(const Simt& simt, const Share& share, int segment, float* sums, bool is_first) const {
    const int ring_at = simt.sub_group() * kRingBytes;
    const int size = min_of(row_bytes - segment * Stretch::kBytes, Stretch::kBytes);
    const uint8_t* first_bytes = share.bytes + segment * Stretch::kBytes;

    int copied_row = simt.lane() / kCopiers;
    const uint8_t* copied_bytes = first_bytes + copied_row * pitch;
    uint8_t* copy_target = simt.local() + ring_at + copied_row * Stretch::kLocalBytes;
    const auto start_step = [&](int stage_at) FERRULE_INLINE_LAMBDA {
      if (copied_row < share.rows) {
        Stretch::template stage<kCopiers>(simt, simt.lane() % kCopiers, copy_target + stage_at, copied_bytes, size,
                                          share.may_round_out);
      }
      simt.commit_copies();
      copied_row += kStepRows;
      copied_bytes += kStepRows * pitch;
    };

    const int first_value = (segment * Simt::kLanes + simt.lane()) * kSliceSize;
    const bool has_slice = first_value < width;
    simt.await_earlier_kernels();
    FERRULE_NO_UNROLL
    for (int stage_at = 0; stage_at < kRingBytes; stage_at += kStepBytes) start_step(stage_at);
    TokenSlice<Format> slices[kTokens] = {};
    if (has_slice) round_tokens(simt, first_value, slices);

    int stage_at = 0;
    uint32_t address = low_bits(first_bytes);
    FERRULE_NO_UNROLL
    for (int row = 0; row < share.rows; row += kStepRows) {
      simt.template await_copies<kStages - 1>();
      simt.sub_group_barrier();
      // Rows past the last are stale local memory. Their sums are never stored.
      Array<float, kStepRows * kTokens> products{};
      if (has_slice) {
        FERRULE_UNROLL
        for (int i = 0; i < kStepRows; ++i, address += static_cast<uint32_t>(pitch)) {
          multiply(simt, Stretch::block(simt, ring_at + stage_at + i * Stretch::kLocalBytes, address), slices,
                   &products[i * kTokens]);
        }
      }
      simt.sub_group_barrier();
      start_step(stage_at);
      stage_at = stage_at + kStepBytes == kRingBytes ? 0 : stage_at + kStepBytes;

      constexpr int kLanesPerSum = Simt::kLanes / (kStepRows * kTokens);
      const float sum = sum_each_over_lanes<kStepRows * kTokens, Simt::kLanes>(simt, products);
      float& kept = sums[row * kTokens + simt.lane() / kLanesPerSum];
      if (simt.lane() % kLanesPerSum == 0) kept = is_first ? sum : kept + sum;
    }
  }

  FERRULE_INLINE void round_tokens(const Simt& simt, int first_value, TokenSlice<Format>* slices) const {
    if constexpr (kTokens == 1) {
      slices[0].round(simt, load_slice(simt, x[0], dtype, first_value));
    } else {
      // One at a time: unrolled, their values would all be in registers at once.
      FERRULE_NO_UNROLL
      for (int token = 0; token < tokens; ++token) {
        TokenSlice<Format> rounded;
        rounded.round(simt, load_slice(simt, pick(x, token), dtype, first_value));
        FERRULE_UNROLL
        for (int i = 0; i < kTokens; ++i) {
          if (i == token) slices[i] = rounded;
        }
      }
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

/// A few tokens at a time. Passes after the first find much of the matrix in L2.
template <class Simt, class Format>
void matvec(const MatmulArgs& args, const Queue& queue) {
  constexpr int kPassTokens = Simt::MatvecTuning::kPassTokens;
  for (int64_t first = 0; first < args.x.count; first += kPassTokens) {
    const auto tokens = static_cast<int>(min_of<int64_t>(args.x.count - first, kPassTokens));
    (tokens == 1 ? Matvec<Simt, Format, 1>::launch : Matvec<Simt, Format, kPassTokens>::launch)(args, queue, first,
                                                                                                tokens);
  }
}

}  // namespace ferrule::simt
