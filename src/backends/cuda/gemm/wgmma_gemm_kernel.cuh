// Hopper's dequantising GEMM: a weight times a tile of 32 to 256 tokens, with `wgmma`. See wgmma_gemm_layout.h.
//
// Pipeline: each warp streams its own 16 rows through shared memory, and dequantises 64 values of each in registers
// while the tensor cores multiply the 64 before. No barrier ties the warp groups together until the epilogue, which
// adds the partial sums of split-K in a fixed order, through the cluster's shared memory.
#pragma once

#include "backends/cuda/gemm/pair_fragments.cuh"
#include "backends/cuda/gemm/split_k_epilogue.cuh"
#include "backends/cuda/gemm/token_ring.cuh"

namespace ferrule::cuda {

template <class Format, int kTokens>
struct WgmmaGemm {
  static constexpr int kMaxThreads = (kTokens == 256 ? 2 : 4) * kWarpGroup;
  static constexpr int kCoreThreads = kMaxThreads;
  static constexpr bool kDependentLaunch = true;
  // They prefetch their first chunk before the wait for earlier kernels. More would delay the end of those.
  static constexpr int kEarlyWarps = 4;

  using Fragments = PairFragments<Format>;
  using Ring = typename Fragments::Ring;
  static constexpr int kChunkAtoms = Ring::kChunk / kAtomValues;
  static constexpr int kStageAtoms = min_of(kChunkAtoms, kTokens > 64 ? 1 : (kTokens > 32 ? 2 : 4));
  using Tokens = TokenRing<kStageAtoms, kChunkAtoms / kStageAtoms>;
  using Accumulators = Array<float, kTokens / 2>;

  struct WarpBuffers {
    typename Ring::Buffers weights;
    typename Fragments::Exchange exchange;
  };

  WgmmaGemmArgs args;

  static void launch(const WgmmaGemmArgs& args, const simt::Grid& grid, const Queue& queue) {
    Simt::launch(queue, grid, WgmmaGemm{args}, static_cast<int>(args.splits.value));
  }

  static WgmmaGemmKernel describe() {
    return {kMaxThreads / kWarpGroup, kStageAtoms, Ring::kPitch, sizeof(WarpBuffers), sizeof(TokenBarriers), launch};
  }

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
  FERRULE_INLINE void operator()(const Simt& /*simt*/) const {}
#else
  FERRULE_INLINE void operator()(const Simt& simt) const {
    const TileWork& work = args.work;
    const uint32_t cluster = args.splits.divide(blockIdx.x);
    const auto rank = static_cast<int>(blockIdx.x - cluster * args.splits.value);
    const uint32_t tile_index = args.row_tiles.divide(cluster);
    const int64_t first_row = int64_t{cluster - tile_index * args.row_tiles.value} * kGroupRows << args.group_shift;
    if (Simt::thread() == 0) prefetch_map(args.tokens);
    if (work.routes.tiles != nullptr) Simt::await_earlier_kernels();
    const simt::PairTile tile = work.tile(tile_index);
    if (tile.count == 0) return;

    const int warp = uniform(Simt::sub_group());
    const int team = warp >> (args.group_shift + 2);
    const int warp_row = (warp & static_cast<int>(args.last_warp)) * kTileRows;
    const int parts = args.parts;
    const int first_chunk = (rank << args.team_shift) + team;
    const int end_chunk = uniform(tile.expert) < 0 ? 0 : ceil_div(work.width, Ring::kChunk);

    auto* buffers = reinterpret_cast<WarpBuffers*>(aligned_shared() + (Tokens::bytes(args) << args.team_shift));
    auto* barriers = reinterpret_cast<TokenBarriers*>(aligned_shared() + args.barriers_at);
    const Ring ring(work, args.source, buffers[warp].weights, tile.expert, first_row + warp_row, end_chunk);
    if (Simt::lane() == 0 && warp < kEarlyWarps) ring.prefetch(first_chunk);
    Tokens tokens(args, aligned_shared() + team * Tokens::bytes(args), barriers[team],
                  static_cast<int>(tile_index) * work.routes.tile_size, first_chunk,
                  uniform(ceil_div(max_of(end_chunk - first_chunk, 0), parts)));
    tokens.reset();
    Simt::barrier();

    Simt::await_earlier_kernels();
    tokens.start();
    FERRULE_NO_UNROLL
    for (int stage = 0; stage < Fragments::kStages; ++stage) ring.start(simt, stage, first_chunk + stage * parts);

    Accumulators sums{};
    pin(sums);
    RingPlace place;
    FERRULE_NO_UNROLL
    for (int chunk = first_chunk; chunk < end_chunk; chunk += parts, place.advance(Fragments::kStages)) {
      ring.await(place.stage, place.parity);
      const Fragments weights(ring, buffers[warp].exchange, place.stage, chunk);
      FERRULE_UNROLL
      for (int atom = 0; atom < kChunkAtoms; ++atom) {
        AtomFragments fragments = weights.of(atom);
        pin(fragments);
        if (atom + 1 == kChunkAtoms) {
          Simt::sub_group_barrier();
          ring.start(simt, place.stage, chunk + Fragments::kStages * parts);
        }
        multiply(sums, fragments, tokens, atom % kStageAtoms);
      }
    }
    wgmma_wait<0>();
    pin(sums);
    if (Simt::lane() < Fragments::kStages) invalidate(buffers[warp].weights.full[Simt::lane()]);
    Simt::barrier();
    share(sums, team, warp_row, tile.count);
    SplitKEpilogue{args, tile, first_row, rank, Fragments::kSumFactor}.run();
  }

  static FERRULE_INLINE void multiply(Accumulators& sums, const AtomFragments& fragments, Tokens& tokens, int atom) {
    if (atom == 0) tokens.await();
    wgmma_fence();
    FERRULE_UNROLL
    for (int step = 0; step < kAtomValues / 16; ++step)
      start_tokens<typename Fragments::Operand>(sums, fragments[step], tokens.operand(atom, step));
    wgmma_commit();
    // With one atom to a chunk, the next would be loaded into the same registers.
    wgmma_wait<kChunkAtoms == 1 ? 0 : 1>();
    if (atom == 0) tokens.release_previous();
    if (atom + 1 == kStageAtoms) tokens.advance();
  }

  /// A thread holds rows `lane / 4` and 8 more, for two of every 8 tokens.
  FERRULE_INLINE void share(const Accumulators& sums, int team, int warp_row, int tokens) const {
    const int pitch = SplitKEpilogue::pitch(args);
    float* own = reinterpret_cast<float*>(aligned_shared()) + (team * args.box_tokens + Simt::lane() % 4 * 2) * pitch +
                 warp_row + Simt::lane() / 4;
    FERRULE_UNROLL
    for (int i = 0; i < kTokens / 2; ++i) {
      if (i / 4 * 8 < tokens) own[(i / 4 * 8 + i % 2) * pitch + i / 2 % 2 * 8] = sums[i];
    }
  }
#endif
};

template <int kTokens>
WgmmaGemmKernel wgmma_gemm_kernel(QuantType type) {
  if (type == QuantType::kBF16) return WgmmaGemm<simt::FloatFormat<BFloat16>, kTokens>::describe();
  if (type == QuantType::kF16) return WgmmaGemm<simt::FloatFormat<Half>, kTokens>::describe();
  return formats::visit_format(type, []<class Format>(Format) { return WgmmaGemm<Format, kTokens>::describe(); });
}

}  // namespace ferrule::cuda
