#include "backends/sycl/gemm/sub_group_mainloop.h"
#include "backends/sycl/kernels.h"

namespace ferrule::intel {

template Kernel choose<16>(int args_kind, const void* args, const Queue& queue);
template void sub_group_gemm<16>(const simt::TiledGemmArgs& args, const Queue& queue);
template void sub_group_flash<16, BFloat16>(const simt::FlashWork<MlaPrefillArgs>& work, const Queue& queue);

static void skip_chunks(const simt::DeltaChunks& /*chunks*/, const Queue& /*queue*/) {}

// Here, because a kernel can be built in only one file.
void step_short_sequences(const DeltaRuleArgs& args, const Queue& queue) {
  const Kernel steps = simt::DeltaRule<Simt<16>>::kernel<skip_chunks>("", args, queue);
  if (const ErrorText error = steps.run(&args, queue)) throw std::runtime_error(error);
}

}  // namespace ferrule::intel
