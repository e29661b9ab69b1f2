// The choice of GEMM. An instruction set that adds only to the int8 products compiles this, and no other kernel.
#pragma once

#include "backends/cpu/attention/rope.h"
#include "backends/cpu/gemm/float_gemm.h"
#include "backends/cpu/gemm/fused_driver.h"
#include "backends/cpu/gemm/int8_gemm.h"
#include "formats/all.h"

namespace ferrule::cpu {

/// `kChoose` gives the other stages of a fused product.
template <class Simd, decltype(Backend::choose) kChoose>
struct GemmKernels {
  static Kernel choose(const MatmulArgs& args, const Queue& /*queue*/) {
    const char* name = args.x.count == 1 ? "matvec" : "matmul";
    return make_kernel<multiply>(formats::is_float_type(args.weight.type) ? "float_matmul" : name,
                                 gemm_scratch_bytes(*gemm_steps(args.weight.type), args));
  }

  static Kernel choose(const FusedMatmulArgs& args, const Queue& /*queue*/) {
    if (args.has_rope() && args.rope.q.width % kPanelRows != 0) return {};
    return make_kernel<multiply_fused>(args.first().x.count == 1 ? "fused_matvec" : "fused_matmul",
                                       fused_scratch_bytes(kFusedSteps, args));
  }

 private:
  static const GemmSteps* gemm_steps(QuantType type) {
    if (formats::is_float_type(type))
      return visit_float_type(formats::float_dtype(type), []<class W>(W) { return &kStepsOf<FloatMatmul<Simd, W>>; });
    return formats::visit_format(type, []<class Format>(Format) { return &kStepsOf<Matmul<Simd, Format>>; });
  }

  static void rotate(const RopeArgs& args, int64_t first_head, int64_t end_head) {
    on_float_type(args.q.dtype,
                  [&]<class T>(T) { rotate_heads<Simd, T>(args, 0, args.cos.count, first_head, end_head); });
  }

  static void multiply(const MatmulArgs& args, const Queue& queue) {
    run_gemm(*gemm_steps(args.weight.type), args, queue);
  }

  static void multiply_fused(const FusedMatmulArgs& args, const Queue& queue) { run_fused(kFusedSteps, args, queue); }

  static constexpr FusedSteps kFusedSteps{gemm_steps, kChoose, rotate};
};

}  // namespace ferrule::cpu
