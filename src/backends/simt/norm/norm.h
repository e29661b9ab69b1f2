// The norm and FP8 kernels. Each joins a source of rows to a sink, and gives a row to a team of threads. See teams.h.
#pragma once

#include "backends/simt/norm/layer_norm.h"
#include "backends/simt/norm/row_sinks.h"
#include "kernel/define.h"

namespace ferrule::simt {

template <class Simt, class Source, class Sink>
struct RowKernel {
  static constexpr bool kStreams = !requires { Source::kInputs; };
  static constexpr int kMaxThreads = 1024;
  static constexpr bool kDependentLaunch = true;
  static constexpr bool kWantsRegisters = true;
  /// With one 16-bit input and 48 registers, five work-groups (blocks) of 256 threads fit a core (SM), and not four.
  static constexpr int kRegisters = requires { requires Source::kInputs == 1 && Source::kValueBytes == 2; } ? 48 : 0;
  Teams teams;
  Source source;
  Sink sink;

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const Member member = teams.member(simt);
    simt.await_earlier_kernels();
    if constexpr (kStreams) {
      sink.stream(simt, member, source.open(simt, member));
    } else {
      // Quantising to FP8 keeps a team from loading for a long time, so the team prefetches a later team's row.
      if constexpr (std::is_same_v<Sink, Fp8Sink> && Source::kInputs == 1) {
        if (member.number == 0 && member.row < teams.rows - teams.ahead)
          prefetch_row(simt, source.rows(), member.row + teams.ahead);
      }
      sink.store(simt, member, source);
    }
  }
};

template <class Simt>
class RowKernels {
 public:
  static Kernel choose(const NormArgs& args, const Queue& queue) {
    const bool gated = args.gate.exists();
    if (!can_hold(args, queue) || !args.out.aligned_to(16)) {
      return make_kernel<norm<StreamedNorm>>(gated ? "streaming_gated_norm" : "streaming_norm");
    }
    return visit_norm(args, [&]<class T, NormForm kForm> {
      return make_kernel<norm<HeldNorm<T, kForm>>>(gated ? "gated_norm" : "norm");
    });
  }

  static Kernel choose(const LayerNormArgs& args, const Queue& queue) {
    if (!fits(args.x, queue) || !in_packs(args.x) || !in_packs(args.weight) || !in_packs(args.bias) ||
        !in_packs(args.out))
      return make_kernel<layer_norm<StreamedLayerNorm>>("streaming_layer_norm");
    return visit_float_type(args.x.dtype,
                            []<class T>(T) { return make_kernel<layer_norm<HeldLayerNorm<T>>>("layer_norm"); });
  }

  static Kernel choose(const NormFp8Args& args, const Queue& queue) {
    const NormArgs& norm = args.norm;
    if (!can_hold(norm, queue) || !fp8_sink(norm.out, args.scales, queue).can_hold()) {
      return make_kernel<norm_fp8<StreamedNorm>>("streaming_norm_fp8");
    }
    return visit_norm<false>(
        norm, [&]<class T, NormForm kForm> { return make_kernel<norm_fp8<HeldNorm<T, kForm>>>("norm_fp8"); });
  }

  static Kernel choose(const Fp8Args& args, const Queue& queue) {
    const bool holds = fits(args.codes, queue) && in_packs(args.x) && in_packs(args.tail) &&
                       fp8_sink(args.codes, args.scales, queue).can_hold();
    if (!holds) return make_kernel<fp8<StreamedValues>>("streaming_fp8");
    return visit_float_type(args.x.dtype, []<class T>(T) { return make_kernel<fp8<HeldValues<T>>>("fp8"); });
  }

 private:
  static bool in_packs(const Rows& rows) { return rows.width % kPack == 0 && rows.aligned_to(16); }

  static bool fits(const Rows& rows, const Queue& queue) {
    return rows.width <= Simt::limits(queue).max_threads * kHeldPacks * kPack;
  }

  static bool can_hold(const NormArgs& args, const Queue& queue) {
    return fits(args.x, queue) && in_packs(args.x) && in_packs(args.weight) && in_packs(args.gate) &&
           in_packs(args.residual) && in_packs(args.total) && (!args.gate.exists() || args.gate.dtype == args.x.dtype);
  }

  static Fp8Sink fp8_sink(const Rows& codes, const Fp8Scales& scales, const Queue& queue) {
    return Fp8Sink::of<Simt>(codes, scales, Teams::of<Simt>(codes, queue));
  }

  template <class Source, class Sink>
  static void launch(const Rows& out, const Source& source, const Sink& sink, const Queue& queue) {
    const Teams teams = Teams::of<Simt>(out, queue);
    Simt::launch(queue, teams.grid(), RowKernel<Simt, Source, Sink>{teams, source, sink});
  }

  template <class Source>
  static void norm(const NormArgs& args, const Queue& queue) {
    launch(args.out, Source(args), FloatSink{args.out}, queue);
  }

  template <class Source>
  static void layer_norm(const LayerNormArgs& args, const Queue& queue) {
    launch(args.out, Source{args}, FloatSink{args.out}, queue);
  }

  template <class Source>
  static void norm_fp8(const NormFp8Args& args, const Queue& queue) {
    launch(args.norm.out, Source(args.norm), fp8_sink(args.norm.out, args.scales, queue), queue);
  }

  template <class Source>
  static void fp8(const Fp8Args& args, const Queue& queue) {
    launch(args.codes, Source{args.x, args.tail}, fp8_sink(args.codes, args.scales, queue), queue);
  }
};

}  // namespace ferrule::simt
