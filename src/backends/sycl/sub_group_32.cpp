#include "backends/sycl/kernels.h"
#include "backends/sycl/sub_group_engine.h"

namespace ferrule::intel {

template Kernel choose<32>(int args_kind, const void* args, const Queue& queue);
template void sub_group_product<32>(const simt::TileProductArgs& args, const Queue& queue);
template void sub_group_flash<32, BFloat16>(const simt::FlashWork<MlaPrefillArgs>& work, const Queue& queue);

}  // namespace ferrule::intel
