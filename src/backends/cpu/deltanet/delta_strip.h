// A thread's share of the delta rule: one head of one sequence, or some rows of its state, which are independent.
#pragma once

#include "backends/cpu/simd/pairs.h"
#include "backends/cpu/simd/powers.h"
#include "kernel/deltanet_args.h"

namespace ferrule::cpu {

template <class Simd>
struct DeltaStrip {
  using Values = Pair<Simd>;
  /// The most values of the state in a strip. They stay on the stack, in fp32.
  static constexpr int kMostValues = 128 * 128;

  struct Math {
    static float exp2(float x) { return __builtin_exp2f(x); }
    static float log2(float x) { return __builtin_log2f(x); }
  };

  struct Gates {
    float decay;
    float beta;
  };

  const DeltaRuleArgs& args;
  int64_t index;
  Sequence sequence;
  int head;
  int first_row;
  int rows;

  static int padded_size(const DeltaRuleArgs& args) { return round_up(args.key_size(), 32); }
  static int most_rows(const DeltaRuleArgs& args) { return kMostValues / padded_size(args) / 32 * 32; }

  Gates gates(int token) const {
    const auto [log2_decay, beta] = args.gates(Math{}, token, head);
    return {args.gates_channels() ? 1 : Math::exp2(log2_decay), beta};
  }

  /// KDA's decay for each key channel, up to a whole pair.
  void load_decays(float* to, int token) const {
    const uint8_t* row = args.g.row(args.value_row(token, head));
    const float rate = args.a_log.exists() ? args.decay_rate(Math{}, head) : 0;
    for_each_pair<Simd>(0, args.key_size(), [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
      Values g = Values::template load<float>(row, args.g.dtype, i, count);
      if (args.a_log.exists()) {
        g = g + Values::template load<float>(args.dt_bias.row(head), args.dt_bias.dtype, i, count);
        g = Values{softplus<Simd>(g.first), softplus<Simd>(g.second)} * -rate;
      }
      Values{exp2<Simd>(g.first * kLog2E), exp2<Simd>(g.second * kLog2E)}.store(to + i, Values::kValues);
    });
  }

  /// As in `load_state`, zeros fill the last pair.
  void load_token(float* key, float* query, int token) const {
    load_vector(key, args.k, token, 1);
    load_vector(query, args.q, token, args.scale);
  }

  void load_state(float* to, int row) const {
    if (!sequence.has_state) return void(memset(to, 0, padded_size(args) * sizeof(float)));
    load_pairs(to, args.state_row(sequence.slot, head, first_row + row), args.state.dtype);
  }

  void store_state(int64_t slot, int row, const float* from) const {
    on_float_type(args.state.dtype, [&]<class S>(S) FERRULE_INLINE_LAMBDA {
      convert<Simd>(reinterpret_cast<S*>(args.state_row(slot, head, first_row + row)), from, args.key_size());
    });
  }

  FERRULE_INLINE void load_values(float* to, int token, int row, int count) const {
    on_float_type(args.v.dtype, [&]<class T>(T) FERRULE_INLINE_LAMBDA {
      convert<Simd>(to, args.v.row<T>(args.value_row(token, head)) + first_row + row, count);
    });
  }

  FERRULE_INLINE void store_results(int token, int row, int count, const float* from) const {
    on_float_type(args.out.dtype, [&]<class T>(T) FERRULE_INLINE_LAMBDA {
      convert<Simd>(args.out.row<T>(args.value_row(token, head)) + first_row + row, from, count);
    });
  }

  /// A head's tokens are pages apart, where no hardware prefetcher looks. Rows [row, row + step) prefetch their share
  /// of the tokens. This must be inlined: otherwise GCC finds that the function has no effect, and drops the call.
  FERRULE_INLINE void prefetch_tokens(int first, int count, int row, int step) const {
    const int end = min_of(first + min_of(count * (row + step) / rows, count), sequence.end);
    for (int token = first + count * row / rows; token < end; ++token) {
      for (const Rows* each : {&args.q, &args.k}) prefetch_row(*each, args.key_row(token, head));
      for (const Rows* each : {&args.v, &args.out, &args.g, &args.beta})
        prefetch_row(*each, args.value_row(token, head));
    }
  }

 private:
  static FERRULE_INLINE void prefetch_row(const Rows& tensor, int64_t row) {
    const uint8_t* bytes = tensor.row(row);
    for (int64_t at = 0; at < tensor.row_bytes(); at += kCacheLine) __builtin_prefetch(bytes + at, 0, 2);
  }

  /// Returns the values' sum of squares.
  FERRULE_INLINE float load_pairs(float* to, const void* from, DType dtype) const {
    Values squares{};
    on_float_type(dtype, [&]<class T>(T) FERRULE_INLINE_LAMBDA {
      for_each_pair<Simd>(0, args.key_size(), [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
        const Values values = Values::load(static_cast<const T*>(from) + i, count);
        values.store(to + i, Values::kValues);
        squares = Values::fma(values, values, squares);
      });
    });
    return squares.sum();
  }

  void load_vector(float* to, const Rows& tensor, int token, float factor) const {
    const float squares = load_pairs(to, tensor.row(args.key_row(token, head)), tensor.dtype);
    if (args.l2norm) factor /= __builtin_sqrtf(squares + DeltaRuleArgs::kNormEps);
    for (int i = 0, size = args.key_size(); i < size; i += Values::kValues)
      (Values::load(to + i, Values::kValues) * factor).store(to + i, Values::kValues);
  }
};

}  // namespace ferrule::cpu
