// The dequantising GEMM's mainloop on Hopper: `wgmma`, with weights from registers and tokens from a ring of up to four
// stages in shared memory, which TMA fills.
//
// No barrier ties the warp groups together, so one dequantises while another multiplies. The last warp to finish with a
// stage of tokens starts its refill.
#pragma once

#include "backends/cuda/gemm/dequant_fragments.cuh"
#include "backends/cuda/primitives/wgmma.cuh"

namespace ferrule::cuda {

template <int kTokens>
class Mainloop {
 public:
  static constexpr int kStageBytes = kTokens / 8 * kOctetBytes;

  /// `tokens` points at the first of `steps` steps. A barrier must come between this constructor and `start`.
  FERRULE_INLINE Mainloop(const DequantGemmArgs& args, DequantGemmHeader<kTokens>& header, const uint8_t* tokens,
                          int count, int steps)
      : args_(args), header_(header), tokens_(tokens), bytes_(ceil_div(count, 8) * kOctetBytes), steps_(steps) {
    if (Simt::thread() >= args.token_stages) return;
    header.releases[Simt::thread()] = 0;
    header.full[Simt::thread()].reset();
  }

  FERRULE_INLINE void start() const {
    if (Simt::thread() < args_.token_stages) fill(Simt::thread(), Simt::thread());
  }

  FERRULE_INLINE void multiply(Array<float, kTokens / 2>& sums, Fragments fragments, int step) {
    header_.full[place_.stage].await(place_.parity);
    // The wgmma descriptor, in units of 16 bytes: the address, and the strides between 8 x 8 matrices along K and N.
    const uint64_t tokens = (shared_address(stage_bytes(place_.stage)) & 0x3ffff) >> 4 | kMatrixBytes / 16 << 16 |
                            uint64_t{kOctetBytes / 16} << 32;
    FERRULE_UNROLL
    for (int i = 0; i < 4 * formats::kSliceWords; ++i) asm volatile("" : "+r"(fragments[i / 4][i % 4]));
    wgmma_fence();
    FERRULE_UNROLL
    for (int i = 0; i < formats::kSliceWords; ++i)
      start_tokens<BFloat16>(sums, fragments[i], tokens + i * 2 * kMatrixBytes / 16);
    wgmma_commit();
    wgmma_wait<0>();
    FERRULE_UNROLL
    for (int i = 0; i < kTokens / 2; ++i) asm volatile("" : "+f"(sums[i]));

    const int next = step + args_.token_stages;
    const unsigned last_warp = Simt::threads() / Simt::kLanes - 1;
    if (Simt::lane() == 0 && next < steps_ && atomicInc(&header_.releases[place_.stage], last_warp) == last_warp)
      fill(place_.stage, next);
    __syncwarp();
    place_.advance(args_.token_stages);
  }

 private:
  FERRULE_INLINE uint8_t* stage_bytes(int stage) const {
    return reinterpret_cast<uint8_t*>(&header_ + 1) + stage * kStageBytes;
  }

  FERRULE_INLINE void fill(int stage, int step) const {
    if (step >= steps_) return;
    header_.full[stage].expect(bytes_);
    header_.full[stage].copy(stage_bytes(stage), tokens_ + int64_t{step} * kStageBytes, bytes_);
  }

  const DequantGemmArgs& args_;
  DequantGemmHeader<kTokens>& header_;
  const uint8_t* tokens_;
  int bytes_;
  int steps_;
  RingPlace place_;
};

}  // namespace ferrule::cuda
