// The arguments of the causal convolution and the gated delta rule.
#pragma once

#include "base/float16.h"
#include "kernel/gate_args.h"
#include "kernel/sigmoid.h"
#include "kernel/token_runs.h"

namespace ferrule {

/// Why a sequence is not computed.
enum class Skip : uint8_t { kNone, kPadding, kBadRun, kBadAccepted, kBadSlot, kTooLong };

struct Sequence {
  int begin;
  int end;
  Skip skip;
  bool has_state = false;
  int accepted = 1;
  int64_t slot = 0;  // That it starts from.

  FERRULE_INLINE int length() const { return end - begin; }
  /// What a skipped one gives.
  FERRULE_INLINE float filler() const { return skip == Skip::kPadding ? 0.0F : quiet_nan(); }
};

struct StatePool {
  TokenRuns runs;
  Indices slots;
  Indices accepted;
  const uint8_t* has_state;
  int64_t size;
  int64_t pad_slot;
  int columns;        // Of `slots`.
  int draft;          // -1 unless the call is speculative.
  bool slot_a_token;  // Each token's state goes to a column of its own.

  FERRULE_INLINE int64_t slot(int64_t sequence, int64_t column) const { return slots[sequence * columns + column]; }
  FERRULE_INLINE bool is_padding(int64_t slot) const { return slot < 0 || slot == pad_slot; }

  /// Only the device knows the lengths. Empty sequences can hide a longer one, so this may decide on speed alone.
  int64_t likely_longest() const { return draft >= 0 ? draft + 1 : runs.tokens - runs.count + 1; }

  /// Within the pool or -1, whatever the slots hold. So a prefetch may ask before earlier kernels have ended.
  FERRULE_INLINE int64_t likely_slot(int64_t index) const {
    const int64_t first = index < runs.count ? slot(index, 0) : -1;
    return first < size && !is_padding(first) ? first : -1;
  }

  /// `index` may be that of the padding.
  FERRULE_INLINE Sequence sequence(int64_t index) const {
    Sequence sequence{runs.start(index), runs.start(index + 1), Skip::kPadding};
    if (index < runs.count) sequence.skip = runs.is_run(index) ? place(sequence, index) : Skip::kBadRun;
    return sequence;
  }

 private:
  FERRULE_INLINE Skip place(Sequence& sequence, int64_t index) const {
    if (sequence.length() == 0) return Skip::kPadding;
    const int64_t count = accepted.data != nullptr ? accepted[index] : 1;
    if (count < 1 || count > max_of(draft, 0) + 1)
      return is_padding(slot(index, 0)) ? Skip::kPadding : Skip::kBadAccepted;
    sequence.accepted = static_cast<int>(count);
    sequence.slot = slot(index, slot_a_token ? count - 1 : 0);
    sequence.has_state = has_state == nullptr || has_state[index] != 0;
    if (is_padding(sequence.slot)) return Skip::kPadding;
    if (sequence.slot >= size) return Skip::kBadSlot;
    if (draft >= 0 && sequence.length() > draft + 1) return Skip::kTooLong;
    for (int token = 0; slot_a_token && token < sequence.length(); ++token) {
      sequence.slot =
          slot(index, token) >= size && !is_padding(slot(index, token)) ? slot(index, token) : sequence.slot;
    }
    return sequence.slot >= size ? Skip::kBadSlot : Skip::kNone;
  }
};

/// A few values for each channel, with any strides. Engines keep them in either order.
struct Taps {
  uint8_t* data;
  int64_t slot_stride;  // In elements.
  int64_t channel_stride;
  int64_t tap_stride;
  DType dtype;

  FERRULE_INLINE int64_t index(int64_t slot, int64_t channel, int tap) const {
    return slot * slot_stride + channel * channel_stride + tap * tap_stride;
  }
  FERRULE_INLINE const uint8_t* address(int64_t slot, int64_t channel, int tap) const {
    return data + index(slot, channel, tap) * (dtype == DType::kFloat32 ? 4 : 2);
  }
};

struct ConvArgs {
  static constexpr int kMaxWidth = 32;
  static constexpr int kParts = 3;

  struct Part {
    Rows rows;
    int token_rows;
    int64_t token_pitch;

    FERRULE_HOST_INLINE int run_count(int length) const {
      return token_rows * ceil_div(static_cast<int>(rows.width), length);
    }
  };

  /// Channels that are adjacent in x.
  struct Run {
    const uint8_t* first_token;
    int64_t token_pitch;
    int channel;
    int count;  // 0 past the last run.

    FERRULE_INLINE const uint8_t* x(int token) const { return first_token + token * token_pitch; }
  };

  Rows out;
  Part x[kParts];
  Taps weight;
  Rows bias;
  Taps state;
  StatePool pool;
  int width;
  ActivationFn activation;

  /// Of at most `length` channels.
  int run_count(int length) const { return x[0].run_count(length) + x[1].run_count(length) + x[2].run_count(length); }

  FERRULE_INLINE Run run(int index, int length) const {
    Run found{};
    int channel = 0;
    const int bytes = out.dtype == DType::kFloat32 ? 4 : 2;
    FERRULE_UNROLL
    for (const Part& part : x) {
      const auto row_width = static_cast<int>(part.rows.width);
      if (index >= 0 && index < part.run_count(length)) {
        const int row = index / ceil_div(row_width, length);
        const int column = index % ceil_div(row_width, length) * length;
        found = {part.rows.row(row) + int64_t{column} * bytes, part.token_pitch, channel + row * row_width + column,
                 min_of(length, row_width - column)};
      }
      index -= part.run_count(length);
      channel += part.token_rows * row_width;
    }
    return found;
  }

  /// A sequence leaves so many of its newest tokens in the state.
  FERRULE_INLINE int kept(const Sequence& sequence) const {
    return pool.draft < 0 || width == 1 ? width - 1 : width - 2 + sequence.length();
  }
};

struct DeltaRuleArgs {
  /// Kernels keep a row of the state in registers or on the stack.
  static constexpr int kMaxKeySize = 512;
  static constexpr float kNormEps = 1e-6F;

  struct Gates {
    float log2_decay;
    float beta;
  };

  Rows out;  // A row for each token and head, as in all of these.
  Rows q;
  Rows k;
  Rows v;
  Rows g;  // Of one value, or with a gate for each key channel (KDA) of as many as a key.
  Rows beta;
  Rows a_log;
  Rows dt_bias;  // One row, or for KDA a row for each head.
  Rows state;
  StatePool pool;
  int heads;
  int heads_a_key;
  float scale;
  bool l2norm;

  FERRULE_HOST_INLINE int key_size() const { return static_cast<int>(q.width); }
  FERRULE_HOST_INLINE bool gates_channels() const { return g.width > 1; }
  FERRULE_HOST_INLINE int value_size() const { return static_cast<int>(out.width); }
  FERRULE_INLINE int64_t value_row(int64_t token, int head) const { return token * heads + head; }
  FERRULE_INLINE int64_t key_row(int64_t token, int head) const {
    return token * (heads / heads_a_key) + head / heads_a_key;
  }
  FERRULE_INLINE uint8_t* state_row(int64_t slot, int head, int row) const {
    return state.row((slot * heads + head) * out.width + row);
  }

  /// The slot for the state after a token, or -1.
  FERRULE_INLINE int64_t slot_after(int64_t index, const Sequence& sequence, int token) const {
    if (!pool.slot_a_token) return token + 1 == sequence.end ? sequence.slot : -1;
    const int64_t slot = pool.slot(index, token - sequence.begin);
    return pool.is_padding(slot) ? -1 : slot;
  }

  /// `math` has `exp2` and `log2`. For KDA, only `beta` is of use.
  template <class Math>
  FERRULE_INLINE Gates gates(const Math& math, int64_t token, int head) const {
    return gates(math, g.row(value_row(token, head)), beta.row(value_row(token, head)), head);
  }

  template <class Math>
  FERRULE_INLINE Gates gates(const Math& math, const uint8_t* g_row, const uint8_t* beta_row, int head) const {
    // All four are in flight before the first is converted.
    const uint32_t bits[] = {bits_at(g_row, g.dtype, 0), bits_at(beta_row, beta.dtype, 0),
                             a_log.exists() ? bits_at(dt_bias.data, dt_bias.dtype, head) : 0,
                             a_log.exists() ? bits_at(a_log.data, a_log.dtype, head) : 0};
    const float a = value_of(bits[0], g.dtype);
    const float b = value_of(bits[1], beta.dtype);
    if (!a_log.exists()) return {a * kLog2E, b};
    const float rate = math.exp2(value_of(bits[3], a_log.dtype) * kLog2E);
    return {raw_log2_decay(math, a + value_of(bits[2], dt_bias.dtype), rate), 1 / (1 + math.exp2(b * kMinusLog2E))};
  }

  /// exp(a_log)
  template <class Math>
  FERRULE_INLINE float decay_rate(const Math& math, int head) const {
    return math.exp2(load_float(a_log.data, a_log.dtype, head) * kLog2E);
  }

  /// `x` is g + dt_bias.
  template <class Math>
  static FERRULE_INLINE float raw_log2_decay(const Math& math, float x, float rate) {
    // softplus(x) = max(x, 0) + log(1 + power). The sum with 1 would lose a small power's digits.
    const float power = math.exp2(-magnitude(x) * kLog2E);
    const float tail =
        power < 0.01F ? power * (1 - power * (0.5F - power * (1.0F / 3))) * kLog2E : math.log2(1 + power);
    return -rate * (max_of(x, 0.0F) * kLog2E + tail);
  }

 private:
  static FERRULE_INLINE uint32_t bits_at(const void* data, DType dtype, int index) {
    return dtype == DType::kFloat32 ? bit_cast<uint32_t>(static_cast<const float*>(data)[index])
                                    : static_cast<const Half*>(data)[index].bits;
  }

  static FERRULE_INLINE float value_of(uint32_t bits, DType dtype) {
    if (dtype == DType::kFloat16) return to_float(Half{static_cast<uint16_t>(bits)});
    return bit_cast<float>(dtype == DType::kFloat32 ? bits : bits << 16);
  }
};

}  // namespace ferrule
