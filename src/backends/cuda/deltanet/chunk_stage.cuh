// A chunk of simt/deltanet/delta_chunks.h in shared memory, as `wgmma` reads it.
#pragma once

#include <stdexcept>

#include "backends/cuda/primitives/wgmma.cuh"
#include "backends/simt/deltanet/delta_chunks.h"

namespace ferrule::cuda {

inline constexpr int kChunkTokens = simt::DeltaChunks::kTokens;
inline constexpr int kChunkKeySize = simt::DeltaChunks::kMaxKeySize;
/// A warp group has a strip of this many rows of a head's state, and a block has one or two strips.
inline constexpr int kStripRows = 64;
inline constexpr int kMaxStrips = 2;

using ChunkTile = SwizzledTile<kChunkTokens>;
/// 64 channels of each token.
using Atom = uint8_t[ChunkTile::kAtomBytes];

struct ChunkStage {
  Atom keys[2];
  Atom queries[2];
  Atom solved[3];           // W, and then M and the factors.
  Atom values[kMaxStrips];  // The results overwrite them.
};

/// The 16 bytes from a channel on.
FERRULE_INLINE uint8_t* piece_at(Atom* atoms, int token, int channel) {
  return atoms[channel / 64] + swizzled(token, channel / 8);
}

/// Converts fp16 in place, by one warp. The state needs bf16's range, and both operands have one type.
FERRULE_INLINE void to_bfloat16(Atom* atoms, int count) {
#pragma unroll 4
  for (int at = 16 * Simt::lane(); at < count * ChunkTile::kAtomBytes; at += 16 * Simt::kLanes) {
    const simt::Stored<Half, simt::kPack> halves{Simt::load16(*atoms + at)};
    Simt::store16(*atoms + at, simt::Stored<BFloat16, simt::kPack>::round(halves.values()).pieces[0]);
  }
}

inline TensorMap map_chunks(const Rows& rows, int heads, const Queue& queue) {
  if (const auto described = map_heads(rows, heads, kChunkTokens, queue)) return *described;
  throw std::runtime_error("the driver refused to describe the chunks");
}

inline TensorMap map_solved(const simt::DeltaChunks& chunks, const Queue& queue) {
  const int64_t rows = chunks.count() * kChunkTokens;
  return map_chunks(Rows::dense(chunks.solved, DType::kBFloat16, rows, chunks.solved_pitch()), 1, queue);
}

/// Each chunk's keys and then its queries, in bf16, for KDA and for fp16.
inline TensorMap map_copies(const simt::DeltaChunks& chunks, const Queue& queue) {
  const int64_t rows = 2 * chunks.count() * kChunkTokens;
  return map_chunks(Rows::dense(chunks.decayed_of(0, 0), DType::kBFloat16, rows, kChunkKeySize), 1, queue);
}

FERRULE_INLINE void fetch_atoms(Mbarrier& full, Atom* atoms, int count, const TensorMap& map, int first_atom, int row,
                                int head) {
  FERRULE_UNROLL
  for (int i = 0; i < 3; ++i) {
    if (i < count) full.copy_box(atoms[i], map, (first_atom + i) * kAtomRowBytes, row, head);
  }
}

/// The warp writes atoms to a matrix with TMA, and waits until it may change them.
FERRULE_INLINE void store_atoms([[maybe_unused]] const TensorMap& map, [[maybe_unused]] const Atom* atoms,
                                [[maybe_unused]] int count, [[maybe_unused]] int row) {
#if __CUDA_ARCH__ >= 900
  publish_writes();
  __syncwarp();
  if (Simt::lane() == 0) {
    FERRULE_UNROLL
    for (int i = 0; i < count; ++i)
      asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
                   "r"(i * kAtomRowBytes), "r"(row), "r"(0), "r"(shared_address(atoms[i]))
                   : "memory");
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
  }
  __syncwarp();
#endif
}

}  // namespace ferrule::cuda
