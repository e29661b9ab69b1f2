// The variant that runs the xmx2d kernels on an emulation. Other calls take the kernels of width 16.
#include "tests/cpp/sycl/emulated_unit.h"
// The kernels come second, since the emulation keeps their loops.
#include "backends/sycl/test_variant.h"
#include "backends/sycl/xmx2d_kernels.h"
#include "tests/cpp/sycl/amx_product.h"

namespace ferrule::intel {

#ifdef FERRULE_TEST_AMX
using Product = AmxProduct;
#else
using Product = ShuffleProduct;
#endif

Kernel choose_emulated(int args_kind, const void* args, const Queue& queue) {
  return Xmx2dKernels<EmulatedUnit<Product>>::choose(args_kind, args, queue);
}

std::optional<Backend> test_variant() {
  if (std::getenv("FERRULE_TEST_XMX") == nullptr) return {};
  const auto choose_either = [](int args_kind, const void* args, const Queue& queue) {
    const Kernel kernel = choose_emulated(args_kind, args, queue);
    return kernel.run != nullptr ? kernel : choose<kFragmentSide>(args_kind, args, queue);
  };
  return Backend{"xmx_emulated", WeightLayout::kGguf, [](const Queue& queue) { return problem(queue, kFragmentSide); },
                 choose_either};
}

}  // namespace ferrule::intel
