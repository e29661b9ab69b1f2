// A team's pipeline of tokens through shared memory, for `wgmma`. TMA fills the stages.
//
// There is no producer warp, which would cost the others registers: the last warp to finish with a stage refills it.
#pragma once

#include "backends/cuda/gemm/wgmma_gemm_layout.h"
#include "backends/cuda/primitives/wgmma.cuh"

namespace ferrule::cuda {

struct TokenBarriers {
  Mbarrier full[kMaxTokenStages];
  uint32_t releases[kMaxTokenStages];
};

/// A stage has `kAtoms` atoms, and a chunk of the weight needs `kChunkStages` stages.
template <int kAtoms, int kChunkStages>
class TokenRing {
 public:
  static FERRULE_INLINE int bytes(const WgmmaGemmArgs& args) { return args.token_stages * kAtoms * atom_bytes(args); }

  /// The team takes `chunks` chunks, from `first_chunk` on.
  FERRULE_INLINE TokenRing(const WgmmaGemmArgs& args, uint8_t* stages, TokenBarriers& barriers, int first_token,
                           int first_chunk, int chunks)
      : args_(args),
        stages_(stages),
        barriers_(barriers),
        first_token_(first_token),
        first_chunk_(first_chunk),
        count_(chunks * kChunkStages) {}

  /// A barrier must come between this and `start`.
  FERRULE_INLINE void reset() const {
    if (member() >= args_.token_stages) return;
    barriers_.releases[member()] = 0;
    barriers_.full[member()].reset();
  }

  FERRULE_INLINE void start() const {
    if (member() < min_of(args_.token_stages, count_)) fill(member(), member());
  }

  FERRULE_INLINE void await() const { barriers_.full[place_.stage].await(place_.parity); }

  /// wgmma's descriptor for 16 values of the current stage.
  FERRULE_INLINE uint64_t operand(int atom, int step) const {
    return first_tile_.moved((place_.stage * kAtoms + atom) * (kAtomRowBytes / 16) * args_.box_tokens).channels(step);
  }

  FERRULE_INLINE void advance() {
    previous_ = place_.stage;
    refill_ = number_++ + args_.token_stages;
    place_.advance(args_.token_stages);
  }

  /// The warp's multiplications with the stage before the current one have ended.
  FERRULE_INLINE void release_previous() const {
    if (refill_ < count_ && Simt::lane() == 0 &&
        atomicInc(&barriers_.releases[previous_], args_.last_warp) == args_.last_warp)
      fill(previous_, refill_);
    __syncwarp();
  }

 private:
  static FERRULE_INLINE int atom_bytes(const WgmmaGemmArgs& args) { return args.box_tokens * kAtomRowBytes; }
  FERRULE_INLINE int member() const { return Simt::thread() & ((kWarpGroup << args_.group_shift) - 1); }

  FERRULE_INLINE void fill(int stage, unsigned number) const {
    const int chunk = first_chunk_ + static_cast<int>(number / kChunkStages) * args_.parts;
    const int first_atom = (chunk * kChunkStages + static_cast<int>(number % kChunkStages)) * kAtoms;
    Mbarrier& barrier = barriers_.full[stage];
    barrier.expect(kAtoms * atom_bytes(args_));
    FERRULE_UNROLL
    for (int atom = 0; atom < kAtoms; ++atom) {
      barrier.copy_box(stages_ + (stage * kAtoms + atom) * atom_bytes(args_), args_.tokens,
                       (first_atom + atom) * kAtomRowBytes, first_token_, 0);
    }
  }

  const WgmmaGemmArgs& args_;
  uint8_t* stages_;
  TokenBarriers& barriers_;
  int first_token_;
  int first_chunk_;
  int count_;  // Of all the contents that the stages get.
  SwizzledTile<8> first_tile_{stages_};
  RingPlace place_;
  int number_ = 0;  // Of the current stage's contents.
  int previous_ = 0;
  int refill_ = INT32_MAX;
};

}  // namespace ferrule::cuda
