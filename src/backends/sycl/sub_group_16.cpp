#include "backends/sycl/gemm/sub_group_mainloop.h"
#include "backends/sycl/kernels.h"

namespace ferrule::intel {

template Kernel choose<16>(int args_kind, const void* args, const Queue& queue);
template void sub_group_gemm<16>(const simt::TiledGemmArgs& args, const Queue& queue);
template void sub_group_flash<16, BFloat16>(const simt::FlashWork<MlaPrefillArgs>& work, const Queue& queue);

}  // namespace ferrule::intel
