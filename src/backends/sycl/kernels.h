// All the kernels of one sub-group width.
#pragma once

#include "backends/simt/kernels.h"
#include "backends/sycl/products.h"
#include "backends/sycl/simt_layer.h"

namespace ferrule::intel {

template <int kLanes>
struct Products {
  /// Up to here, reading a matrix again for each token costs less than decoding it to memory.
  static bool prefers_matvec(const MatmulArgs& args) { return args.out.count <= 8 * args.experts; }

  static Kernel choose(const MatmulArgs& args, const Queue& queue) {
    using Matmul = simt::Matmul<Simt<kLanes>>;
    const int columns = facts(queue).xmx_columns;
    if (columns == 16) return Matmul::template kernel<xmx_product<16>>("xmx_matmul", args);
    if (columns == 8) return Matmul::template kernel<xmx_product<8>>("xmx_matmul", args);
    return Matmul::template kernel<sub_group_product<kLanes>>("sub_group_matmul", args);
  }
};

template <int kLanes>
Kernel choose(int args_kind, const void* args, const Queue& queue) {
  return choose_kernel<simt::Kernels<Simt<kLanes>, Products<kLanes>>>(args_kind, args, queue);
}

}  // namespace ferrule::intel
