// All the kernels of one sub-group width.
#pragma once

#include "backends/simt/deltanet/delta_rule.h"
#include "backends/simt/gemm/fused_gemv.h"
#include "backends/simt/kernels.h"
#include "backends/sycl/primitives/sub_group_tile.h"
#include "backends/sycl/xmx_check.h"

namespace ferrule::intel {

template <int kLanes>
struct MatrixKernels {
  static bool prefers_matvec(const MatmulArgs& args, const Queue& queue) { return prefers_gemv(args, queue); }

  static Kernel choose(const MatmulArgs& args, const Queue& queue) {
    using Matmul = simt::Matmul<Simt<kLanes>>;
    // The tiles take bf16.
    if (!args.may_round && (args.x.dtype != DType::kBFloat16 || args.weight.type != QuantType::kBF16)) return {};
    const int columns = xmx_verdict(queue).columns;
    if (columns == 16) return Matmul::template kernel<xmx_gemm<16>>("xmx_matmul", args);
    if (columns == 8) return Matmul::template kernel<xmx_gemm<8>>("xmx_matmul", args);
    return Matmul::template kernel<sub_group_gemm<kLanes>>("sub_group_matmul", args);
  }

  static Kernel fused(const FusedMatmulArgs& args, const Queue& queue) {
    return simt::fused_matvec<Simt<kLanes>>(args, queue);
  }

  template <class Args, class View = simt::FlashView<Args>>
  static Kernel flash(const Args& args, const Queue& queue) {
    if (simt::FlashLayout::of(simt::flash_view(args), facts(queue).limits).rows == 0) return {};
    if (args.out.dtype == DType::kFloat16)
      return tiles<View, sub_group_flash<kLanes, Half, View>>("sub_group_flash", args, queue);
    const int columns = xmx_verdict(queue).columns;
    if (columns == 16) return tiles<View, xmx_flash<16, View>>("xmx_flash", args, queue);
    if (columns == 8) return tiles<View, xmx_flash<8, View>>("xmx_flash", args, queue);
    return tiles<View, sub_group_flash<kLanes, BFloat16, View>>("sub_group_flash", args, queue);
  }

  static Kernel index_tiles(const IndexerArgs& args, const Queue& queue) {
    const auto on_lanes = [&]<class T>(T) {
      return simt::indexer_kernel<Simt<kLanes>, simt::IndexTiles<Simt<kLanes>, SubGroupTile<kLanes, T>>::launch>(
          "sub_group_index", args);
    };
    if (args.q.dtype == DType::kFloat16) return on_lanes(Half{});
    const int columns = xmx_verdict(queue).columns;
    if (columns == 16) return simt::indexer_kernel<Simt<kLanes>, xmx_index<16>>("xmx_index", args);
    if (columns == 8) return simt::indexer_kernel<Simt<kLanes>, xmx_index<8>>("xmx_index", args);
    return on_lanes(BFloat16{});
  }

  static Kernel choose(const DeltaRuleArgs& args, const Queue& queue) {
    using Rule = simt::DeltaRule<Simt<kLanes>>;
    const int columns = xmx_verdict(queue).columns;
    if (columns == 16) return Rule::template kernel<xmx_chunks<16>>("xmx_chunks", args, queue);
    if (columns == 8) return Rule::template kernel<xmx_chunks<8>>("xmx_chunks", args, queue);
    return Rule::template kernel<simt::run_delta_chunks<Simt<kLanes>, SubGroupTile<kLanes, BFloat16>>>(
        "sub_group_chunks", args, queue);
  }

 private:
  template <class Args, Flash<Args> kLaunch>
  struct Tiles : simt::FlashTiles<Simt<kLanes>, SubGroupTile<kLanes, BFloat16>, Args> {
    static void launch(const simt::FlashWork<Args>& work, const Queue& queue) { kLaunch(work, queue); }
  };

  template <class View, Flash<View> kLaunch, class Args>
  static Kernel tiles(const char* name, const Args& args, const Queue& queue) {
    return simt::flash_kernel<Simt<kLanes>, Tiles<View, kLaunch>>(name, args, queue);
  }
};

template <int kLanes>
Kernel choose(int args_kind, const void* args, const Queue& queue) {
  return choose_kernel<simt::Kernels<Simt<kLanes>, MatrixKernels<kLanes>>>(args_kind, args, queue);
}

}  // namespace ferrule::intel
