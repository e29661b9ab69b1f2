// warp_solve.cuh as a kernel of its own, which solves all chunks at once into the workspace. A block is one warp, with
// one head of one chunk.
#pragma once

#include "backends/cuda/deltanet/warp_solve.cuh"

namespace ferrule::cuda {

template <class T>
struct MmaSolve : simt::DeltaChunks {
  static constexpr int kMaxThreads = Simt::kLanes;
  static constexpr int kCoreThreads = 10 * Simt::kLanes;
  static constexpr bool kDependentLaunch = true;

  struct SharedStorage {
    Atom solved[3];  // The keys come first.
    union {
      Atom queries[2];
      WarpSolve::Scratch scratch;
    };
  };

  TensorMap solved_rows;
  TensorMap copies;

  static void launch(const DeltaChunks& chunks, const Queue& queue) {
    const TensorMap solved_rows = map_solved(chunks, queue);
    Simt::launch(queue, {chunks.count(), kMaxThreads, sizeof(SharedStorage)},
                 MmaSolve{chunks, solved_rows, std::is_same_v<T, Half> ? map_copies(chunks, queue) : solved_rows});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int64_t number = divide(simt.group(), args.heads);
    const auto head = static_cast<int>(simt.group() - number * args.heads);
    Simt::await_earlier_kernels();
    const simt::TokenBlock block = simt::find_block(simt, args.pool.runs, number, kTokens);
    if (block.begin >= block.end || !takes(args.pool.sequence(block.sequence))) return;
    SharedStorage& shared = *reinterpret_cast<SharedStorage*>(aligned_shared());
    const int row = static_cast<int>(simt.group()) * kTokens;
    fetch(shared.solved, args.k, block, head);
    fetch(shared.queries, args.q, block, head);
    Simt::commit_copies();
    const WarpSolve::Token token = WarpSolve::gates_of(*this, block.begin, block.end, head);
    Simt::await_copies<0>();
    __syncwarp();
    if constexpr (std::is_same_v<T, Half>) {
      to_bfloat16(shared.solved, 2);
      to_bfloat16(shared.queries, 2);
      if (head % args.heads_a_key == 0) {
        store_atoms(copies, shared.solved, 2, 2 * row);
        store_atoms(copies, shared.queries, 2, 2 * row + kTokens);
      }
      __syncwarp();
    }
    WarpSolve{args, shared.solved, shared.queries, shared.solved, shared.scratch}.run(token);
    store_atoms(solved_rows, shared.solved, 3, row);
  }

 private:
  FERRULE_INLINE void fetch(Atom* to, const Rows& rows, const simt::TokenBlock& block, int head) const {
    const int64_t pitch = rows.row(args.key_row(1, 0)) - rows.data;
    const int channel = Simt::lane() % 16 * simt::kPack;
    const int odd = Simt::lane() / 16;
    const uint8_t* first = rows.row(args.key_row(block.begin, head)) + 2 * channel;
    if (block.end - block.begin == kTokens) [[likely]] {
      const uint8_t* from = first + odd * pitch;
      FERRULE_UNROLL
      for (int t = 0; t < kTokens; t += 2, from += 2 * pitch) Simt::copy_async(piece_at(to, t + odd, channel), from);
      return;
    }
    FERRULE_NO_UNROLL
    for (int t = odd; t < kTokens; t += 2) {
      uint8_t* piece = piece_at(to, t, channel);
      block.begin + t < block.end ? Simt::copy_async(piece, first + t * pitch) : Simt::store16(piece, {});
    }
  }
};

}  // namespace ferrule::cuda
