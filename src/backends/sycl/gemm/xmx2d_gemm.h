// A GEMM on XMX, grouped if there are experts: out = x . weight^T, with the tokens as the left operand.
//
// Tile: with 16-bit weights, up to 256 tokens by 256 rows, in sub-groups (warps) of 32 by 64. With weights that must be
// converted, 128 by 128, in sub-groups of 128 by 16. Either way, the accumulators take half of the 256 registers.
//
// Pipeline: each step of 32 values loads its operands from global memory straight into registers. The sub-groups share
// the prefetch of a later step, and find each other's lines in the L1 cache. There is no barrier and no split-K.
#pragma once

#include "backends/simt/moe/sort_by_expert.h"
#include "backends/sycl/gemm/xmx2d_weights.h"

namespace ferrule::intel {

template <class Xmx, class Weights>
struct Xmx2dGemm {
  using T = typename Weights::Value;
  static constexpr bool kNeedsRegisters = true;
  static constexpr int kLoadRows = 32;
  static constexpr int kLoadFragments = kLoadRows / kFragmentRows;
  static constexpr int kFragments = Weights::kTokens / kFragmentRows;
  static constexpr int kShareRows = Weights::kColumns * kFragmentSide;
  static constexpr int kPrefetchRows = Weights::kTokens / Weights::kAcross;
  using Strip = Array<Sums, Weights::kColumns>;  // Of 8 tokens.

  MatmulArgs args;
  simt::Routes routes;
  Surface x;  // A row for each slot of the routes.
  bool is_weight_surface;
  bool may_round_out;
  bool is_out_surface;

  void launch(const Queue& queue) const {
    const int sub_groups = ceil_div(routes.tile_size, Weights::kTokens) * Weights::kAcross;
    const int64_t groups = routes.tile_count * ceil_div(args.out.width, Weights::kAcross * kShareRows);
    Xmx::launch(queue, {groups, sub_groups * Xmx::kLanes, sub_groups * Weights::kLocalBytes}, *this);
  }

  FERRULE_INLINE void operator()(const Xmx& xmx) const {
    const auto row_tile = static_cast<int>(divide(xmx.group(), routes.tile_count));
    const simt::PairTile pairs = routes.tile(static_cast<int>(xmx.group() - int64_t{row_tile} * routes.tile_count));
    const int down = xmx.sub_group() / Weights::kAcross;
    const int across = xmx.sub_group() % Weights::kAcross;
    const int first_slot = pairs.first + down * Weights::kTokens;
    const int tokens = min_of(pairs.first + pairs.count - first_slot, int{Weights::kTokens});
    const int first_row = (row_tile * Weights::kAcross + across) * kShareRows;
    if (tokens <= 0 || first_row >= args.out.width) return;

    Array<Strip, kFragments> sums{};
    const WeightShare share{args.matrix(max_of(pairs.expert, 0)),   is_weight_surface, may_round_out, first_row, down,
                            ceil_div(pairs.count, Weights::kTokens)};
    multiply(xmx, sums, share, first_slot, tokens, across, pairs.expert < 0 ? 0 : static_cast<int>(args.x.width));
    // One copy of the stores serves every strip. Registers cannot be indexed, so the strip is selected.
    FERRULE_NO_UNROLL
    for (int done = 0; done < tokens; done += kFragmentRows) {
      Strip strip;
      FERRULE_UNROLL_FRAGMENTS
      for (int column = 0; column < Weights::kColumns; ++column) {
        strip[column] = Sums{} + simt::result_without(pairs.expert);
        FERRULE_UNROLL_FRAGMENTS
        for (int i = 0; i < kFragments; ++i)
          strip[column] = pairs.expert >= 0 && i * kFragmentRows == done ? sums[i][column] : strip[column];
      }
      on_float_type(args.out.dtype, [&]<class Out>(Out) FERRULE_INLINE_LAMBDA {
        store<Out>(xmx, strip, first_slot + done, tokens - done, first_row);
      });
    }
  }

 private:
  FERRULE_INLINE void multiply(const Xmx& xmx, Array<Strip, kFragments>& sums, const WeightShare& share, int first_slot,
                               int tokens, int across, int width) const {
    const Surface own{x.base, x.width, first_slot + tokens, x.pitch};
    const auto prefetch = [&](int depth) FERRULE_INLINE_LAMBDA {
      xmx.template prefetch_block<kPrefetchRows>(own, first_slot + across * kPrefetchRows, depth);
    };
    FERRULE_NO_UNROLL
    for (int depth = 0; depth < kPrefetchDepth; depth += kLineValues) prefetch(depth);
    const Weights weights(xmx, share);
    FERRULE_NO_UNROLL
    for (int depth = 0; depth < width; depth += kLineValues) {
      prefetch(depth + kPrefetchDepth);
      const auto right = weights.load(xmx, share, depth);
      FERRULE_UNROLL_FRAGMENTS
      for (int top = 0; top < kFragments; top += kLoadFragments) {
        if (top > 0 && top * kFragmentRows >= tokens) continue;
        const auto left = xmx.template load<kLoadRows, 2>(own, first_slot + top * kFragmentRows, depth);
        FERRULE_UNROLL_FRAGMENTS
        for (int i = 0; i < 2 * Weights::kColumns * kLoadFragments; ++i) {
          const int row = i % kLoadFragments;
          const int column = i / kLoadFragments % Weights::kColumns;
          const int half = i / kLoadFragments / Weights::kColumns;
          Sums& sum = sums[top + row][column];
          sum = xmx.template mad<T>(left[half * kLoadFragments + row], right[column][half], sum);
        }
      }
    }
  }

  template <class Out>
  FERRULE_INLINE void store(const Xmx& xmx, const Strip& strip, int slot, int tokens, int first_row) const {
    const Rows& out = args.out;
    // Each of the first 8 lanes finds one token's row.
    const int64_t pair = routes.pair(slot + min_of(xmx.lane(), tokens - 1));
    const auto own_row = reinterpret_cast<uintptr_t>(out.row(pair));
    FERRULE_UNROLL_FRAGMENTS
    for (int column = 0; column < Weights::kColumns; ++column) {
      const int at = first_row + column * kFragmentSide;
      const auto values = [&]() FERRULE_INLINE_LAMBDA {
        if constexpr (std::is_same_v<Out, float>) {
          return strip[column];
        } else {
          return xmx.template round<Out>(strip[column]);
        }
      }();
      if (is_out_surface) {
        const int top = static_cast<int>(routes.first_pair) + slot;
        xmx.store({out.data, static_cast<int>(out.width * sizeof(Out)), top + tokens, static_cast<int>(out.pitches[0])},
                  top, at, values);
        continue;
      }
      FERRULE_UNROLL_FRAGMENTS
      for (int i = 0; i < kFragmentRows; ++i) {
        auto* row = sycl::address_space_cast<sycl::access::address_space::global_space, sycl::access::decorated::no>(
                        reinterpret_cast<std::remove_cvref_t<decltype(values[0])>*>(from_lane(xmx, own_row, i)))
                        .get();
        if (i < tokens && at + xmx.lane() < out.width) row[at + xmx.lane()] = values[i];
      }
    }
  }
};

}  // namespace ferrule::intel
