// The fused product's multiplication on Hopper: wgmma, with weights from registers and tokens from local memory.
//
// No barrier ties the warp groups together, so one decodes while another multiplies. The last warp to finish with a
// stage of tokens starts its refill.
#pragma once

#include "backends/cuda/fragments.cuh"

namespace ferrule::cuda {

#define FERRULE_EIGHT_SUMS(i)                                                                        \
  "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3]), "+f"(sums[(i) + 4]), \
      "+f"(sums[(i) + 5]), "+f"(sums[(i) + 6]), "+f"(sums[(i) + 7])

FERRULE_INLINE void start_product(Array<float, 32>& sums, const Array<uint32_t, 4>& rows, uint64_t tokens) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, "
      "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31 "
      "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
      : FERRULE_EIGHT_SUMS(0), FERRULE_EIGHT_SUMS(8), FERRULE_EIGHT_SUMS(16), FERRULE_EIGHT_SUMS(24)
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "l"(tokens));
}

FERRULE_INLINE void start_product(Array<float, 64>& sums, const Array<uint32_t, 4>& rows, uint64_t tokens) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, "
      "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, "
      "%42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, "
      "%62, %63 "
      "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
      : FERRULE_EIGHT_SUMS(0), FERRULE_EIGHT_SUMS(8), FERRULE_EIGHT_SUMS(16), FERRULE_EIGHT_SUMS(24),
        FERRULE_EIGHT_SUMS(32), FERRULE_EIGHT_SUMS(40), FERRULE_EIGHT_SUMS(48), FERRULE_EIGHT_SUMS(56)
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "l"(tokens));
}

#undef FERRULE_EIGHT_SUMS

template <int kTokens>
class Engine {
 public:
  static constexpr int kStageBytes = kTokens / 8 * kOctetBytes;

  /// `tokens` are those of the first of `steps` steps. A barrier must come between this and `start`.
  FERRULE_INLINE Engine(const FusedArgs& args, FusedHeader<kTokens>& header, const uint8_t* tokens, int count,
                        int steps)
      : args_(args), header_(header), tokens_(tokens), bytes_(ceil_div(count, 8) * kOctetBytes), steps_(steps) {
    if (Simt::thread() >= args.token_stages) return;
    header.releases[Simt::thread()] = 0;
    header.arrivals[Simt::thread()].reset();
  }

  FERRULE_INLINE void start() const {
    if (Simt::thread() < args_.token_stages) fill(Simt::thread(), Simt::thread());
  }

  FERRULE_INLINE void multiply(Array<float, kTokens / 2>& sums, Fragments fragments, int step) {
    header_.arrivals[stage_].await(parity_);
    // The address, the distance between matrices along a row, and that between their octets, all in 16 bytes.
    const uint64_t tokens = (local_address(stage_bytes(stage_)) & 0x3ffff) >> 4 | kMatrixBytes / 16 << 16 |
                            uint64_t{kOctetBytes / 16} << 32;
    FERRULE_UNROLL
    for (int i = 0; i < 4 * formats::kSliceWords; ++i) asm volatile("" : "+r"(fragments[i / 4][i % 4]));
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    FERRULE_UNROLL
    for (int i = 0; i < formats::kSliceWords; ++i)
      start_product(sums, fragments[i], tokens + i * 2 * kMatrixBytes / 16);
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    FERRULE_UNROLL
    for (int i = 0; i < kTokens / 2; ++i) asm volatile("" : "+f"(sums[i]));

    const int next = step + args_.token_stages;
    const unsigned last_warp = Simt::threads() / Simt::kLanes - 1;
    if (Simt::lane() == 0 && next < steps_ && atomicInc(&header_.releases[stage_], last_warp) == last_warp)
      fill(stage_, next);
    __syncwarp();
    if (++stage_ < args_.token_stages) return;
    stage_ = 0;
    parity_ ^= 1;
  }

 private:
  FERRULE_INLINE uint8_t* stage_bytes(int stage) const {
    return reinterpret_cast<uint8_t*>(&header_ + 1) + stage * kStageBytes;
  }

  FERRULE_INLINE void fill(int stage, int step) const {
    if (step >= steps_) return;
    header_.arrivals[stage].expect(bytes_);
    header_.arrivals[stage].copy(stage_bytes(stage), tokens_ + int64_t{step} * kStageBytes, bytes_);
  }

  const FusedArgs& args_;
  FusedHeader<kTokens>& header_;
  const uint8_t* tokens_;
  int bytes_;
  int steps_;
  int stage_ = 0;
  int parity_ = 0;
};

}  // namespace ferrule::cuda
