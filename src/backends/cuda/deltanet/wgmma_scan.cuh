// `ScanChunks` of delta_chunks.h on Hopper, with `wgmma`.
//
// Tile: a strip of 64 rows of one head's state, by 128 key channels, by a chunk of 32 tokens. A consumer warp group
// keeps the strip in its accumulators, which become the next chunk's A operand without leaving the registers.
//
// Pipeline: five stages of shared memory. In a producer warp group, one thread fetches the chunks with TMA, and one
// warp for each strip writes the results.
#pragma once

#include <stdexcept>

#include "backends/cuda/primitives/wgmma.cuh"
#include "backends/simt/deltanet/delta_chunks.h"

namespace ferrule::cuda {

struct WgmmaScan : simt::DeltaChunks {
  static constexpr int kRows = 64;
  static constexpr int kMaxStrips = 2;
  static constexpr int kStages = 5;
  static constexpr int kMaxThreads = (kMaxStrips + 1) * kWarpGroup;
  static constexpr int kCoreThreads = kMaxThreads;
  static constexpr bool kDependentLaunch = true;
  using Tile = SwizzledTile<kTokens>;
  using Atom = uint8_t[Tile::kAtomBytes];
  using State = Array<float, kMaxKeySize / 2>;
  using TokenAccumulators = Array<float, kTokens / 2>;
  using TokenPairs = Array<Words4, kTokens / 16>;

  struct Stage {
    Atom keys[2];
    Atom queries[2];
    Atom solved[3];
    Atom values[kMaxStrips];  // The results overwrite them.
  };

  struct SharedStorage {
    Stage stages[kStages];
    Mbarrier full[kStages];
    Mbarrier done[kStages];
    Mbarrier empty[kStages];
  };

  struct Place {
    Sequence sequence;
    int first_block;
    int head;
    int key_head;
    int first_strip;
  };

  TensorMap keys;
  TensorMap queries;
  TensorMap values;
  TensorMap solved_rows;
  int64_t out_pitch;  // From token to token.
  int strips;         // In a block. Two share their keys, but one alone ends a long sequence sooner.

  static bool suits(const DeltaRuleArgs& args, const Queue& queue) {
    const int key_heads = args.heads / args.heads_a_key;
    return suit(args, queue) && args.q.dtype == DType::kBFloat16 && args.key_size() == kMaxKeySize &&
           args.value_size() % kRows == 0 && args.out.aligned_to(16) && args.state.aligned_to(16) &&
           DeltaChunks{args, nullptr}.count() * kTokens <= INT32_MAX && has_wgmma_code(queue) &&
           map_heads(args.k, key_heads, kTokens, queue) && map_heads(args.q, key_heads, kTokens, queue) &&
           map_heads(args.v, args.heads, kTokens, queue);
  }

  static void launch(const DeltaChunks& chunks, const Queue& queue) {
    const DeltaRuleArgs& args = chunks.args;
    const auto map = [&](const Rows& rows, int heads) {
      if (const auto described = map_heads(rows, heads, kTokens, queue)) return *described;
      throw std::runtime_error("the driver refused to describe the chunks");
    };
    const int key_heads = args.heads / args.heads_a_key;
    const Rows solved = Rows::dense(chunks.solved, DType::kBFloat16, chunks.count() * kTokens, chunks.solved_pitch());
    const int64_t all_strips = args.pool.runs.count * args.heads * (args.value_size() / kRows);
    const bool pairs = all_strips > Simt::limits(queue).cores && args.value_size() % (kMaxStrips * kRows) == 0;
    const int strips = pairs ? kMaxStrips : 1;
    Simt::launch(queue, {all_strips / strips, (strips + 1) * kWarpGroup, sizeof(SharedStorage)},
                 WgmmaScan{chunks, map(args.k, key_heads), map(args.q, key_heads), map(args.v, args.heads),
                           map(solved, 1), args.out.row(args.heads) - args.out.data, strips});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    if (const int stage = Simt::thread(); stage < kStages) {
      shared().full[stage].reset();
      shared().done[stage].reset(strips * kWarpGroup);
      shared().empty[stage].reset(strips * Simt::kLanes);
    }
    Simt::barrier();
    const int head_groups = args.value_size() / (strips * kRows);
    const int64_t index = divide(simt.group(), args.heads * head_groups);
    const auto number = static_cast<int>(simt.group() - index * args.heads * head_groups);
    const int head = number / head_groups;
    Simt::await_earlier_kernels();
    const Place place{args.pool.sequence(index), static_cast<int>(args.pool.runs.first_block(index, kTokens)), head,
                      head / args.heads_a_key, number % head_groups * strips};
    if (!takes(place.sequence)) return;
    if (const int role = warp_group(); role < strips) {
      set_registers<224>();
      scan(place, role);
    } else {
      set_registers<56>();
      if (warp() < strips) {
        write(place, warp());
      } else if (Simt::thread() % kWarpGroup == kMaxStrips * Simt::kLanes) {
        feed(place);
      }
    }
  }

 private:
  static FERRULE_INLINE SharedStorage& shared() { return *reinterpret_cast<SharedStorage*>(aligned_shared()); }
  static FERRULE_INLINE int warp() { return Simt::sub_group() % 4; }

  FERRULE_INLINE void feed(const Place& place) const {
    int solved_row = (place.first_block * args.heads + place.head) * kTokens;
    RingPlace ring;
    FERRULE_NO_UNROLL
    for (int first = place.sequence.begin; first < place.sequence.end; first += kTokens, ring.advance(kStages)) {
      Stage& stage = shared().stages[ring.stage];
      Mbarrier& full = shared().full[ring.stage];
      const auto fetch = [&](Atom* atoms, int count, const TensorMap& map, int first_atom, int row, int head) {
        FERRULE_UNROLL
        for (int i = 0; i < count; ++i) full.copy_box(atoms[i], map, (first_atom + i) * kAtomRowBytes, row, head);
      };
      shared().empty[ring.stage].await(ring.parity ^ 1);
      full.expect(static_cast<int>(sizeof(Stage)) - (kMaxStrips - strips) * Tile::kAtomBytes);
      fetch(stage.keys, 2, keys, 0, first, place.key_head);
      fetch(stage.queries, 2, queries, 0, first, place.key_head);
      fetch(stage.solved, 3, solved_rows, 0, solved_row, 0);
      fetch(stage.values, 1, values, place.first_strip, first, place.head);
      if (strips > 1) fetch(stage.values + 1, 1, values, place.first_strip + 1, first, place.head);
      solved_row += args.heads * kTokens;
    }
  }

  FERRULE_INLINE void write(const Place& place, int strip) const {
    constexpr int kRowLanes = kAtomRowBytes / 16;
    constexpr int kPassTokens = Simt::kLanes / kRowLanes;
    const int token = Simt::lane() / kRowLanes;
    const int piece = Simt::lane() % kRowLanes;
    uint8_t* out = args.out.row(args.value_row(place.sequence.begin + token, place.head)) +
                   (place.first_strip + strip) * kAtomRowBytes + 16 * piece;
    RingPlace ring;
    FERRULE_NO_UNROLL
    for (int left = place.sequence.length(); left > 0; left -= kTokens, ring.advance(kStages)) {
      shared().done[ring.stage].await(ring.parity);
      const uint8_t* results = shared().stages[ring.stage].values[strip];
      simt::Bytes16 pieces[kTokens / kPassTokens];
      FERRULE_UNROLL
      for (int at = 0; at < kTokens; at += kPassTokens)
        pieces[at / kPassTokens] = Simt::load16(results + swizzled(token + at, piece));
      FERRULE_UNROLL
      for (int at = 0; at < kTokens; at += kPassTokens, out += kPassTokens * out_pitch) {
        if (token + at < left) Simt::store16(out, pieces[at / kPassTokens]);
      }
      publish_writes();
      shared().empty[ring.stage].arrive();
    }
  }

  /// Calls `visit(pair, i)` with the place in the state pool of the lane's accumulators i and i + 1.
  template <class Visit>
  FERRULE_INLINE void for_each_pair(const Place& place, int strip, const Visit& visit) const {
    const int row = (place.first_strip + strip) * kRows + 16 * warp() + Simt::lane() / 4;
    uint8_t* rows[] = {args.state_row(place.sequence.slot, place.head, row),
                       args.state_row(place.sequence.slot, place.head, row + 8)};
    on_float_type(args.state.dtype, [&]<class T>(T) FERRULE_INLINE_LAMBDA {
      struct alignas(2 * sizeof(T)) Pair {
        T first;
        T second;
      };
      FERRULE_UNROLL
      for (int i = 0; i < kMaxKeySize / 2; i += 2)
        visit(reinterpret_cast<Pair*>(rows[i / 2 % 2])[i / 4 * 4 + Simt::lane() % 4], i);
    });
  }

  /// The lane's row for `load_matrices` of 16 tokens by the warp's 16 values.
  static FERRULE_INLINE int matrix_row(int step) {
    return swizzled(16 * step + Simt::lane() / 16 * 8 + Simt::lane() % 8, 2 * warp() + Simt::lane() / 8 % 2);
  }

  /// The token of the lane's accumulator i.
  static FERRULE_INLINE int token_of(int i) { return i / 4 * 8 + Simt::lane() % 4 * 2 + i % 2; }

  template <int kSteps>
  static FERRULE_INLINE void multiply_state(TokenAccumulators& sums, const Array<Words4, kSteps>& state,
                                            const Atom* vectors) {
    const Tile tile(*vectors);
    start_scores<BFloat16, false>(sums, state[0], tile.channels(0));
    FERRULE_UNROLL
    for (int step = 1; step < kSteps; ++step) start_scores<BFloat16, true>(sums, state[step], tile.channels(step));
    wgmma_commit();
  }

  template <class Accumulators>
  static FERRULE_INLINE void add_residuals(Accumulators& sums, const TokenPairs& residuals, const Atom* solved) {
    wgmma_fence();
    FERRULE_UNROLL
    for (int step = 0; step < kTokens / 16; ++step)
      start_values<BFloat16>(sums, residuals[step], Tile(*solved).rows(step));
    wgmma_commit();
  }

  /// Tokens from `count` on belong to another sequence, and their weight of 0 would not stop a NaN.
  static FERRULE_INLINE TokenPairs residuals_of(const TokenPairs& values, const TokenAccumulators& recalled,
                                                const TokenAccumulators& factors, int count) {
    TokenAccumulators residuals;
    FERRULE_UNROLL
    for (int i = 0; i < kTokens / 2; ++i) {
      const float value = simt::Stored<BFloat16, 8>{values[i / 8]}[i % 8];
      residuals[i] = Simt::fma(recalled[i], -factors[i], value);
    }
    if (count < kTokens) [[unlikely]] {
      FERRULE_UNROLL
      for (int i = 0; i < kTokens / 2; ++i) residuals[i] = token_of(i) < count ? residuals[i] : 0.0F;
    }
    return as_operands<BFloat16>(residuals);
  }

  /// Advances the state by one chunk. `meanwhile` runs during the last wgmmas.
  template <class Work>
  static FERRULE_INLINE void advance(State& state, Stage& stage, int strip, int count, const Work& meanwhile) {
    auto rounded = as_operands<BFloat16>(state);
    TokenAccumulators recalled;
    TokenAccumulators results;
    pin(rounded);
    wgmma_fence();
    multiply_state(recalled, rounded, stage.keys);
    multiply_state(results, rounded, stage.queries);

    const auto factors = [&](int token) FERRULE_INLINE_LAMBDA {
      return reinterpret_cast<const Factors*>(stage.solved[2] + swizzled(token, kTokens / simt::kPack));
    };
    const auto of_tokens = [&](float Factors::* factor) FERRULE_INLINE_LAMBDA {
      TokenAccumulators each;
      FERRULE_UNROLL
      for (int i = 0; i < kTokens / 2; ++i) each[i] = factors(token_of(i))->*factor;
      return each;
    };
    const float decay = factors(0)->of_state;
    const TokenAccumulators key_factors = of_tokens(&Factors::of_key);
    const TokenPairs values{load_matrices<true>(stage.values[strip] + matrix_row(0)),
                            load_matrices<true>(stage.values[strip] + matrix_row(1))};
    FERRULE_UNROLL
    for (float& sum : state.items) sum *= decay;
    pin(state);

    wgmma_wait<1>();
    pin(recalled);
    TokenPairs residuals = residuals_of(values, recalled, key_factors, count);
    pin(residuals);
    add_residuals(state, residuals, stage.solved);

    const TokenAccumulators query_factors = of_tokens(&Factors::of_query);
    wgmma_wait<1>();
    pin(results);
    pin(rounded);
    FERRULE_UNROLL
    for (int i = 0; i < kTokens / 2; ++i) results[i] *= query_factors[i];
    pin(results);
    add_residuals(results, residuals, stage.solved + 2);
    meanwhile();
    wgmma_wait<0>();
    pin(state);
    pin(results);
    pin(residuals);
    const TokenPairs pairs = as_operands<BFloat16>(results);
    FERRULE_UNROLL
    for (int step = 0; step < kTokens / 16; ++step)
      store_transposed(stage.values[strip] + matrix_row(step), pairs[step]);
  }

  FERRULE_INLINE void scan(const Place& place, int strip) const {
    State state{};
    if (place.sequence.has_state) {
      for_each_pair(place, strip, [&](const auto pair, int i) FERRULE_INLINE_LAMBDA {
        state[i] = to_float(pair.first);
        state[i + 1] = to_float(pair.second);
      });
    }
    RingPlace ring;
    shared().full[0].await(0);
    FERRULE_NO_UNROLL
    for (int left = place.sequence.length(); left > 0; left -= kTokens) {
      const int stage = ring.stage;
      ring.advance(kStages);
      advance(state, shared().stages[stage], strip, left, [&]() FERRULE_INLINE_LAMBDA {
        if (left > kTokens) shared().full[ring.stage].await(ring.parity);
      });
      shared().done[stage].arrive();
    }
    for_each_pair(place, strip, [&]<class Pair>(Pair& pair, int i) FERRULE_INLINE_LAMBDA {
      pair = Pair{round_to<decltype(pair.first)>(state[i]), round_to<decltype(pair.first)>(state[i + 1])};
    });
  }
};

}  // namespace ferrule::cuda
