// The second kernel of delta_chunks.h on XMX: carries the state from chunk to chunk. It works on the transposed state,
// so that each lane has one value channel, and a product's result is the next product's operand where it is.
//
// Tile: 16 value channels of one head's state, which stay in the accumulators of one sub-group (warp).
//
// Pipeline: a chunk's operands go from global memory straight into registers, by 2D block loads, while the next chunk
// is prefetched. There is no local (shared) memory and no barrier.
#pragma once

#include <numeric>

#include "backends/simt/deltanet/delta_chunks.h"
#include "backends/sycl/primitives/xmx2d.h"

namespace ferrule::intel {

template <class Xmx>
struct Xmx2dScan : simt::DeltaChunks {
  static constexpr bool kNeedsRegisters = true;
  static constexpr int kStateFragments = kMaxKeySize / kFragmentRows;
  static constexpr int kTokenFragments = kTokens / kFragmentRows;
  using State = Array<Sums, kStateFragments>;
  using PerToken = Array<Sums, kTokenFragments>;

  struct Pitches {
    int q, k, v, out;

    explicit Pitches(const DeltaRuleArgs& args)
        : q(Surface::token_pitch(args.q, args.heads / args.heads_a_key)),
          k(Surface::token_pitch(args.k, args.heads / args.heads_a_key)),
          v(Surface::token_pitch(args.v, args.heads)),
          out(Surface::token_pitch(args.out, args.heads)) {}
  };

  Pitches pitches;

  static bool suits(const DeltaRuleArgs& args, const Queue& queue) {
    if (!suit(args, queue) || args.q.dtype != DType::kBFloat16 || args.key_size() % kLineValues != 0) return false;
    const Pitches pitches(args);
    return pitches.q > 0 && pitches.k > 0 && pitches.v > 0 && pitches.out > 0 && args.state.aligned_to(16);
  }

  static void launch(const DeltaChunks& chunks, const Queue& queue) {
    const DeltaRuleArgs& args = chunks.args;
    const int strips = args.value_size() / kFragmentSide;
    const int sub_groups = std::gcd(strips, kSubGroups);  // Of one head, so they load the same keys.
    Xmx::launch(queue, {args.pool.runs.count * args.heads * (strips / sub_groups), sub_groups * Xmx::kLanes},
                Xmx2dScan{chunks, Pitches(args)});
  }

  FERRULE_INLINE void operator()(const Xmx& xmx) const {
    const int strips = args.value_size() / kFragmentSide;
    const int64_t number = xmx.group() * (xmx.threads() / Xmx::kLanes) + xmx.sub_group();
    const int64_t index = divide(number, args.heads * strips);
    const auto place = static_cast<int>(number - index * args.heads * strips);
    const Strip strip{args.pool.sequence(index), place / strips, place % strips * kFragmentSide,
                      args.pool.runs.first_block(index, kTokens)};
    if (!takes(strip.sequence)) return;

    uint8_t* stored = args.state_row(strip.sequence.slot, strip.head, strip.channel + xmx.lane());
    State state{};
    if (strip.sequence.has_state) {
      for_each_stored(stored,
                      [&]<class T>(int i, T* values) FERRULE_INLINE_LAMBDA { state[i] = load_column(xmx, values); });
    }
    const int chunks = ceil_div(strip.sequence.length(), kTokens);
    FERRULE_NO_UNROLL
    for (int chunk = 0; chunk < chunks; ++chunk) {
      if (chunk + 1 < chunks) prefetch(xmx, chunk_of(strip, chunk + 1), strip.channel);
      advance(xmx, chunk_of(strip, chunk), strip.channel, state);
    }
    for_each_stored(stored,
                    [&]<class T>(int i, T* values) FERRULE_INLINE_LAMBDA { store_column(xmx, values, state[i]); });
  }

 private:
  struct Strip {
    Sequence sequence;
    int head;
    int channel;
    int64_t first_block;
  };

  /// Each has a row for each token. Past the sequence's end, tokens read as zeros, and have no results.
  struct Chunk {
    Surface keys, queries, values, out, solved;
  };

  /// Calls `visit(fragment's number, its place in the lane's row of the state)`.
  template <class Visit>
  FERRULE_INLINE void for_each_stored(uint8_t* row, const Visit& visit) const {
    on_float_type(args.state.dtype, [&]<class T>(T) FERRULE_INLINE_LAMBDA {
      FERRULE_UNROLL_FRAGMENTS
      for (int i = 0; i < kStateFragments; ++i) {
        if (i * kFragmentRows < args.key_size()) visit(i, reinterpret_cast<T*>(row) + i * kFragmentRows);
      }
    });
  }

  FERRULE_INLINE Chunk chunk_of(const Strip& strip, int index) const {
    const int first = strip.sequence.begin + index * kTokens;
    const int tokens = min_of(strip.sequence.end - first, int{kTokens});
    const int key_bytes = 2 * args.key_size();
    const int64_t key_row = args.key_row(first, strip.head);
    const int64_t value_row = args.value_row(first, strip.head);
    Chunk chunk{{args.k.row(key_row), key_bytes, tokens, pitches.k},
                {args.q.row(key_row), key_bytes, tokens, pitches.q},
                {args.v.row(value_row), 2 * args.value_size(), tokens, pitches.v},
                {args.out.row(value_row), 2 * args.value_size(), tokens, pitches.out},
                {solved_of(strip.first_block + index, strip.head), 2 * solved_pitch(), kTokens, 2 * solved_pitch()}};
    if (args.gates_channels()) {
      const BFloat16* decayed = decayed_of(strip.first_block + index, strip.head);
      chunk.keys = {decayed, key_bytes, tokens, key_bytes};
      chunk.queries = {decayed + kTokens * args.key_size(), key_bytes, tokens, key_bytes};
    }
    return chunk;
  }

  FERRULE_INLINE void prefetch(const Xmx& xmx, const Chunk& chunk, int channel) const {
    xmx.template prefetch_block<kTokens>(chunk.values, 0, channel / kLineValues * kLineValues);
    FERRULE_NO_UNROLL
    for (int at = xmx.sub_group() * kLineValues; at < solved_pitch(); at += xmx.threads() / Xmx::kLanes * kLineValues) {
      xmx.template prefetch_block<kTokens>(chunk.keys, 0, at);
      xmx.template prefetch_block<kTokens>(chunk.queries, 0, at);
      xmx.template prefetch_block<kTokens>(chunk.solved, 0, at);
    }
  }

  /// Each lane loads the `Factors` of two tokens, and lends them to the others.
  struct LaneFactors {
    Array<Array<float, 4>, kTokens / kFragmentSide> own;

    FERRULE_INLINE float of(const Xmx& xmx, int token, int which) const {
      return from_lane(xmx, own[token / kFragmentSide][which], token % kFragmentSide);
    }

    FERRULE_INLINE void scale_tokens(const Xmx& xmx, PerToken& sums, int which) const {
      FERRULE_UNROLL_FRAGMENTS
      for (int t = 0; t < kTokens; ++t) sums[t / kFragmentRows][t % kFragmentRows] *= of(xmx, t, which);
    }
  };

  FERRULE_INLINE void advance(const Xmx& xmx, const Chunk& chunk, int channel, State& state) const {
    constexpr int kOfKey = offsetof(Factors, of_key) / sizeof(float);
    constexpr int kOfQuery = offsetof(Factors, of_query) / sizeof(float);
    constexpr int kOfState = offsetof(Factors, of_state) / sizeof(float);
    LaneFactors factors;
    FERRULE_UNROLL_FRAGMENTS
    for (int i = 0; i < kTokens / kFragmentSide; ++i) {
      const BFloat16* next_row =
          static_cast<const BFloat16*>(chunk.solved.base) + (i * kFragmentSide + xmx.lane() + 1) * solved_pitch();
      factors.own[i] = bit_cast<Array<float, 4>>(xmx.load16(next_row - simt::kPack));
    }

    PerToken sums = times_state(xmx, chunk.keys, state);
    if (!args.gates_channels()) factors.scale_tokens(xmx, sums, kOfKey);
    const auto values = xmx.template load<kTokens, 1>(chunk.values, 0, channel);
    FERRULE_UNROLL_FRAGMENTS
    for (int i = 0; i < kTokenFragments; ++i)
      sums[i] = __builtin_bit_cast(Sums, __builtin_convertvector(values[i], Right) << 16) - sums[i];
    const Array<Right, 2> residuals{as_right<BFloat16>(xmx, sums[0], sums[1]),
                                    as_right<BFloat16>(xmx, sums[2], sums[3])};

    sums = times_state(xmx, chunk.queries, state);
    if (!args.gates_channels()) factors.scale_tokens(xmx, sums, kOfQuery);
    FERRULE_UNROLL_FRAGMENTS
    for (int i = 0; i < kTokenFragments; i += 2)
      add_residuals(xmx, chunk, args.key_size() + i * kFragmentRows, residuals, &sums[i]);
    FERRULE_UNROLL_FRAGMENTS
    for (int i = 0; i < kTokenFragments; ++i)
      xmx.store(chunk.out, i * kFragmentRows, channel, xmx.template round<BFloat16>(sums[i]));

    // One decay for the whole state is a special case of KDA's.
    const float decay = factors.own[0][kOfState];
    if (!args.gates_channels()) factors.own[0] = factors.own[1] = simt::filled<4>(decay);
    FERRULE_UNROLL_FRAGMENTS
    for (int i = 0; i < kStateFragments; i += 2) {
      if (i * kFragmentRows >= args.key_size()) continue;
      FERRULE_UNROLL_FRAGMENTS
      for (int row = i * kFragmentRows; row < (i + 2) * kFragmentRows; ++row)
        state[row / kFragmentRows][row % kFragmentRows] *= factors.of(xmx, row / 4, row % 4);
      add_residuals(xmx, chunk, i * kFragmentRows, residuals, &state[i]);
    }
  }

  FERRULE_INLINE PerToken times_state(const Xmx& xmx, const Surface& vectors, const State& state) const {
    PerToken sums{};
    FERRULE_UNROLL_FRAGMENTS
    for (int i = 0; i < kStateFragments; i += 2) {
      if (i * kFragmentRows >= args.key_size()) continue;
      const Right right = as_right<BFloat16>(xmx, state[i], state[i + 1]);
      const auto left = xmx.template load<kTokens, 1>(vectors, 0, i * kFragmentRows);
      FERRULE_UNROLL_FRAGMENTS
      for (int t = 0; t < kTokenFragments; ++t) sums[t] = xmx.template mad<BFloat16>(left[t], right, sums[t]);
    }
    return sums;
  }

  /// Adds the product of 16 columns of [W | M], transposed, with the residuals, to two fragments.
  static FERRULE_INLINE void add_residuals(const Xmx& xmx, const Chunk& chunk, int column,
                                           const Array<Right, 2>& residuals, Sums* sums) {
    FERRULE_UNROLL_FRAGMENTS
    for (int part = 0; part < 2; ++part) {
      const auto left = load_transposed_left(xmx, chunk.solved, part * kFragmentSide, column);
      FERRULE_UNROLL_FRAGMENTS
      for (int half = 0; half < 2; ++half)
        sums[half] = xmx.template mad<BFloat16>(left[half], residuals[part], sums[half]);
    }
  }
};

}  // namespace ferrule::intel
