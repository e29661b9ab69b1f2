// The choice of kernel. Each instruction set compiles this once, in a file of its own.
#pragma once

#include <concepts>

#include "backends/cpu/attention/cos_sin.h"
#include "backends/cpu/attention/decode.h"
#include "backends/cpu/attention/prefill.h"
#include "backends/cpu/attention/rope.h"
#include "backends/cpu/deltanet/conv.h"
#include "backends/cpu/deltanet/delta_rule.h"
#include "backends/cpu/gemm/kernels.h"
#include "backends/cpu/memory.h"
#include "backends/cpu/mla/indexer.h"
#include "backends/cpu/mla/mla.h"
#include "backends/cpu/moe/moe.h"
#include "backends/cpu/norm/fp8.h"
#include "backends/cpu/norm/layer_norm.h"
#include "backends/cpu/quant/dequantize.h"
#include "backends/cpu/quant/quantize.h"
#include "backends/cpu/quant/repack.h"
#include "backends/cpu/sample/sample.h"
#include "kernel/define.h"

namespace ferrule::cpu {

template <class Simd>
struct Kernels {
  static Kernel choose(const CopyArgs& /*args*/, const Queue& /*queue*/) { return make_kernel<copy>("copy"); }

  static Kernel choose(const FillArgs& /*args*/, const Queue& /*queue*/) { return make_kernel<fill>("fill"); }

  static Kernel choose(const ReadProbeArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<read_probe<Simd>>("read_probe");
  }

  static Kernel choose(const NormArgs& args, const Queue& /*queue*/) {
    return visit_norm(args, [&]<class T, NormForm kForm> {
      return make_kernel<norm<Simd, T, kForm>>(args.gate.exists() ? "gated_norm" : "norm");
    });
  }

  static Kernel choose(const LayerNormArgs& args, const Queue& /*queue*/) {
    return visit_float_type(args.x.dtype, []<class T>(T) { return make_kernel<layer_norm<Simd, T>>("layer_norm"); });
  }

  static Kernel choose(const GateArgs& args, const Queue& /*queue*/) {
    return visit_float_type(args.out.dtype, [&]<class T>(T) { return gate_kernel<Simd, T>(args); });
  }

  static Kernel choose(const Fp8Args& args, const Queue& /*queue*/) {
    return visit_float_type(args.x.dtype, []<class T>(T) { return make_kernel<Fp8<Simd, T>::quantize>("fp8"); });
  }

  static Kernel choose(const NormFp8Args& args, const Queue& /*queue*/) {
    return visit_norm<false>(
        args.norm, []<class T, NormForm kForm> { return make_kernel<Fp8<Simd, T>::template norm<kForm>>("norm_fp8"); });
  }

  static Kernel choose(const DequantizeArgs& args, const Queue& /*queue*/) {
    if (formats::is_float_type(args.weight.type)) return make_kernel<convert_rows<Simd>>("convert");
    return formats::visit_format(args.weight.type,
                                 []<class Format>(Format) { return make_kernel<dequantize<Simd, Format>>("decode"); });
  }

  static Kernel choose(const QuantizeArgs& args, const Queue& /*queue*/) {
    return formats::visit_format(args.type, []<class Format>(Format) {
      if constexpr (Format::kCanQuantize) return make_kernel<quantize<Simd, Format>>("encode");
      return Kernel{};
    });
  }

  static Kernel choose(const RepackArgs& args, const Queue& /*queue*/) {
    if (args.layout == args.weight.layout) return make_kernel<copy_rows>("copy_rows");
    return formats::visit_format(args.weight.type,
                                 []<class Format>(Format) { return make_kernel<repack<Simd, Format>>("repack"); });
  }

  static Kernel choose(const RopeArgs& args, const Queue& /*queue*/) {
    return visit_float_type(args.q.dtype, []<class T>(T) { return make_kernel<rope<Simd, T>>("rope"); });
  }

  /// The stages run in turn, since the CPU has no launch to save.
  static void norm_rope(const NormRopeArgs& args, const Queue& queue) {
    for (const NormArgs& each : args.norms) {
      if (each.out.exists()) choose(each, queue).run(&each, queue);
    }
    on_float_type(args.rope.q.dtype, [&]<class T>(T) { rope<Simd, T>(args.rope, queue); });
  }

  static Kernel choose(const NormRopeArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<norm_rope>("norm_rope");
  }

  static Kernel choose(const CosSinArgs& args, const Queue& /*queue*/) {
    return visit_float_type(args.cos.dtype, []<class T>(T) { return make_kernel<cos_sin<Simd, T>>("cos_sin"); });
  }

  template <class Args, auto kRun>
  static void attend(const Args& args, const Queue& queue) {
    kRun(HostAttention::checked(args), queue);
  }

  template <std::derived_from<AttentionArgs> Args>
  static Kernel choose(const Args& args, const Queue& queue) {
    if (PrefillAttention<Simd>::suits(args, queue))
      return make_kernel<attend<Args, PrefillAttention<Simd>::run>>("prefill_attention");
    return visit_value_type(args.keys.dtype, [&]<class T>(T) {
      using Decode = DecodeAttention<Simd, T>;
      return make_kernel<attend<Args, Decode::run>>("decode_attention",
                                                    Decode::split_of(args, queue).bytes(args.out.count));
    });
  }

  static Kernel choose(const TopExpertsArgs& args, const Queue& /*queue*/) {
    return visit_float_type(args.logits.dtype,
                            []<class T>(T) { return make_kernel<top_experts<Simd, T>>("top_experts"); });
  }

  static Kernel choose(const WriteCacheArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<write_cache<Simd>>("write_cache");
  }

  static Kernel choose(const GatherCacheArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<gather_cache<Simd>>("gather_cache");
  }

  static Kernel choose(const PlanArgs& /*args*/, const Queue& /*queue*/) { return make_kernel<make_plan>("plan"); }

  static Kernel choose(const MlaDecodeArgs& args, const Queue& /*queue*/) {
    // With 16 heads, half of a wider panel's lanes would idle.
    if (args.sequence_rows() <= 16)
      return MlaDecode<Simd, BlockAttention<Simd, MlaDecodeArgs, 16>>::kernel("query_lanes", args);
    return MlaDecode<Simd, BlockAttention<Simd, MlaDecodeArgs>>::kernel("query_lanes", args);
  }

  static Kernel choose(const SlotTableArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<slot_table>("slot_table");
  }

  static Kernel choose(const IndexerArgs& args, const Queue& /*queue*/) {
    return make_kernel<Indexer<Simd>::run>("head_lanes", args.scratch_bytes());
  }

  static Kernel choose(const MlaPrefillArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<mla_prefill<Simd>>("query_lanes");
  }

  static Kernel choose(const MergeArgs& args, const Queue& /*queue*/) {
    return visit_float_type(args.result.out.dtype, []<class T>(T) { return make_kernel<merge<Simd, T>>("merge"); });
  }

  static Kernel choose(const ConvArgs& args, const Queue& /*queue*/) {
    return visit_float_type(args.out.dtype, [&]<class T>(T) {
      return args.width == 4 ? make_kernel<Conv<Simd, T, 4>::run>("conv") : make_kernel<Conv<Simd, T, 0>::run>("conv");
    });
  }

  static Kernel choose(const DeltaRuleArgs& args, const Queue& /*queue*/) {
    return make_kernel<DeltaRule<Simd>::run>(DeltaRule<Simd>::has_chunks(args) ? "delta_chunks" : "delta_steps");
  }

  static Kernel choose(const ExpertScoresArgs& args, const Queue& /*queue*/) {
    return visit_float_type(args.logits.dtype,
                            []<class T>(T) { return make_kernel<expert_scores<Simd, T>>("expert_scores"); });
  }

  static Kernel choose(const CombineArgs& args, const Queue& /*queue*/) {
    return visit_float_type(args.out.dtype, []<class T>(T) { return make_kernel<combine<Simd, T>>("combine"); });
  }

  static Kernel choose(const SampleArgs& args, const Queue& /*queue*/) {
    return visit_float_type(args.logits.dtype, [&]<class T>(T) {
      return make_kernel<SampledRow<Simd, T>::run>("sample", SampledRow<Simd, T>::scratch_bytes(args));
    });
  }

  static Kernel choose(const AppendTokensArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<append_on_host>("append_tokens");
  }

  template <class Args>
    requires std::is_same_v<Args, MatmulArgs> || std::is_same_v<Args, FusedMatmulArgs>
  static Kernel choose(const Args& args, const Queue& queue) {
    return GemmKernels<Simd, choose_kernel<Kernels>>::choose(args, queue);
  }
};

}  // namespace ferrule::cpu
