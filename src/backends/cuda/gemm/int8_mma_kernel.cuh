// The int8 MMA GEMM: block-quantised weights times a few tokens, on the integer tensor cores.
//
// Tile: 32 weight rows by 8 or 16 tokens, with K split among the block's warps. See int8_mma_layout.h. One MMA covers
// one slice of 16 rows, of which a thread supplies two words. Most formats can unpack just those words. In the others a
// thread unpacks a whole slice, and the codes change threads through shared memory, as the scales always do.
//
// Pipeline: a warp has one stage, for weights and tokens alike, and other warps hide its wait. More stages are slower.
#pragma once

#include "backends/cuda/gemm/int8_mma_layout.h"
#include "backends/cuda/gemm/weight_ring.cuh"
#include "backends/cuda/primitives/mma.cuh"
#include "formats/all.h"

namespace ferrule::cuda {

/// The accumulators start from the bits of `kRoundingBias`, so they need no conversion: read as floats, they are that
/// number plus the dot product.
template <int kGroupSize>
FERRULE_INLINE Array<float, 4> biased_mma(const uint32_t* rows, const uint32_t* tokens) {
  Array<uint32_t, 4> sums;
  const auto start = bit_cast<uint32_t>(float{kRoundingBias});
  if constexpr (kGroupSize == 32) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %10, %10, "
        "%10};"
        : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
        : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(tokens[0]), "r"(tokens[1]), "r"(start));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
        : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
        : "r"(rows[0]), "r"(rows[1]), "r"(tokens[0]), "r"(start));
  }
  return bit_cast<Array<float, 4>>(sums);
}

template <class Format, int kTokens>
struct Int8MmaGemm {
  static constexpr int kOctets = kTokens / 8;
  static constexpr int kTiles = kInt8MmaRows / kTileRows;
  static constexpr int kSliceGroups = formats::kSliceSize / Format::kGroupSize;
  static constexpr int kGroups = 4 * kSliceGroups;  // In a step.
  static constexpr int kOctetBytes = int8_octet_bytes(Format::kGroupSize);
  // With 24 warps on an SM a thread has 80 registers, which is enough only for the simplest steps.
  static constexpr int kMaxThreads = Format::kSplitsByWords && kSliceGroups * kOctets == 1 ? 768 : 512;
  static constexpr bool kDependentLaunch = true;
  static constexpr int kEarlyWarps = 2;  // They prefetch their first chunk while the tokens are prepared.
  using Ring = WeightRing<Format, 1, kInt8MmaRows>;
  static constexpr int kChunkSteps = Ring::kChunk / kStepValues;
  static constexpr int kChunkTokenBytes = kChunkSteps * kOctets * kOctetBytes;

  /// A warp's shared memory.
  struct Buffers {
    typename Ring::Buffers weights;
    uint8_t tokens[kChunkTokenBytes];
    float scales[Format::kHasOffset ? 2 : 1][kInt8MmaRows][kGroups];  // And offsets.
    uint32_t codes[Format::kSplitsByWords ? 1 : kTileRows]
                  [kStepValues / 4 + 4];  // Padded to put 8 rows on different banks.
  };
  using Accumulators = Array<Array<float, 4>, kTiles * kOctets>;
  /// A thread's fragments of the A operand, for each slice of a step.
  using Codes = Array<Array<uint32_t, 4>, 4>;

  Int8MmaArgs args;

  static void launch(const Int8MmaArgs& args, const simt::Grid& grid, const Queue& queue) {
    Simt::launch(queue, grid, Int8MmaGemm{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const TileWork& work = args.work;
    const auto group = static_cast<uint32_t>(simt.group());
    const uint32_t tile_index = args.row_groups.divide(group);
    const int64_t first_row = int64_t{group - tile_index * args.row_groups.value} * kInt8MmaRows;
    if (work.routes.tiles != nullptr) Simt::await_earlier_kernels();
    const simt::PairTile tile = work.tile(tile_index);
    if (tile.count == 0) return;

    const int warp = uniform(Simt::sub_group());
    const int warps = Simt::threads() / Simt::kLanes;
    const int steps = tile.expert < 0 ? 0 : work.steps;
    Buffers& buffers = reinterpret_cast<Buffers*>(Simt::local())[warp];
    const Ring ring(work, args.source, buffers.weights, tile.expert, first_row, steps / kChunkSteps);
    const uint8_t* tokens = work.prepared + int64_t{tile_index} * work.steps * kOctets * kOctetBytes;
    if (Simt::lane() == 0 && warp < kEarlyWarps) ring.prefetch(warp);
    Simt::await_earlier_kernels();

    Accumulators sums{};
    FERRULE_NO_UNROLL
    for (int chunk = warp, parity = 0; chunk * kChunkSteps < steps; chunk += warps, parity ^= 1) {
      ring.template start<kChunkTokenBytes>(simt, 0, chunk, buffers.tokens, tokens + int64_t{chunk} * kChunkTokenBytes);

      ring.await(0, parity);
      FERRULE_UNROLL
      for (int step = 0; step < kChunkSteps; ++step) {
        multiply_step(sums, buffers, ring, chunk, step);
        Simt::sub_group_barrier();
      }
    }
    store(sums, reinterpret_cast<float*>(buffers.tokens), tile, first_row);
  }

  static FERRULE_INLINE void share_scales(Buffers& buffers, const Ring& ring, int chunk, int step) {
    const int slice = 4 * step + Simt::lane() % 4;
    FERRULE_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      const auto scalings = ring.scalings(ring.block(0, chunk, slice, i), chunk, slice);
      FERRULE_UNROLL
      for (int group = 0; group < kSliceGroups; ++group) {
        const int column = Simt::lane() % 4 * kSliceGroups + group;
        buffers.scales[0][8 * i + Simt::lane() / 4][column] = scalings[group].scale;
        if constexpr (Format::kHasOffset) buffers.scales[1][8 * i + Simt::lane() / 4][column] = scalings[group].offset;
      }
    }
    Simt::sub_group_barrier();
  }

  static FERRULE_INLINE Codes codes_of(Buffers& buffers, const Ring& ring, int chunk, int step, int part) {
    const int quarter = Simt::lane() % 4;
    Codes codes;
    if constexpr (Format::kSplitsByWords) {
      FERRULE_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int slice = 4 * step + i / 2;
        const auto own =
            Format::codes(simt::WordBlock<Simt, Format>{ring.block(0, chunk, slice, 2 * part + i % 2), quarter},
                          slice % Format::kSlices);
        codes[i / 2][i % 2] = own[0];
        codes[i / 2][i % 2 + 2] = own[4];
      }
    } else {
      Simt::sub_group_barrier();
      FERRULE_UNROLL
      for (int odd = 0; odd < 2; ++odd) {
        const auto own = Format::codes(ring.block(0, chunk, 4 * step + quarter, 2 * part + odd),
                                       (4 * step + quarter) % Format::kSlices);
        uint32_t* to = &buffers.codes[Simt::lane() / 4 + 8 * odd][8 * quarter];
        Simt::store16(to, {own[0], own[1], own[2], own[3]});
        Simt::store16(to + 4, {own[4], own[5], own[6], own[7]});
      }
      Simt::sub_group_barrier();
      FERRULE_UNROLL
      for (int i = 0; i < 4; ++i)
        codes[i] = load_matrices<false>(&buffers.codes[Simt::lane() % 16][Simt::lane() / 16 * 4 + 8 * i]);
    }
    return codes;
  }

  /// A thread's accumulators are of rows `lane / 4` and 8 more in each tile, and of two adjacent tokens in each octet.
  static FERRULE_INLINE void multiply_step(Accumulators& sums, Buffers& buffers, const Ring& ring, int chunk,
                                           int step) {
    share_scales(buffers, ring, chunk, step);
    Array<Codes, kTiles> codes;
    FERRULE_UNROLL
    for (int part = 0; part < kTiles; ++part) codes[part] = codes_of(buffers, ring, chunk, step, part);

    FERRULE_UNROLL
    for (int index = 0; index < kGroups * kOctets * kTiles; ++index) {
      const int group = index / (kOctets * kTiles);
      const int octet = index / kTiles % kOctets;
      const int part = index % kTiles;
      const uint8_t* bytes = buffers.tokens + (step * kOctets + octet) * kOctetBytes;
      const int word = group * 8 / kGroups;
      const simt::Bytes16 tokens = Simt::load16(bytes + 16 * (word / 4 * Simt::kLanes + Simt::lane()));
      const auto terms =
          bit_cast<Array<float, 4>>(Simt::load16(bytes + kOctetCodeBytes + 16 * (4 * group + Simt::lane() % 4)));
      const auto scaling = [&](int which, int odd) FERRULE_INLINE_LAMBDA {
        return bit_cast<float>(
            Simt::load16(&buffers.scales[which][part * kTileRows + 8 * odd + Simt::lane() / 4][group & ~3])[group & 3]);
      };
      const auto biased = biased_mma<Format::kGroupSize>(&codes[part][group / kSliceGroups][group % kSliceGroups * 2],
                                                         &tokens[word % 4]);
      FERRULE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float scale = scaling(0, i / 2);
        float product;
        if constexpr (Format::kHasOffset) {
          product = Simt::fma(scaling(1, i / 2), terms[2 + i % 2], Simt::fma(biased[i], scale, scale * -kRoundingBias));
        } else {
          product = (biased[i] - terms[2 + i % 2]) * scale;
        }
        // The token's scale comes last: it may be huge, and then only a huge result overflows.
        float& sum = sums[part * kOctets + octet][i];
        sum = Simt::fma(product, terms[i % 2], sum);
      }
    }
  }

  /// The epilogue: reduces over the warps' shares of K, which each warp leaves in its own buffers.
  FERRULE_INLINE void store(const Accumulators& sums, float* own, const simt::PairTile& tile, int64_t first_row) const {
    static_assert(kTokens * kInt8MmaRows * sizeof(float) <= kChunkTokenBytes);
    FERRULE_UNROLL
    for (int i = 0; i < kTiles * kOctets * 4; ++i) {
      const int token = i / 4 % kOctets * 8 + Simt::lane() % 4 * 2 + i % 2;
      own[token * kInt8MmaRows + i / (4 * kOctets) * kTileRows + i / 2 % 2 * 8 + Simt::lane() / 4] = sums[i / 4][i % 4];
    }
    Simt::barrier();
    const int warps = Simt::threads() / Simt::kLanes;
    const int64_t row = first_row + Simt::lane();
    for (int token = Simt::sub_group(); token < tile.count && row < args.work.rows; token += warps) {
      float total = simt::result_without(tile.expert);
      for (int warp = 0; warp < warps; ++warp)
        total += reinterpret_cast<const float*>(
            reinterpret_cast<Buffers*>(Simt::local())[warp].tokens)[token * kInt8MmaRows + Simt::lane()];
      store_float(args.out.row(args.work.routes.pair(tile.first + token)), args.out.dtype, row, total);
    }
  }
};

template <int kTokens>
Int8MmaKernel int8_mma_kernel(QuantType type) {
  return formats::visit_format(type, []<class Format>(Format) {
    using Gemm = Int8MmaGemm<Format, kTokens>;
    return Int8MmaKernel{Format::kGroupSize,
                         Format::kHasOffset ? 0 : kRoundingBias,
                         Format::kHasOffset ? 1 : Format::kCodeBias,
                         Gemm::kMaxThreads / Simt::kLanes,
                         Gemm::Ring::kPitch,
                         sizeof(typename Gemm::Buffers),
                         Gemm::launch};
  });
}

}  // namespace ferrule::cuda
