// The choice of kernel, for every GPU back end.
#pragma once

#include <concepts>

#include "backends/simt/attention/cos_sin.h"
#include "backends/simt/attention/decode.h"
#include "backends/simt/attention/merge.h"
#include "backends/simt/attention/norm_rope.h"
#include "backends/simt/deltanet/conv.h"
#include "backends/simt/gemm/dequantize_then_gemm.h"
#include "backends/simt/gemm/float_gemv.h"
#include "backends/simt/gemm/int8_gemv.h"
#include "backends/simt/memory.h"
#include "backends/simt/mla/cache.h"
#include "backends/simt/mla/flash_rows.h"
#include "backends/simt/mla/indexer.h"
#include "backends/simt/mla/plan.h"
#include "backends/simt/mla/slot_table.h"
#include "backends/simt/moe/moe.h"
#include "backends/simt/norm/norm.h"
#include "backends/simt/quant/quantize.h"
#include "backends/simt/sample/sample.h"

namespace ferrule::simt {

/// `MatrixKernels::choose(args, queue)` gives the back end's delta rule, and its matmul unless it
/// `prefers_matvec(args, queue)` or has none. `MatrixKernels::flash(args, queue)` gives its kernel for latent
/// or paged attention, or an empty one, and `MatrixKernels::index_tiles(args, queue)` that for the indexer.
/// `MatrixKernels::fused(args, queue)` is `fused_matvec`, which a back end may build in a file of its own.
template <class Simt, class MatrixKernels>
struct Kernels {
  /// Callers may count on it: up to here a product runs with no workspace, if more slowly.
  static constexpr int kTokensWithoutWorkspace = 16;

  static Kernel choose(const CopyArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<Copy<Simt>::run>("copy");
  }

  static Kernel choose(const FillArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<FillRows<Simt>::fill>("fill");
  }

  static Kernel choose(const RepackArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<FillRows<Simt>::copy>("copy_rows");
  }

  static Kernel choose(const ReadProbeArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<ReadProbe<Simt>::run>("read_probe");
  }

  static Kernel choose(const NormArgs& args, const Queue& queue) { return RowKernels<Simt>::choose(args, queue); }

  static Kernel choose(const LayerNormArgs& args, const Queue& queue) { return RowKernels<Simt>::choose(args, queue); }

  static Kernel choose(const NormFp8Args& args, const Queue& queue) { return RowKernels<Simt>::choose(args, queue); }

  static Kernel choose(const Fp8Args& args, const Queue& queue) { return RowKernels<Simt>::choose(args, queue); }

  static Kernel choose(const GateArgs& args, const Queue& /*queue*/) {
    return visit_pack_type(args.out.dtype, {args.out, args.gate, args.factor, args.addend},
                           [&]<class T> { return make_kernel<Gate<Simt, T>::run>(args.name()); });
  }

  static Kernel choose(const DequantizeArgs& args, const Queue& /*queue*/) {
    if (formats::is_float_type(args.weight.type)) return make_kernel<ConvertRows<Simt>::run>("convert");
    return formats::visit_format(
        args.weight.type, []<class Format>(Format) { return make_kernel<Dequantize<Simt, Format>::run>("decode"); });
  }

  static Kernel choose(const QuantizeArgs& args, const Queue& /*queue*/) {
    return formats::visit_format(args.type, []<class Format>(Format) {
      if constexpr (Format::kCanQuantize) {
        return make_kernel<Quantize<Simt, Format>::run>("encode");
      } else {
        return Kernel{};
      }
    });
  }

  static Kernel choose(const RopeArgs& args, const Queue& /*queue*/) { return rope_kernel<Simt>(args); }

  static Kernel choose(const NormRopeArgs& args, const Queue& queue) { return norm_rope_kernel<Simt>(args, queue); }

  static Kernel choose(const CosSinArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<CosSin<Simt>::run>("cos_sin");
  }

  static Kernel choose(const AttentionArgs& args, const Queue& queue) { return attention_kernel<Simt>(args, queue); }

  static Kernel choose(const TopExpertsArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<TopExperts<Simt>::run>("top_experts");
  }

  static Kernel choose(const WriteCacheArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<WriteCache<Simt>::run>("write_cache");
  }

  static Kernel choose(const GatherCacheArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<GatherCache<Simt>::run>("gather_cache");
  }

  static Kernel choose(const PlanArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<Plan<Simt>::run>("plan");
  }

  static Kernel choose(const SlotTableArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<SlotTable<Simt>::run>("slot_table");
  }

  static Kernel choose(const IndexerArgs& args, const Queue& queue) {
    if (IndexBatch::suits_tiles(args, Simt::limits(queue))) return MatrixKernels::index_tiles(args, queue);
    return indexer_kernel<Simt, IndexRows<Simt>::launch>("index_rows", args);
  }

  template <class Args>
    requires std::derived_from<FlashView<Args>, FlashArgs>
  static Kernel choose(const Args& args, const Queue& queue) {
    const Kernel kernel = MatrixKernels::flash(args, queue);
    return kernel.run != nullptr ? kernel
                                 : flash_kernel<Simt, FlashRows<Simt, FlashView<Args>>>("flash_rows", args, queue);
  }

  static Kernel choose(const MergeArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<Merge<Simt>::run>("merge");
  }

  static Kernel choose(const ConvArgs& args, const Queue& /*queue*/) { return conv_kernel<Simt, 1>(args); }

  static Kernel choose(const DeltaRuleArgs& args, const Queue& queue) { return MatrixKernels::choose(args, queue); }

  static Kernel choose(const ExpertScoresArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<ExpertScores<Simt>::run>("expert_scores");
  }

  static Kernel choose(const CombineArgs& args, const Queue& /*queue*/) {
    return visit_pack_type(args.out.dtype, {args.out, args.results},
                           [&]<class T> { return make_kernel<Combine<Simt, T>::run>("combine"); });
  }

  static Kernel choose(const SampleArgs& args, const Queue& /*queue*/) {
    return visit_float_type(args.logits.dtype, []<class T>(T) { return make_kernel<Sample<Simt, T>::run>("sample"); });
  }

  static Kernel choose(const AppendTokensArgs& /*args*/, const Queue& /*queue*/) {
    return make_kernel<AppendTokens<Simt>::run>("append_tokens");
  }

  /// Only where each product would be a GEMV by itself.
  static Kernel choose(const FusedMatmulArgs& args, const Queue& queue) {
    for (int part = 0; part < args.part_count; ++part) {
      const MatmulArgs& product = args.parts[part].product;
      // A fused product with float weights has another order of sums.
      if (queue.is_batch_invariant && formats::is_float_type(product.weight.type)) return {};
      if (!MatrixKernels::prefers_matvec(product, queue)) return {};
    }
    return MatrixKernels::fused(args, queue);
  }

  static Kernel choose(const MatmulArgs& args, const Queue& queue) {
    const bool can_sort = args.experts > 0 && args.experts <= Routes::kMaxExperts;
    const bool can_index = args.x.width <= kMaxIndexedWidth || formats::is_float_type(args.weight.type);
    if (!can_sort && !can_index) return {};
    if (!can_index || (can_sort && !MatrixKernels::prefers_matvec(args, queue))) {
      const Kernel kernel = MatrixKernels::choose(args, queue);
      const bool may_switch = can_index && args.out.count <= kTokensWithoutWorkspace && !queue.is_batch_invariant;
      if (kernel.run != nullptr && (!may_switch || kernel.scratch_bytes <= queue.scratch_limit)) return kernel;
    }
    if (formats::is_float_type(args.weight.type)) return float_matvec<Simt>(args);
    return formats::visit_format(args.weight.type,
                                 []<class Format>(Format) { return make_kernel<Matvec<Simt, Format>::run>("matvec"); });
  }
};

}  // namespace ferrule::simt
