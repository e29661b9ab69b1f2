// An int8 GEMM with `wgmma`, with a scale for each row of both operands.
//
// Tile: 128 tokens by 256 weight rows, for two warp groups. A cluster of two blocks shares the weight's tile: each
// loads half of it for both.
//
// Pipeline: blocks are persistent. A producer warp keeps a ring of four stages full, also while the epilogue runs.
#pragma once

#include <stdexcept>

#include "backends/cuda/gemm/rotate_rows.cuh"
#include "backends/cuda/primitives/cluster.cuh"
#include "backends/cuda/primitives/wgmma.cuh"

namespace ferrule::cuda {

struct WgmmaInt8 {
  static constexpr int kConsumers = 2;
  static constexpr int kMaxThreads = kConsumers * kWarpGroup + Simt::kLanes;
  static constexpr int kCoreThreads = kMaxThreads;
  static constexpr bool kDependentLaunch = true;
  static constexpr int kCluster = 2;
  static constexpr int kTokens = 64 * kConsumers;
  static constexpr int kRows = 256;
  static constexpr int kBoxRows = 128;
  static constexpr int kStages = 4;

  struct SharedStorage {
    uint8_t stages[kStages][(kTokens + kRows) * kAtomRowBytes];
    Mbarrier full[kStages];
    Mbarrier empty[kStages];
  };

  TensorMap token_map;
  TensorMap weight_map;
  const float* token_scales;
  const float* weight_scales;  // Readable up to a whole tile.
  Rows out;
  int64_t first_token;
  int tokens;
  int steps;
  int token_tiles;  // A cluster's.
  int tiles;

  static int64_t tiles_of(int64_t tokens, int64_t rows) {
    return ceil_div(tokens, kCluster * kTokens) * ceil_div(rows, kRows);
  }

  /// `out` has the weight's columns alone, and all tokens.
  static void launch(const Rows& out, int64_t first_token, const RotatedRows& x, RotatedRows weight,
                     const Queue& queue) {
    weight.codes.count = round_up(weight.codes.count, 32);
    const auto token_map = map_rows(x.codes, kBoxRows, queue);
    const auto weight_map = map_rows(weight.codes, kBoxRows, queue);
    if (!token_map || !weight_map) throw std::runtime_error("the driver refused to describe the operands");
    const auto tokens = static_cast<int>(x.codes.count);
    const auto tiles = static_cast<int>(tiles_of(tokens, out.width));
    Simt::launch(
        queue, {min_of(tiles * kCluster, cluster_places(queue, kCluster, 1)), kMaxThreads, sizeof(SharedStorage)},
        WgmmaInt8{*token_map, *weight_map, x.scales, weight.scales, out, first_token, tokens,
                  static_cast<int>(x.codes.width / kAtomRowBytes), ceil_div(tokens, kCluster * kTokens), tiles},
        kCluster);
  }

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
  FERRULE_INLINE void operator()(const Simt& /*simt*/) const {}
#else
  static FERRULE_INLINE SharedStorage& shared() { return *reinterpret_cast<SharedStorage*>(aligned_shared()); }
  static FERRULE_INLINE int rank() { return static_cast<int>(blockIdx.x % kCluster); }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    if (Simt::thread() < kStages) {
      shared().full[Simt::thread()].reset();
      shared().empty[Simt::thread()].reset(kCluster * kConsumers);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    __syncwarp();
    relaxed_cluster_barrier();
    Simt::await_earlier_kernels();
    RingPlace place;
    if (const int group = warp_group(); group < kConsumers) {
      for_each_tile([&](int token, int row) { multiply(simt, place, group, token, row); });
    } else if (Simt::lane() == 0) {
      for_each_tile([&](int token, int row) { feed(place, token, row); });
    }
    __syncwarp();
    relaxed_cluster_barrier();  // A block's barriers must outlive the other's arrivals.
  }

  /// Tiles that run at once share few operands: they go through bands of 8 tiles of tokens.
  template <class Visit>
  FERRULE_INLINE void for_each_tile(const Visit& visit) const {
    constexpr int kBand = 8;
    const int band_tiles = tiles / token_tiles * kBand;
    FERRULE_NO_UNROLL
    for (auto tile = static_cast<int>(blockIdx.x / kCluster); tile < tiles;
         tile += static_cast<int>(gridDim.x / kCluster)) {
      const int first = tile / band_tiles * kBand;
      const int height = min_of(token_tiles - first, int{kBand});
      const int within = tile % band_tiles;
      visit(((first + within % height) * kCluster + rank()) * kTokens, within / height * kRows);
    }
  }

  FERRULE_INLINE void feed(RingPlace& place, int token, int row) const {
    FERRULE_NO_UNROLL
    for (int step = 0; step < steps; ++step, place.advance(kStages)) {
      shared().empty[place.stage].await(place.parity ^ 1);
      Mbarrier& full = shared().full[place.stage];
      uint8_t* stage = shared().stages[place.stage];
      full.expect(sizeof(SharedStorage::stages[0]));
      full.copy_box(stage, token_map, step * kAtomRowBytes, token, 0);
      multicast_box(full, stage + (kTokens + rank() * kBoxRows) * kAtomRowBytes, weight_map, step * kAtomRowBytes,
                    row + rank() * kBoxRows);
    }
  }

  FERRULE_INLINE void multiply(const Simt& simt, RingPlace& place, int group, int token, int row) const {
    const auto release = [](int stage) {
      if (Simt::thread() % kWarpGroup < kCluster) arrive_in(Simt::lane(), shared().empty[stage]);
      __syncwarp();
    };
    Array<int32_t, kRows / 2> sums{};
    pin(sums);
    int previous = 0;
    FERRULE_NO_UNROLL
    for (int step = 0; step < steps; ++step, place.advance(kStages)) {
      const uint8_t* stage = shared().stages[place.stage];
      const SwizzledTile<64> x(stage + group * 64 * kAtomRowBytes);
      const SwizzledTile<kRows> weight(stage + kTokens * kAtomRowBytes);
      shared().full[place.stage].await(place.parity);
      wgmma_fence();
      FERRULE_UNROLL
      for (int i = 0; i < 4; ++i) start_codes(sums, x.channels(i), weight.channels(i));
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) release(previous);
      previous = place.stage;
    }
    wgmma_wait<0>();
    pin(sums);
    release(previous);
    store(simt, sums, token + Simt::sub_group() * 16 + Simt::lane() / 4, row + Simt::lane() % 4 * simt::kPack);
  }

  /// A thread has two tokens, 8 apart, and 8 adjacent rows of every 32.
  FERRULE_INLINE void store(const Simt& simt, const Array<int32_t, kRows / 2>& sums, int token, int first_row) const {
    uint8_t* targets[2];
    float scales[2];
    FERRULE_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const bool exists = token + 8 * odd < tokens;
      targets[odd] = exists ? out.row(first_token + token + 8 * odd) : nullptr;
      scales[odd] = exists ? token_scales[token + 8 * odd] : 0;
    }
    FERRULE_UNROLL
    for (int run = 0; run < kRows / 32; ++run) {
      const int row = first_row + 32 * run;
      const simt::Pack row_scales = simt::Stored<float, simt::kPack>::load(simt, weight_scales + row).values();
      FERRULE_UNROLL
      for (int odd = 0; odd < 2; ++odd) {
        simt::Pack values;
        // The token's scale comes last: it may be huge, and then only a huge result overflows.
        FERRULE_UNROLL
        for (int i = 0; i < simt::kPack; ++i)
          values[i] = static_cast<float>(sums[16 * run + i / 2 * 4 + 2 * odd + i % 2]) * row_scales[i] * scales[odd];
        if (targets[odd] != nullptr && row < out.width)
          simt::store_floats(simt, targets[odd], out.dtype, row, values, out.width - row);
      }
    }
  }
#endif
};

}  // namespace ferrule::cuda
