// The recurrent layers of Gated DeltaNet. One call serves prefill, decode and a mix.
#pragma once

#include <optional>
#include <span>

#include "ferrule/activation.h"
#include "ferrule/context.h"
#include "ferrule/tensor.h"

namespace ferrule {

/// N sequences, and their slots in a pool of states. No two may share a slot. An empty one leaves its state alone.
struct PooledSequences {
  /// [N + 1]: sequence i has the tokens from starts[i] to starts[i + 1]. Later tokens give zeros.
  TensorView starts;
  /// [N], or [N, 1 + draft] for speculative decoding. By default sequence i has slot i.
  std::optional<TensorView> slots = {};
  /// A sequence with this slot, or a negative one, gives zeros and touches no state.
  std::int64_t pad_slot = -1;
  /// [N] bools. Where one is false, the sequence starts from zeros.
  std::optional<TensorView> has_initial_state = {};
  /// [N]: how many tokens of the last speculative step stand.
  std::optional<TensorView> num_accepted = {};
};

struct ConvOptions {
  /// [C]
  std::optional<TensorView> bias = {};
  std::optional<Activation> activation = Activation::kSilu;
};

/// out [T, C] = each channel of x [T, C], convolved with its row of weight [C, W]. state [slots, C, W - 1] has the
/// tokens before a sequence, oldest first.
///
/// With `num_accepted` the state is W - 1 + draft long, and is read from num_accepted - 1 on. It then keeps the newest
/// W - 2 of those, and every new token. Of slots with two axes, the first column counts.
FERRULE_API Status causal_conv1d(const Context& context, const TensorView& out, const TensorView& x,
                                 const TensorView& weight, const TensorView& state, const PooledSequences& sequences,
                                 const ConvOptions& options = {});

/// The same for the channels of one to three parts [T, ...], each flattened, end to end.
FERRULE_API Status causal_conv1d(const Context& context, const TensorView& out, std::span<const TensorView> x,
                                 const TensorView& weight, const TensorView& state, const PooledSequences& sequences,
                                 const ConvOptions& options = {});

struct DeltaRuleInputs {
  /// [T, H, K]
  TensorView q;
  TensorView k;
  /// [T, HV, V]. Head h has key head h / (HV / H).
  TensorView v;
  /// [T, HV] or [T, H, HV / H]. g may also be [T, HV, K], with a gate for each key channel (KDA).
  TensorView g;
  TensorView beta;
};

struct DeltaRuleOptions {
  /// K ^ -0.5 by default.
  std::optional<float> scale = {};
  /// First multiplies q and k by rsqrt(sum of squares + 1e-6).
  bool l2norm = true;
  /// [HV], both or neither. With them the gates come raw: g stands for -exp(a_log) * softplus(g + dt_bias), and beta
  /// for sigmoid(beta). For KDA, dt_bias is [HV, K].
  std::optional<TensorView> a_log = {};
  std::optional<TensorView> dt_bias = {};
};

/// For each token: S = exp(g) S;  S += beta (v - S k) k^T;  out = S q * scale. state is [slots, HV, V, K].
///
/// With slots [N, 1 + draft] a sequence starts from column num_accepted - 1, and the state after its token t goes to
/// column t.
FERRULE_API Status gated_delta_rule(const Context& context, const TensorView& out, const DeltaRuleInputs& inputs,
                                    const TensorView& state, const PooledSequences& sequences,
                                    const DeltaRuleOptions& options = {});

}  // namespace ferrule
