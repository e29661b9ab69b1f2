// The activations of gates.
#pragma once

#include "backends/simt/primitives/floats.h"
#include "backends/simt/primitives/packs.h"
#include "kernel/sigmoid.h"

namespace ferrule::simt {

template <class Simt>
FERRULE_INLINE Pack activated(const Simt& simt, Activation activation, const Pack& gates) {
  Pack result;
  FERRULE_UNROLL
  for (int i = 0; i < kPack; ++i) {
    const float power = simt.exp2(simt.fma(gates[i], kMinusLog2E, kSigmoidShift));
    result[i] = simt.reciprocal(power + kSigmoidUnit) * kSigmoidUnit;
    if (activation == Activation::kSilu) result[i] *= gates[i];
  }
  return result;
}

template <class Simt>
FERRULE_INLINE Pack apply_activation(const Simt& simt, ActivationFn activation, const Pack& x) {
  if (activation == ActivationFn::kNone) return x;
  Pack gates = x;
  if (activation == ActivationFn::kGelu) {
    FERRULE_UNROLL
    for (float& gate : gates.items) gate = gelu_argument(gate);
  }
  const Pack sigmoids = activated(simt, Activation::kSigmoid, gates);
  return activation == ActivationFn::kSigmoid ? sigmoids : sigmoids * x;
}

template <class Simt, class T>
struct Gate {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kDependentLaunch = true;
  GateArgs args;

  static void run(const GateArgs& args, const Queue& queue) {
    Simt::launch(queue, thread_per_run(args.out.count, args.out.width, kPack), Gate{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const RowRun run = row_run<kPack>(simt, args.out.width);
    simt.await_earlier_kernels();
    if (run.row >= args.out.count) return;
    const auto load = [&](const Rows& rows) FERRULE_INLINE_LAMBDA {
      return load_pack<T>(simt, rows.row(run.row), rows.dtype, run.first, run.count);
    };
    Pack values = load(args.gate);
    const Pack factors = args.factor.exists() ? load(args.factor) : filled<kPack>(1);
    values = apply_activation(simt, args.activation, values) * factors;
    if (args.addend.exists()) values = values + load(args.addend);
    store_pack<T>(simt, args.out.row(run.row), args.out.dtype, run.first, values, run.count);
  }
};

}  // namespace ferrule::simt
