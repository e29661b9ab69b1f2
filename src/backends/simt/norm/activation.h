// The activations of gates.
#pragma once

#include "backends/simt/primitives/floats.h"
#include "backends/simt/primitives/packs.h"
#include "kernel/activations.h"

namespace ferrule::simt {

template <class Simt>
struct PackMath {
  using Values = float;
  const Simt& simt;

  FERRULE_INLINE float sigmoid(float x) const {
    return simt.reciprocal(simt.exp2(simt.fma(x, kMinusLog2E, kSigmoidShift)) + kSigmoidUnit) * kSigmoidUnit;
  }
  FERRULE_INLINE float fma(float a, float b, float c) const { return simt.fma(a, b, c); }
  FERRULE_INLINE float exp2(float x) const { return simt.exp2(x); }
  FERRULE_INLINE float reciprocal(float x) const { return simt.reciprocal(x); }
  template <class Function>
  FERRULE_INLINE Pack map(Pack pack, const Function& function) const {
    FERRULE_UNROLL
    for (int i = 0; i < kPack; ++i) pack[i] = function(pack[i]);
    return pack;
  }
};

template <class Simt>
FERRULE_INLINE Pack activated(const Simt& simt, Activation activation, const Pack& gates) {
  Pack result;
  FERRULE_UNROLL
  for (int i = 0; i < kPack; ++i) {
    result[i] = PackMath<Simt>{simt}.sigmoid(gates[i]);
    if (activation == Activation::kSilu) result[i] *= gates[i];
  }
  return result;
}

/// For the convolution, which has SiLU, a sigmoid or neither.
template <class Simt>
FERRULE_INLINE Pack apply_activation(const Simt& simt, ActivationFn activation, const Pack& x) {
  if (activation == ActivationFn::kNone) return x;
  return activated(simt, activation == ActivationFn::kSilu ? Activation::kSilu : Activation::kSigmoid, x);
}

/// From two packs that follow each other to the even values and the odd ones.
FERRULE_INLINE void deinterleave(Pack& low, Pack& high) {
  const Pack both[2] = {low, high};
  FERRULE_UNROLL
  for (int i = 0; i < kPack; ++i) {
    low[i] = both[2 * i / kPack][2 * i % kPack];
    high[i] = both[2 * i / kPack][2 * i % kPack + 1];
  }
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
    const auto load = [&](const Rows& rows, const uint8_t* row, int64_t first) FERRULE_INLINE_LAMBDA {
      return load_pack<T>(simt, row, rows.dtype, first, rows.width - first);
    };
    Pack values = load(args.gate, args.gate.row(run.row), args.is_interleaved ? 2 * run.first : run.first);
    Pack factors = filled<kPack>(1);
    if (args.factor.exists())
      factors = load(args.factor, args.factor.row(run.row), args.is_interleaved ? 2 * run.first + kPack : run.first);
    if (args.is_interleaved) deinterleave(values, factors);
    const PackMath<Simt> math{simt};
    if (args.clamps) clamp_operands(math, args, values, factors);
    values = activate(math, args.activation, args.alpha, values) * factors;
    if (const uint8_t* addends = args.addend_row(run.row)) values = values + load(args.addend, addends, run.first);
    store_pack<T>(simt, args.out.row(run.row), args.out.dtype, run.first, values, run.count);
  }
};

}  // namespace ferrule::simt
