#include "ferrule/deltanet.h"

#include <algorithm>
#include <cmath>

#include "ops/check.h"
#include "ops/views.h"
#include "runtime/call.h"

namespace ferrule {
namespace {

// Kernels count tokens and channels in ints, with room to round up.
constexpr int64_t kMaxCount = int64_t{1} << 30;

void check_sequences(Check& check, const PooledSequences& sequences, const TensorView& state) {
  check.indices("cu_seqlens", sequences.starts).rank("cu_seqlens", sequences.starts, 1);
  check.that(sequences.starts.element_count() > 0, "cu_seqlens must have at least one element, got none");
  if (!check) return;
  const int64_t count = sequences.starts.size(0) - 1;
  if (const auto& slots = sequences.slots) {
    const bool has_columns = slots->rank() == 2 && slots->size(1) > 0 && slots->size(1) < kMaxCount;
    check.indices("slots", *slots).shape("slots", *slots, has_columns ? Dims{count, slots->size(1)} : Dims{count});
  } else {
    check.that(count <= state.size(0), "state must have a slot for each of the ", count, " sequences, got shape ",
               state.shape());
  }
  if (const auto& flags = sequences.has_initial_state) {
    check.tensor("has_initial_state", *flags).dtype("has_initial_state", *flags, {DType::kBool});
    check.shape("has_initial_state", *flags, {count});
  }
  if (const auto& accepted = sequences.num_accepted)
    check.indices("num_accepted", *accepted).shape("num_accepted", *accepted, {count});
}

StatePool pool_of(Call& call, const PooledSequences& sequences, const TensorView& state, int64_t tokens) {
  const auto indices = [&](const std::optional<TensorView>& given) { return given ? call.indices(*given) : Indices{}; };
  const auto& flags = sequences.has_initial_state;
  return {{call.indices(sequences.starts), sequences.starts.size(0) - 1, static_cast<int>(tokens)},
          indices(sequences.slots),
          indices(sequences.num_accepted),
          flags ? static_cast<const uint8_t*>(call.contiguous_input(*flags)) : nullptr,
          state.size(0),
          sequences.pad_slot,
          sequences.slots && sequences.slots->rank() == 2 ? static_cast<int>(sequences.slots->size(1)) : 1,
          -1,
          false};
}

Taps taps_of(const TensorView& tensor) {
  return {static_cast<uint8_t*>(tensor.data()), tensor.rank() == 3 ? tensor.stride(0) : 0, tensor.stride(-2),
          tensor.stride(-1), tensor.dtype()};
}

/// Kernels read a token again after its result is written.
Rows input_beside(Call& call, const TensorView& tensor, const TensorView& out) {
  return call.input(tensor, {.copied = may_overlap(tensor, out)});
}

int64_t token_size(const TensorView& tensor) {
  int64_t size = 1;
  for (int axis = 1; axis < tensor.rank(); ++axis) size *= tensor.size(axis);
  return size;
}

}  // namespace

Status causal_conv1d(const Context& context, const TensorView& out, const TensorView& x, const TensorView& weight,
                     const TensorView& state, const PooledSequences& sequences, const ConvOptions& options) {
  return causal_conv1d(context, out, std::span(&x, 1), weight, state, sequences, options);
}

Status causal_conv1d(const Context& context, const TensorView& out, std::span<const TensorView> x,
                     const TensorView& weight, const TensorView& state, const PooledSequences& sequences,
                     const ConvOptions& options) {
  Check check("causal_conv1d");
  check.that(!x.empty() && x.size() <= ConvArgs::kParts, "x must have 1 to ", ConvArgs::kParts, " parts, got ",
             x.size());
  int64_t channels = 0;
  for (const TensorView& part : x) {
    check.floats("x", part).dtype("x", part, {x[0].dtype()});
    if (!check.that(part.rank() >= 2, "x must have at least 2 dimensions, got shape ", part.shape())) break;
    check.that(part.size(0) == x[0].size(0), "x must have ", x[0].size(0), " tokens in each part, got ", part.size(0));
    channels += token_size(part);
  }
  check.floats("weight", weight, 2);
  check.floats("state", state, 3);
  if (!check) return check.error();
  const int64_t width = weight.size(1);
  check.shape("weight", weight, {channels, width});
  check.that(width >= 1 && width <= ConvArgs::kMaxWidth, "weight must have rows of 1 to ", ConvArgs::kMaxWidth,
             " values, got ", width);
  check.output("state", state).shape("state", state, {state.size(0), channels, std::max(state.size(2), width - 1)});
  if (const auto& bias = options.bias) check.floats("bias", *bias).shape("bias", *bias, {channels});
  if (options.activation) check.activation(*options.activation);
  check.output("out", out).dtype("out", out, {x[0].dtype()}).shape("out", out, {x[0].size(0), channels});
  check.fewer("x", x[0].size(0), kMaxCount, "tokens");
  check.fewer("x", channels, kMaxCount, "channels");
  check.fewer("state", state.size(2), kMaxCount, "values for a channel");
  check_sequences(check, sequences, state);
  if (!check) return check.error();

  Call call(context, "causal_conv1d", x[0].device());
  if (out.element_count() == 0) return call.run_nothing();
  call.reads(weight);
  call.reads(state);
  call.writes(state);
  ConvArgs args{.out = call.output(out),
                .x = {},
                .weight = taps_of(weight),
                .bias = call.optional_input(options.bias),
                .state = taps_of(state),
                .pool = pool_of(call, sequences, state, out.size(0)),
                .width = static_cast<int>(width),
                .activation = options.activation ? activation_fn_of(*options.activation) : ActivationFn::kNone};
  for (size_t part = 0; part < x.size(); ++part) {
    const Rows rows = input_beside(call, x[part], out);
    const int64_t pitch = rows.data == x[part].data() ? x[part].stride(0) : token_size(x[part]);
    args.x[part] = {rows, static_cast<int>(rows.count / out.size(0)), pitch * size_of(rows.dtype)};
  }
  if (sequences.num_accepted) args.pool.draft = static_cast<int>(state.size(2) - (width - 1));
  return call.run(args);
}

Status gated_delta_rule(const Context& context, const TensorView& out, const DeltaRuleInputs& inputs,
                        const TensorView& state, const PooledSequences& sequences, const DeltaRuleOptions& options) {
  const auto& [q, k, v, g, beta] = inputs;
  Check check("gated_delta_rule");
  check.floats("q", q, 3);
  check.tensor("k", k).like("k", k, q);
  check.floats("v", v, 3);
  check.floats("state", state, 4);
  if (!check) return check.error();
  const int64_t tokens = q.size(0);
  const int64_t heads = v.size(1);
  check.that(q.size(2) >= 1 && q.size(2) <= DeltaRuleArgs::kMaxKeySize, "q must have rows of 1 to ",
             DeltaRuleArgs::kMaxKeySize, " values, got ", q.size(2));
  check.dtype("v", v, {q.dtype()}).shape("v", v, {tokens, heads, v.size(2)});
  check.that(q.size(1) > 0 && heads % q.size(1) == 0, "v must have a multiple of q's ", q.size(1), " heads, got ",
             heads);
  if (!check) return check.error();
  const auto check_gate = [&](const char* name, const TensorView& gate) {
    check.floats(name, gate);
    check.shape(name, gate, gate.rank() == 3 ? Dims{tokens, q.size(1), heads / q.size(1)} : Dims{tokens, heads});
  };
  // With keys of one channel, the two meanings of g's shape agree.
  const bool gates_channels = g.rank() == 3 && g.size(2) == q.size(2) && g.size(1) == heads;
  gates_channels ? void(check.floats("g", g).shape("g", g, {tokens, heads, q.size(2)})) : check_gate("g", g);
  check_gate("beta", beta);
  check.that(options.a_log.has_value() == options.dt_bias.has_value(),
             "a_log and dt_bias must come together, got only ", options.a_log ? "a_log" : "dt_bias");
  if (const auto& a_log = options.a_log) check.floats("a_log", *a_log).shape("a_log", *a_log, {heads});
  const bool is_kda = gates_channels && q.size(2) > 1;
  if (const auto& bias = options.dt_bias) {
    const bool has_channels = is_kda || (gates_channels && bias->rank() == 2);
    check.floats("dt_bias", *bias).shape("dt_bias", *bias, has_channels ? Dims{heads, q.size(2)} : Dims{heads});
  }
  const float scale = options.scale.value_or(static_cast<float>(1 / std::sqrt(static_cast<double>(q.size(2)))));
  check.that(std::isfinite(scale), "scale must be finite, got ", scale);
  check.output("state", state).shape("state", state, {state.size(0), heads, v.size(2), q.size(2)});
  check.output("out", out).like("out", out, v);
  check.fewer("q", tokens, kMaxCount, "tokens");
  check.fewer("v", token_size(v), kMaxCount, "values for a token");
  check_sequences(check, sequences, state);
  if (!check) return check.error();

  Call call(context, "gated_delta_rule", q.device());
  if (out.element_count() == 0) return call.run_nothing();
  const auto& bias = options.dt_bias;
  const Rows dt_bias = bias ? call.input(*bias, {.contiguous = true}) : Rows{};
  StatePool pool = pool_of(call, sequences, state, tokens);
  pool.slot_a_token = pool.columns > 1 || sequences.num_accepted;
  if (pool.slot_a_token) pool.draft = pool.columns - 1;
  return call.run(DeltaRuleArgs{
      call.output(out), input_beside(call, q, out), input_beside(call, k, out), input_beside(call, v, out),
      call.input(is_kda ? g : as_column(g)), call.input(as_column(beta)), call.optional_input(options.a_log), dt_bias,
      call.updated(state), pool, static_cast<int>(heads), static_cast<int>(heads / q.size(1)), scale, options.l2norm});
}

}  // namespace ferrule
