// The choice of GEMM. An instruction set that adds only to the int8 products compiles this, and no other kernel.
#pragma once

#include "backends/cpu/attention/rope.h"
#include "backends/cpu/gemm/float_gemm.h"
#include "backends/cpu/gemm/fused_driver.h"
#include "backends/cpu/gemm/int8_gemm.h"
#include "formats/all.h"

namespace ferrule::cpu {

inline const GemmSteps* no_steps(const MatmulArgs& /*args*/, const Queue& /*queue*/) { return nullptr; }

/// `kChoose` gives the other stages of a fused product. `kBf16Steps` may have a faster GEMM for bf16 operands.
template <class Simd, decltype(Backend::choose) kChoose, decltype(&no_steps) kBf16Steps = no_steps>
struct GemmKernels {
  static Kernel choose(const MatmulArgs& args, const Queue& queue) {
    const char* name = args.x.count == 1 ? "matvec" : "matmul";
    if (formats::is_float_type(args.weight.type))
      name = kBf16Steps(args, queue) != nullptr ? "bf16_matmul" : "float_matmul";
    return make_kernel<multiply>(name, gemm_scratch_bytes(*gemm_steps(args, queue), args));
  }

  static Kernel choose(const FusedMatmulArgs& args, const Queue& /*queue*/) {
    if (args.has_rope() && args.rope.q.width % kPanelRows != 0) return {};
    return make_kernel<multiply_fused>(args.first().x.count == 1 ? "fused_matvec" : "fused_matmul",
                                       fused_scratch_bytes(kFusedSteps, args));
  }

 private:
  static const GemmSteps* gemm_steps(const MatmulArgs& args, const Queue& queue) {
    if (const GemmSteps* steps = kBf16Steps(args, queue)) return steps;
    const QuantType type = args.weight.type;
    if (formats::is_float_type(type))
      return visit_float_type(formats::float_dtype(type), []<class W>(W) { return &kStepsOf<FloatMatmul<Simd, W>>; });
    return formats::visit_format(type, []<class Format>(Format) { return &kStepsOf<Matmul<Simd, Format>>; });
  }

  /// The parts of a fused product share their prepared tokens, so no part's size may choose its kernel.
  static const GemmSteps* fused_steps(const MatmulArgs& args) { return gemm_steps(args, {.is_batch_invariant = true}); }

  static void rotate(const RopeArgs& args, int64_t first_head, int64_t end_head) {
    on_float_type(args.q.dtype,
                  [&]<class T>(T) { rotate_heads<Simd, T>(args, 0, args.cos.count, first_head, end_head); });
  }

  static void multiply(const MatmulArgs& args, const Queue& queue) { run_gemm(*gemm_steps(args, queue), args, queue); }

  static void multiply_fused(const FusedMatmulArgs& args, const Queue& queue) { run_fused(kFusedSteps, args, queue); }

  static constexpr FusedSteps kFusedSteps{fused_steps, kChoose, rotate};
};

}  // namespace ferrule::cpu
