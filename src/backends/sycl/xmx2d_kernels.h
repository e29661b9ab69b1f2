// The choice among the kernels over xmx2d.h.
#pragma once

#include "backends/simt/deltanet/delta_rule.h"
#include "backends/simt/kernels.h"
#include "backends/sycl/deltanet/xmx2d_scan.h"
#include "backends/sycl/gemm/xmx2d_matmul.h"
#include "backends/sycl/matrix_kernels.h"
#include "backends/sycl/mla/xmx2d_flash.h"
#include "backends/sycl/primitives/fragment_tile.h"

namespace ferrule::intel {

/// `choose` gives an empty kernel for a call that these do not take.
template <class Xmx>
struct Xmx2dKernels {
  static Kernel choose(int args_kind, const void* args, const Queue& queue) {
    const Kernel kernel = choose_kernel<Xmx2dKernels>(args_kind, args, queue);
    // Every GPU with 2D block loads has work-groups this large.
    const bool fits =
        kernel.run != nullptr && Xmx::limits(queue).max_threads >= 512 && Xmx::limits(queue).local_bytes >= (64 << 10);
    return fits ? kernel : Kernel{};
  }

  template <class Args>
  static Kernel choose(const Args& args, const Queue& queue) {
    using View = simt::FlashView<Args>;
    if constexpr (std::is_base_of_v<FlashArgs, View>) {
      if (Xmx2dFlashLayout::of(simt::flash_view(args)).tiles == 0) return {};
      if (args.out.dtype == DType::kFloat16)
        return simt::flash_kernel<Xmx, Xmx2dFlash<Xmx, Half, View>>("xmx2d_flash", args, queue);
      return simt::flash_kernel<Xmx, Xmx2dFlash<Xmx, BFloat16, View>>("xmx2d_flash", args, queue);
    } else {
      return {};
    }
  }

  static Kernel choose(const MatmulArgs& args, const Queue& queue) {
    if (prefers_gemv(args, queue)) return {};
    const Kernel kernel = Xmx2dMatmul<Xmx>::kernel(args);
    // For few tokens, the portable choice has a kernel that needs no workspace.
    return kernel.scratch_bytes <= queue.scratch_limit || args.out.count > kTokensWithoutWorkspace ? kernel : Kernel{};
  }

  static Kernel choose(const DeltaRuleArgs& args, const Queue& queue) {
    if (!Xmx2dScan<Xmx>::suits(args, queue)) return {};
    return make_kernel<run_chunks>("xmx2d_chunks", simt::DeltaChunks{args, nullptr}.scratch_bytes());
  }

 private:
  static constexpr int kTokensWithoutWorkspace = simt::Kernels<Xmx, void>::kTokensWithoutWorkspace;

  static void run_chunks(const DeltaRuleArgs& args, const Queue& queue) {
    step_short_sequences(args, queue);
    const simt::DeltaChunks chunks{args, reinterpret_cast<BFloat16*>(queue.scratch)};
    args.gates_channels() ? simt::SolveChannels<Xmx, FragmentTile<Xmx>>::launch(chunks, queue)
                          : simt::SolveChunks<Xmx, FragmentTile<Xmx>>::launch(chunks, queue);
    Xmx2dScan<Xmx>::launch(chunks, queue);
  }
};

}  // namespace ferrule::intel
