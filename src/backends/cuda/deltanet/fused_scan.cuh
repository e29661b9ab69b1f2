// Both kernels of delta_chunks.h as one, on Hopper. With enough sequences to fill the GPU, the two are bound by the
// memory that passes between them.
//
// Tile: one or two strips of strip.cuh, by a chunk of 32 tokens.
//
// Pipeline: six stages of shared memory, which TMA fills. The four warps of a warp group take turns to solve a chunk in
// its stage, with warp_solve.cuh. The strips' warp groups follow, and write the results.
#pragma once

#include <numeric>

#include "backends/cuda/deltanet/strip.cuh"
#include "backends/cuda/deltanet/warp_solve.cuh"

namespace ferrule::cuda {

template <class T>
struct FusedScan : simt::DeltaChunks {
  static constexpr int kStages = 6;
  static constexpr int kSolvers = 4;
  /// A barrier must always serve the same solver, which otherwise could not tell its phases apart.
  static constexpr int kLoadBarriers = std::lcm(kStages, kSolvers);
  static constexpr int kMaxThreads = (kMaxStrips + 1) * kWarpGroup;
  static constexpr int kCoreThreads = kMaxThreads;
  static constexpr bool kDependentLaunch = true;

  struct SharedStorage {
    ChunkStage stages[kStages];
    Mbarrier loaded[kLoadBarriers];
    Mbarrier solved[kStages];
    Mbarrier done[kStages];
  };

  struct Place {
    Sequence sequence;
    int head;
    int first_strip;
  };

  TensorMap keys;
  TensorMap queries;
  TensorMap values;
  int64_t out_pitch;  // From token to token.
  int strips;         // In a block.

  static void launch(const DeltaChunks& chunks, const Queue& queue) {
    const DeltaRuleArgs& args = chunks.args;
    const int key_heads = args.heads / args.heads_a_key;
    const int head_strips = args.value_size() / cuda::kStripRows;
    const int strips = head_strips % kMaxStrips == 0 ? kMaxStrips : 1;
    Simt::launch(
        queue,
        {args.pool.runs.count * args.heads * (head_strips / strips), (strips + 1) * kWarpGroup, sizeof(SharedStorage)},
        FusedScan{chunks, map_chunks(args.k, key_heads, queue), map_chunks(args.q, key_heads, queue),
                  map_chunks(args.v, args.heads, queue), args.out.row(args.heads) - args.out.data, strips});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    if (Simt::thread() < kLoadBarriers) shared().loaded[Simt::thread()].reset();
    if (const int stage = Simt::thread(); stage < kStages) {
      shared().solved[stage].reset(Simt::kLanes);
      shared().done[stage].reset(strips * kWarpGroup);
    }
    Simt::barrier();
    const int head_blocks = args.value_size() / (strips * cuda::kStripRows);
    const int64_t index = divide(simt.group(), args.heads * head_blocks);
    const auto number = static_cast<int>(simt.group() - index * args.heads * head_blocks);
    Simt::await_earlier_kernels();
    const Place place{args.pool.sequence(index), number / head_blocks, number % head_blocks * strips};
    if (!takes(place.sequence)) return;
    if (const int role = warp_group(); role < strips) {
      scan(place, role);
    } else {
      FERRULE_NO_UNROLL
      for (int chunk = uniform(Simt::sub_group() % kSolvers); chunk * kTokens < place.sequence.length();
           chunk += kSolvers)
        solve(place, chunk);
    }
  }

 private:
  static FERRULE_INLINE SharedStorage& shared() { return *reinterpret_cast<SharedStorage*>(aligned_shared()); }

  FERRULE_INLINE void fetch(const Place& place, int chunk) const {
    ChunkStage& stage = shared().stages[chunk % kStages];
    Mbarrier& loaded = shared().loaded[chunk % kLoadBarriers];
    const int first = place.sequence.begin + chunk * kTokens;
    loaded.expect((4 + strips) * ChunkTile::kAtomBytes);
    fetch_atoms(loaded, stage.keys, 2, keys, 0, first, place.head / args.heads_a_key);
    fetch_atoms(loaded, stage.queries, 2, queries, 0, first, place.head / args.heads_a_key);
    fetch_atoms(loaded, stage.values, strips, values, place.first_strip, first, place.head);
  }

  FERRULE_INLINE void solve(const Place& place, int chunk) const {
    ChunkStage& stage = shared().stages[chunk % kStages];
    const int first = place.sequence.begin + chunk * kTokens;
    const WarpSolve::Token token = WarpSolve::gates_of(*this, first, place.sequence.end, place.head);
    if (const int later = first + kSolvers * kTokens + Simt::lane(); later < place.sequence.end) {
      Simt::prefetch_line(args.g.row(args.value_row(later, place.head)));
      Simt::prefetch_line(args.beta.row(args.value_row(later, place.head)));
    }
    shared().loaded[chunk % kLoadBarriers].await(chunk / kLoadBarriers % 2);
    // A lane has one piece of the keys and queries of each token.
    FERRULE_NO_UNROLL
    for (int t = place.sequence.end - first; t < kTokens; ++t)
      Simt::store16(piece_at(stage.keys, t, Simt::lane() * simt::kPack), {});
    __syncwarp();
    if constexpr (std::is_same_v<T, Half>) {
      to_bfloat16(stage.keys, 4);
      __syncwarp();
    }
    WarpSolve{args, stage.keys, stage.queries, stage.solved, *reinterpret_cast<WarpSolve::Scratch*>(stage.solved)}.run(
        token);
    publish_writes();
    shared().solved[chunk % kStages].arrive();
  }

  FERRULE_INLINE void scan(const Place& place, int role) const {
    const int chunks = ceil_div(place.sequence.length(), kTokens);
    FERRULE_NO_UNROLL
    for (int chunk = 0; Simt::thread() == 0 && chunk < min_of(chunks, int{kStages}); ++chunk) fetch(place, chunk);
    const auto pooled = [&] {
      return StripRows::in_pool(args, place.sequence.slot, place.head, place.first_strip + role);
    };
    Strip<T, false> state;
    if (place.sequence.has_state) state.load(pooled());
    // A warp writes its own 16 values of each token.
    const int token = Simt::lane() / 2;
    const int piece = 2 * state.warp() + Simt::lane() % 2;
    uint8_t* out = args.out.row(args.value_row(place.sequence.begin + token, place.head)) +
                   (place.first_strip + role) * kAtomRowBytes + 16 * piece;
    RingPlace ring;
    FERRULE_NO_UNROLL
    for (int chunk = 0; chunk < chunks; ++chunk, ring.advance(kStages)) {
      ChunkStage& stage = shared().stages[ring.stage];
      const int left = place.sequence.length() - chunk * kTokens;
      shared().solved[ring.stage].await(ring.parity);
      state.template advance<true>(stage, role, left, true, [] {});
      __syncwarp();
      const simt::Bytes16 results[] = {Simt::load16(stage.values[role] + swizzled(token, piece)),
                                       Simt::load16(stage.values[role] + swizzled(token + 16, piece))};
      publish_writes();
      shared().done[ring.stage].arrive();
      FERRULE_UNROLL
      for (int half = 0; half < 2; ++half, out += 16 * out_pitch) {
        if (token + 16 * half < left) Simt::store16(out, results[half]);
      }
      if (Simt::thread() == 0 && chunk + kStages < chunks) {
        shared().done[ring.stage].await(ring.parity);
        fetch(place, chunk + kStages);
      }
      __syncwarp();
    }
    state.store(pooled());
  }
};

}  // namespace ferrule::cuda
