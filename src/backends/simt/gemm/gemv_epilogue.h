// The epilogues of a fused GEMV. A thread has the results of two rows: two neighbours, a gate and its factor, or two
// channels that RoPE rotates together.
#pragma once

#include "backends/simt/gemm/gemv_prologue.h"

namespace ferrule::simt {

/// Stores the value, and returns it as it was rounded.
FERRULE_INLINE float store_rounded(uint8_t* row, DType dtype, int64_t column, float value) {
  on_float_type(dtype, [&]<class T>(T) FERRULE_INLINE_LAMBDA {
    const T rounded = round_to<T>(value);
    reinterpret_cast<T*>(row)[column] = rounded;
    value = to_float(rounded);
  });
  return value;
}

/// Stores a product, and then its sum with a bias or a residual.
struct SumEpilogue {
  FlatRows product;
  FlatRows addend;
  FlatRows out;
  DType addend_dtype;
  bool adds_by_expert;

  static SumEpilogue of(const FusedMatmulArgs::Part& part) {
    return {FlatRows::of(part.product.out), FlatRows::of(part.sum.addend), FlatRows::of(part.sum.out),
            part.sum.addend.dtype, part.sum.addend_ids.data != nullptr};
  }

  FERRULE_INLINE float run(float value, DType dtype, int64_t pair, int64_t expert, int column) const {
    const int64_t row = adds_by_expert ? expert : pair;
    const bool adds = out.data != nullptr && row >= 0;
    const float term = adds ? load_float(addend.row(row), addend_dtype, column) : 0.0F;
    value = store_rounded(product.row(pair), dtype, column, value);
    return out.data == nullptr ? value : store_rounded(out.row(pair), dtype, column, adds ? value + term : value);
  }
};

struct GateEpilogue {
  FlatRows out;
  FlatRows factor;  // Unless it is the second row's result.
  FlatRows addend;
  DType factor_dtype;
  DType addend_dtype;
  ActivationFn activation;
  bool clamps;
  float alpha;
  float limit;
  float factor_offset;

  static GateEpilogue of(const FusedMatmulArgs& args) {
    const GateArgs& gate = args.gate;
    return {FlatRows::of(gate.out),
            args.is_gated() ? FlatRows{} : FlatRows::of(gate.factor),
            FlatRows::of(gate.addend),
            gate.factor.dtype,
            gate.addend.dtype,
            gate.activation,
            gate.clamps,
            gate.alpha,
            gate.limit,
            gate.factor_offset};
  }

  template <class Simt>
  struct Math : PackMath<Simt> {
    template <class Function>
    FERRULE_INLINE float map(float value, const Function& function) const {
      return function(value);
    }
  };

  template <class Simt>
  FERRULE_INLINE void run(const Simt& simt, float value, float times, DType dtype, int64_t pair, int column) const {
    const Math<Simt> math{{simt}};
    if (factor.data != nullptr) times = load_float(factor.row(pair), factor_dtype, column);
    if (clamps) clamp_operands(math, *this, value, times);
    value = activate(math, activation, alpha, value) * times;
    if (addend.data != nullptr) value += load_float(addend.row(pair), addend_dtype, column);
    store_float(out.row(pair), dtype, column, value);
  }
};

struct RopeEpilogue {
  Rows outs[3];  // q's, and the two caches.
  FlatRows cos;
  FlatRows sin;
  Indices slots;
  int64_t capacity;
  int sequence_tokens;
  int heads;
  int key_heads;
  int head_size;
  int half;  // Of the rotated channels. 0 if there is no RoPE.
  DType cos_dtype;

  static RopeEpilogue of(const RopeArgs& args) {
    return {{args.q_out, args.k_out, args.v_out},
            FlatRows::of(args.cos),
            FlatRows::of(args.sin),
            args.slots,
            args.capacity,
            static_cast<int>(args.sequence_tokens),
            static_cast<int>(args.heads),
            static_cast<int>(args.key_heads),
            static_cast<int>(args.q.width),
            static_cast<int>(args.cos.width / 2),
            args.cos.dtype};
  }

  /// `low` is at `column` of the part, and `high` is `half` further on.
  template <class Simt>
  FERRULE_INLINE void run(const Simt& simt, float low, float high, DType dtype, int part, int token, int column) const {
    const int head = column / head_size;
    const int channel = column - head * head_size;
    const int64_t slot = part == 0 ? 0 : slots[token];
    if (part < 2 && channel < half) {
      const auto angle = [&](const FlatRows& rows, int offset)
                             FERRULE_INLINE_LAMBDA { return load_float(rows.row(token), cos_dtype, channel + offset); };
      const float rotated = simt.fma(low, angle(cos, 0), -(high * angle(sin, 0)));
      high = simt.fma(high, angle(cos, half), low * angle(sin, half));
      low = rotated;
    }
    if (part > 0 && (slot < 0 || slot >= capacity)) return;
    uint8_t* row = outs[part].row(part == 0 ? int64_t{token} * heads + head
                                            : (int64_t{token / sequence_tokens} * key_heads + head) * capacity + slot);
    store_float(row, dtype, channel, low);
    store_float(row, dtype, channel + half, high);
  }
};

}  // namespace ferrule::simt
