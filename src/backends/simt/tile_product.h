// The product of two bf16 matrices, in tiles that pass through local memory.
//
// Only the multiplication of a sub-group's share of a tile differs between devices. An `Engine` supplies it:
//
//     kTokens, kRows           the share
//     kDown, kAcross           sub-groups of a work-group along the tokens and the rows
//     kDepth, kStages          values of each row in a tile, and tiles in flight
//     Engine(simt)             zeroes the sums
//     add(simt, x, w, pitch)   sums += x[kTokens, kDepth] . w[kRows, kDepth]^T, from local memory
//     store(simt, sums)        writes them as [kTokens, kRows] to local memory
#pragma once

#include "backends/simt/floats.h"

namespace ferrule::simt {

/// Dense bf16 rows, 16-byte aligned, with zeros after the last value up to a multiple of 8.
struct Operand {
  const BFloat16* values;
  int64_t rows;
};

struct TileProductArgs {
  Operand x;
  Operand weight;
  int64_t width;  // With the zeros.
  Rows out;
  int64_t first_token;  // Where the product goes in `out`.
  int64_t first_column;
};

template <class Simt, class Engine>
struct TileProduct {
  static constexpr int kMaxThreads = Engine::kDown * Engine::kAcross * Simt::kLanes;
  static constexpr bool kWantsRegisters = true;
  static constexpr int kTokens = Engine::kDown * Engine::kTokens;
  static constexpr int kRows = Engine::kAcross * Engine::kRows;
  static constexpr int kPitch = Engine::kDepth + 8;  // 16 more bytes put 8 neighbouring rows on different banks.
  static constexpr int kStageValues = (kTokens + kRows) * kPitch;
  static constexpr int kLocalBytes =
      max_of(Engine::kStages * kStageValues * sizeof(BFloat16), size_t{kTokens} * kRows * sizeof(float));
  TileProductArgs args;

  static int64_t groups(const TileProductArgs& args) {
    return ceil_div(args.x.rows, kTokens) * ceil_div(args.weight.rows, kRows);
  }

  static void launch(const TileProductArgs& args, const Queue& queue) {
    Simt::launch(queue, {groups(args), kMaxThreads, kLocalBytes}, TileProduct{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int64_t token_tiles = ceil_div(args.x.rows, kTokens);
    const int64_t row_tile = divide(simt.group(), token_tiles);
    const int64_t first_row = row_tile * kRows;
    const int64_t first_token = (simt.group() - row_tile * token_tiles) * kTokens;
    const int token_share = simt.sub_group() / Engine::kAcross * Engine::kTokens;
    const int row_share = simt.sub_group() % Engine::kAcross * Engine::kRows;

    auto* ring = reinterpret_cast<BFloat16*>(simt.local());
    const auto start_tile = [&](int stage, int64_t depth) FERRULE_INLINE_LAMBDA {
      if (depth < args.width) {
        BFloat16* tile = ring + stage * kStageValues;
        copy_rows<kTokens>(simt, tile, args.x, first_token, depth);
        copy_rows<kRows>(simt, tile + kTokens * kPitch, args.weight, first_row, depth);
      }
      simt.commit_copies();
    };

    static_assert(Engine::kStages >= 2, "a tile is copied while another is multiplied");
    for (int stage = 0; stage < Engine::kStages - 1; ++stage) start_tile(stage, int64_t{stage} * Engine::kDepth);
    Engine engine(simt);
    int stage = 0;
    for (int64_t depth = 0; depth < args.width; depth += Engine::kDepth) {
      simt.template await_copies<Engine::kStages - 2>();
      simt.barrier();
      start_tile((stage + Engine::kStages - 1) % Engine::kStages, depth + (Engine::kStages - 1) * Engine::kDepth);
      const BFloat16* tile = ring + stage * kStageValues;
      engine.add(simt, tile + token_share * kPitch, tile + (kTokens + row_share) * kPitch, kPitch);
      stage = (stage + 1) % Engine::kStages;
    }
    simt.barrier();

    float* sums = reinterpret_cast<float*>(simt.local()) + simt.sub_group() * Engine::kTokens * Engine::kRows;
    engine.store(simt, sums);
    simt.sub_group_barrier();
    store_share(simt, sums, first_token + token_share, first_row + row_share);
  }

  /// Past the operand's last row that row repeats, and past its width come zeros.
  template <int kCount>
  FERRULE_INLINE void copy_rows(const Simt& simt, BFloat16* tile, const Operand& operand, int64_t first,
                                int64_t depth) const {
    constexpr int kRowPieces = Engine::kDepth / 8;
    static_assert(kCount * kRowPieces % kMaxThreads == 0);
    FERRULE_UNROLL
    for (int round = 0; round < kCount * kRowPieces / kMaxThreads; ++round) {
      const int piece = round * kMaxThreads + simt.thread();
      const int row = piece / kRowPieces;
      const int column = piece % kRowPieces * 8;
      BFloat16* to = tile + row * kPitch + column;
      if (depth + column < args.width) {
        simt.copy_async(to, operand.values + min_of(first + row, operand.rows - 1) * args.width + depth + column);
      } else {
        simt.store16(to, Bytes16{});
      }
    }
  }

  FERRULE_INLINE void store_share(const Simt& simt, const float* sums, int64_t first_token, int64_t first_row) const {
    constexpr int kRun = 8;
    for (int at = simt.lane() * kRun; at < Engine::kTokens * Engine::kRows; at += Simt::kLanes * kRun) {
      const int64_t token = first_token + at / Engine::kRows;
      const int64_t row = first_row + at % Engine::kRows;
      if (token >= args.x.rows || row >= args.weight.rows) continue;
      store_floats(simt, args.out.row(args.first_token + token), args.out.dtype, args.first_column + row,
                   Stored<float, kRun>::load(simt, sums + at).values(), args.weight.rows - row);
    }
  }
};

}  // namespace ferrule::simt
