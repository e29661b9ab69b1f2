// The dequantising GEMM: block-quantised weights times a tile of tokens, with `mma` in bf16. It serves every GPU
// but Hopper.
//
// Tile: 64 or 128 tokens by 16 weight rows for each of 8 or 16 warps, with K in steps of 128, and split-K across
// blocks. The weight is the A operand. dequant_gemm_layout.h gives the order of the values.
//
// Pipeline: each warp streams its own rows through two stages of shared memory, and dequantises a step in registers.
// It reads the tokens from global memory through L1. The epilogue writes from registers.
#pragma once

#include "backends/cuda/gemm/dequant_fragments.cuh"
#include "backends/cuda/primitives/mma.cuh"
#include "formats/all.h"

namespace ferrule::cuda {

template <class Format, int kTokens>
struct DequantGemm {
  static constexpr int kMaxThreads = 512;
  static constexpr bool kDependentLaunch = true;
  static constexpr int kStages = 2;

  using Ring = WeightRing<Format, kStages, kTileRows>;
  using Accumulators = Array<float, kTokens / 2>;
  static constexpr int kChunkSteps = Ring::kChunk / kStepValues;
  DequantGemmArgs args;

  static void launch(const DequantGemmArgs& args, const simt::Grid& grid, const Queue& queue) {
    Simt::launch(queue, grid, DequantGemm{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const auto group = static_cast<uint32_t>(simt.group());
    const uint32_t column = args.row_tiles.divide(group);
    const uint32_t tile_index = args.splits.divide(column);
    const auto split = static_cast<int>(column - tile_index * args.splits.value);
    const int warps = Simt::threads() / Simt::kLanes;
    const int warp = uniform(Simt::sub_group());
    const int64_t first_row = (int64_t{group - column * args.row_tiles.value} * warps + warp) * kTileRows;

    const TileWork& work = args.work;
    if (work.routes.tiles != nullptr) Simt::await_earlier_kernels();
    const simt::PairTile tile = work.tile(tile_index);
    if (tile.count == 0) return;
    const int first_step = split * args.split_steps;
    const int end_step = tile.expert < 0 ? first_step : min_of(first_step + args.split_steps, work.steps);

    auto& header = *reinterpret_cast<DequantGemmHeader<kTokens>*>(Simt::local());
    if (const int place = Simt::thread(); place < kTokens) {
      header.targets[place] =
          place < tile.count ? args.out.row(split * work.routes.pairs + work.routes.pair(tile.first + place)) : nullptr;
    }
    Simt::barrier();

    uint8_t* rings = Simt::local() + sizeof(header);
    const Ring ring(work, args.source, reinterpret_cast<typename Ring::Buffers*>(rings)[warp], tile.expert, first_row,
                    end_step / kChunkSteps);
    const int first_chunk = first_step / kChunkSteps;

    Simt::await_earlier_kernels();
    FERRULE_NO_UNROLL
    for (int stage = 0; stage < kStages; ++stage) ring.start(simt, stage, first_chunk + stage);

    Accumulators sums;
    FERRULE_UNROLL
    for (int i = 0; i < kTokens / 2; ++i) sums[i] = simt::result_without(tile.expert);
    FERRULE_NO_UNROLL
    for (int chunk = first_chunk; chunk * kChunkSteps < end_step; ++chunk) {
      const int stage = (chunk - first_chunk) & 1;
      static_assert(kStages == 2);
      ring.await(stage, (chunk - first_chunk) >> 1 & 1);
      FERRULE_NO_UNROLL
      for (int step = 0; step < kChunkSteps; ++step) {
        const Fragments fragments = fragments_of<Format>(ring, stage, chunk, step);
        if (step + 1 == kChunkSteps) {
          Simt::sub_group_barrier();
          ring.start(simt, stage, chunk + kStages);
        }
        multiply(sums, fragments, int64_t{tile_index} * work.steps + chunk * kChunkSteps + step, tile.count);
      }
    }
    store(sums, header, first_row);
  }

  /// `step` counts through all tiles.
  FERRULE_INLINE void multiply(Accumulators& sums, const Fragments& fragments, int64_t step, int tokens) const {
    FERRULE_UNROLL
    for (int octet = 0; octet < kTokens / 8; ++octet) {
      if (8 * octet >= tokens) break;
      const auto* words =
          reinterpret_cast<const uint32_t*>(args.work.prepared + (step * (kTokens / 8) + octet) * kOctetBytes) +
          Simt::lane();
      FERRULE_UNROLL
      for (int i = 0; i < formats::kSliceWords; ++i)
        mma<BFloat16>(&sums[4 * octet], fragments[i], words[2 * i * kMatrixBytes / 4],
                      words[(2 * i + 1) * kMatrixBytes / 4]);
    }
  }

  /// The epilogue. A thread holds rows `lane / 4` and 8 more, for two of every 8 tokens. It trades one row with another
  /// lane, so that it holds two adjacent rows and can store them together.
  FERRULE_INLINE void store(Accumulators& sums, const DequantGemmHeader<kTokens>& header, int64_t first_row) const {
    const bool odd = Simt::lane() / 4 % 2 != 0;
    FERRULE_UNROLL
    for (int i = 0; i < kTokens / 4; ++i) {
      float& upper = sums[i / 2 * 4 + i % 2];
      float& lower = sums[i / 2 * 4 + i % 2 + 2];
      const float traded = Simt::shuffle_xor(odd ? upper : lower, 4);
      upper = odd ? traded : upper;
      lower = odd ? lower : traded;
    }
    const int64_t row = first_row + Simt::lane() / 4 + (odd ? 7 : 0);
    if (row >= args.work.rows) return;
    const auto for_each_token = [&](const auto& put) FERRULE_INLINE_LAMBDA {
      FERRULE_UNROLL
      for (int i = 0; i < kTokens / 4; ++i) {
        constexpr float kFactor = CodeFloats<Format>::kSumFactor;
        uint8_t* target = header.targets[i / 2 * 8 + Simt::lane() % 4 * 2 + i % 2];
        if (target != nullptr) put(target, sums[i / 2 * 4 + i % 2] * kFactor, sums[i / 2 * 4 + i % 2 + 2] * kFactor);
      }
    };
    const bool has_second = row + 1 < args.work.rows;
    const auto put_two = [&]<class Two, class One>(One* to, Two both, One first, One second) FERRULE_INLINE_LAMBDA {
      if (args.stores_pairs) {
        *reinterpret_cast<Two*>(to) = both;
      } else {
        to[0] = first;
        if (has_second) to[1] = second;
      }
    };
    if (args.out.dtype == DType::kFloat32) {
      for_each_token([&](uint8_t* target, float a, float b) FERRULE_INLINE_LAMBDA {
        put_two(reinterpret_cast<float*>(target) + row, make_float2(a, b), a, b);
      });
    } else {
      for_each_token([&](uint8_t* target, float a, float b) FERRULE_INLINE_LAMBDA {
        const uint32_t both = args.out.dtype == DType::kFloat16 ? round_pair<Half>(a, b) : round_pair<BFloat16>(a, b);
        put_two(reinterpret_cast<uint16_t*>(target) + row, both, static_cast<uint16_t>(both),
                static_cast<uint16_t>(both >> 16));
      });
    }
  }
};

template <int kTokens>
DequantGemmKernel dequant_gemm_kernel(QuantType type) {
  return formats::visit_format(type, []<class Format>(Format) {
    using Gemm = DequantGemm<Format, kTokens>;
    return DequantGemmKernel{sizeof(DequantGemmHeader<kTokens>), Gemm::Ring::kPitch,
                             sizeof(typename Gemm::Ring::Buffers), Gemm::launch};
  });
}

}  // namespace ferrule::cuda
