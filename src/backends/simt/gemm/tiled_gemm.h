// A bf16 GEMM, grouped if there are experts. Tiles of both operands pass through a ring of stages in local (shared)
// memory, filled by asynchronous copies. The epilogue goes through local memory too, so that its stores are coalesced.
//
// Only the multiplication of a sub-group's (warp's) share of a tile differs between devices. A `Mainloop` supplies it:
//
//     kTokens, kRows           the share
//     kDown, kAcross           sub-groups of a work-group along the tokens and the rows
//     kDepth, kStages          values of each row in a tile, and tiles in flight
//     Mainloop(simt)           zeroes the accumulators
//     add(simt, x, w, pitch)   accumulators += x[kTokens, kDepth] . w[kRows, kDepth]^T, from local memory
//     store(simt, sums)        writes them as [kTokens, kRows] to local memory
#pragma once

#include "backends/simt/moe/sort_by_expert.h"
#include "backends/simt/primitives/floats.h"

namespace ferrule::simt {

/// Dense bf16 rows, 16-byte aligned, with zeros after the last value up to a multiple of 8.
struct Operand {
  const BFloat16* values;
  int64_t rows;
};

struct TiledGemmArgs {
  Operand x;
  Operand weight;
  int64_t width;  // With the zeros.
  Rows out;
  int64_t first_pair;  // Where the result goes in `out`.
  int64_t first_column;
  // With experts, `weight` is the first of several matrices, and the pairs come in tiles of `kRoutedTile`.
  Routes routes = {};
  int64_t pairs_per_token = 1;
  int64_t first_expert = 0;
  int64_t experts = 1;
};

inline constexpr int kRoutedTile = 64;

template <class Simt, class Mainloop>
struct TiledGemm {
  static constexpr int kMaxThreads = Mainloop::kDown * Mainloop::kAcross * Simt::kLanes;
  static constexpr bool kWantsRegisters = true;
  static constexpr int kTokens = Mainloop::kDown * Mainloop::kTokens;
  static constexpr int kRows = Mainloop::kAcross * Mainloop::kRows;
  static constexpr int kPitch = Mainloop::kDepth + 8;  // 16 more bytes put 8 neighbouring rows on different banks.
  static constexpr int kStageValues = (kTokens + kRows) * kPitch;
  static constexpr int kLocalBytes =
      max_of(Mainloop::kStages * kStageValues * sizeof(BFloat16), size_t{kTokens} * kRows * sizeof(float));
  TiledGemmArgs args;

  static_assert(kTokens >= kRoutedTile);

  static FERRULE_HOST_INLINE int64_t pair_tiles(const TiledGemmArgs& args) {
    return args.routes.tiles != nullptr ? args.routes.tile_count : ceil_div(args.x.rows, kTokens);
  }

  static int64_t groups(const TiledGemmArgs& args) { return pair_tiles(args) * ceil_div(args.weight.rows, kRows); }

  static void launch(const TiledGemmArgs& args, const Queue& queue) {
    Simt::launch(queue, {groups(args), kMaxThreads, kLocalBytes}, TiledGemm{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int64_t row_tile = divide(simt.group(), pair_tiles(args));
    const int64_t first_row = row_tile * kRows;
    const auto index = static_cast<int>(simt.group() - row_tile * pair_tiles(args));
    const PairTile pairs =
        args.routes.tiles != nullptr
            ? args.routes.tiles[index]
            : PairTile{0, index * kTokens, min_of(kTokens, static_cast<int>(args.x.rows) - index * kTokens)};
    // Pairs with no expert are written along with the first row chunk.
    const int64_t matrix = max_of(pairs.expert, 0) - args.first_expert;
    if (pairs.count == 0 || matrix < 0 || matrix >= args.experts) return;
    const int64_t width = pairs.expert < 0 ? 0 : args.width;

    const auto x_rows = rows_to_copy<kTokens>(simt, [&](int row) FERRULE_INLINE_LAMBDA {
      return divide(pair_at(pairs, min_of(row, pairs.count - 1)), args.pairs_per_token);
    });
    const auto weight_rows = rows_to_copy<kRows>(simt, [&](int row) FERRULE_INLINE_LAMBDA {
      return matrix * args.weight.rows + min_of(first_row + row, args.weight.rows - 1);
    });
    const int token_share = simt.sub_group() / Mainloop::kAcross * Mainloop::kTokens;
    const int row_share = simt.sub_group() % Mainloop::kAcross * Mainloop::kRows;

    auto* ring = reinterpret_cast<BFloat16*>(simt.local());
    const auto start_tile = [&](int stage, int64_t depth) FERRULE_INLINE_LAMBDA {
      if (depth < width) {
        BFloat16* tile = ring + stage * kStageValues;
        copy_rows(simt, tile, args.x, x_rows, depth);
        copy_rows(simt, tile + kTokens * kPitch, args.weight, weight_rows, depth);
      }
      simt.commit_copies();
    };

    static_assert(Mainloop::kStages >= 2, "a tile is copied while another is multiplied");
    for (int stage = 0; stage < Mainloop::kStages - 1; ++stage) start_tile(stage, int64_t{stage} * Mainloop::kDepth);
    Mainloop mainloop(simt);
    int stage = 0;
    for (int64_t depth = 0; depth < width; depth += Mainloop::kDepth) {
      simt.template await_copies<Mainloop::kStages - 2>();
      simt.barrier();
      start_tile((stage + Mainloop::kStages - 1) % Mainloop::kStages,
                 depth + (Mainloop::kStages - 1) * Mainloop::kDepth);
      const BFloat16* tile = ring + stage * kStageValues;
      mainloop.add(simt, tile + token_share * kPitch, tile + (kTokens + row_share) * kPitch, kPitch);
      stage = (stage + 1) % Mainloop::kStages;
    }
    simt.barrier();

    float* sums = reinterpret_cast<float*>(simt.local()) + simt.sub_group() * Mainloop::kTokens * Mainloop::kRows;
    mainloop.store(simt, sums);
    simt.sub_group_barrier();
    store_share(simt, sums, pairs, token_share, first_row + row_share);
  }

  /// The pair at a place in the tile, counted from `first_pair`.
  FERRULE_INLINE int pair_at(const PairTile& pairs, int place) const {
    return args.routes.order != nullptr ? args.routes.order[pairs.first + place] : pairs.first + place;
  }

  static constexpr int kRowPieces = Mainloop::kDepth / 8;

  /// The operand's rows from which this thread copies a piece. Past the last row, `row_at` repeats that row.
  template <int kCount, class RowAt>
  static FERRULE_INLINE auto rows_to_copy(const Simt& simt, const RowAt& row_at) {
    static_assert(kCount * kRowPieces % kMaxThreads == 0);
    Array<int, kCount * kRowPieces / kMaxThreads> rows;
    FERRULE_UNROLL
    for (int round = 0; round < kCount * kRowPieces / kMaxThreads; ++round)
      rows[round] = static_cast<int>(row_at((round * kMaxThreads + simt.thread()) / kRowPieces));
    return rows;
  }

  /// Fills the tile with zeros past the operand's width.
  template <int kRounds>
  FERRULE_INLINE void copy_rows(const Simt& simt, BFloat16* tile, const Operand& operand,
                                const Array<int, kRounds>& rows, int64_t depth) const {
    FERRULE_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int piece = round * kMaxThreads + simt.thread();
      const int column = piece % kRowPieces * 8;
      BFloat16* to = tile + piece / kRowPieces * kPitch + column;
      if (depth + column < args.width) {
        simt.copy_async(to, operand.values + rows[round] * args.width + depth + column);
      } else {
        simt.store16(to, Bytes16{});
      }
    }
  }

  FERRULE_INLINE void store_share(const Simt& simt, const float* sums, const PairTile& pairs, int first_place,
                                  int64_t first_row) const {
    for (int at = simt.lane() * kPack; at < Mainloop::kTokens * Mainloop::kRows; at += Simt::kLanes * kPack) {
      const int place = first_place + at / Mainloop::kRows;
      const int64_t row = first_row + at % Mainloop::kRows;
      if (place >= pairs.count || row >= args.weight.rows) continue;
      const auto values = pairs.expert < 0 ? filled<kPack>(result_without(pairs.expert))
                                           : Stored<float, kPack>::load(simt, sums + at).values();
      store_floats(simt, args.out.row(args.first_pair + pair_at(pairs, place)), args.out.dtype, args.first_column + row,
                   values, args.weight.rows - row);
    }
  }
};

}  // namespace ferrule::simt
