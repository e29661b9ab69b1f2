#include "ferrule/sample.h"

#include <cfloat>
#include <cmath>

#include "kernel/sigmoid.h"
#include "ops/check.h"
#include "ops/views.h"
#include "runtime/call.h"
#include "runtime/layout.h"

namespace ferrule {
namespace {

void check_options(Check& check, const SampleOptions& options) {
  const auto is_positive = [](float number) { return number > 0 && std::isfinite(number); };
  check.that(is_positive(options.temperature), "temperature must be finite and above 0, got ", options.temperature);
  check.that(is_positive(options.repetition_penalty), "repetition_penalty must be finite and above 0, got ",
             options.repetition_penalty);
  check.that(options.seen || options.repetition_penalty == 1, "seen is needed, since repetition_penalty is ",
             options.repetition_penalty);
  check.that(options.top_k >= 0, "top_k must be at least 0, got ", options.top_k);
  check.that(options.top_p >= 0 && options.top_p <= 1, "top_p must be from 0 to 1, got ", options.top_p);
  check.that(options.min_p >= 0 && options.min_p <= 1, "min_p must be from 0 to 1, got ", options.min_p);
}

void check_state(Check& check, const char* name, const std::optional<TensorView>& tensor, DType dtype, int64_t count) {
  if (!tensor || !check.output(name, *tensor).dtype(name, *tensor, {dtype})) return;
  check.that(is_contiguous(*tensor), name, " must be contiguous, got strides ", tensor->strides());
  check.that(tensor->element_count() == count, name, " must have ", count, " elements, got shape ", tensor->shape());
}

template <class T>
T* updated(Call& call, const std::optional<TensorView>& tensor) {
  if (!tensor) return nullptr;
  call.writes(*tensor);
  return static_cast<T*>(const_cast<void*>(call.contiguous_input(*tensor)));
}

}  // namespace

Status sample(const Context& context, const TensorView& tokens, const TensorView& logits,
              const std::optional<TensorView>& seeds, const SampleOptions& options) {
  Check check("sample");
  check.floats("logits", logits).has_rows("logits", logits);
  if (!check) return check.error();
  const int64_t vocabulary = logits.size(-1);
  check.that(vocabulary >= 1 && vocabulary <= SampleArgs::kMaxVocabulary, "logits must have rows of 1 to ",
             SampleArgs::kMaxVocabulary, " values, got ", vocabulary);
  check.output("out", tokens).dtype("out", tokens, {DType::kInt64}).shape("out", tokens, without_width(logits.shape()));
  if (seeds) check.indices("seeds", *seeds).shape("seeds", *seeds, without_width(logits.shape()));
  if (const auto& seen = options.seen)
    check.tensor("seen", *seen).dtype("seen", *seen, {DType::kBool}).shape("seen", *seen, logits.shape());
  check_options(check, options);
  if (!check) return check.error();

  Call call(context, "sample", logits.device());
  if (logits.element_count() == 0) return call.run_nothing();
  return call.run(SampleArgs{call.output(as_column(tokens)), call.input(logits), call.optional_input(options.seen),
                             seeds ? call.indices(*seeds) : Indices{}, seeds.has_value(), options.repetition_penalty,
                             min_of(kLog2E / options.temperature, FLT_MAX),
                             options.top_k < vocabulary ? static_cast<float>(options.top_k) : 0, options.top_p,
                             std::log2(options.min_p)});
}

Status append_tokens(const Context& context, const LoopState& state, const TensorView& tokens,
                     const TensorView& stop_tokens, int64_t pad) {
  using enum DType;
  Check check("append_tokens");
  check.tensor("tokens", tokens).dtype("tokens", tokens, {kInt64}).rank("tokens", tokens, 1);
  check.tensor("stop_tokens", stop_tokens).dtype("stop_tokens", stop_tokens, {kInt64});
  check.tensor("history", state.history).rank("history", state.history, 2);
  if (state.seen) check.tensor("seen", *state.seen).rank("seen", *state.seen, 2);
  if (!check) return check.error();
  const int64_t sequences = tokens.size(0);
  const int64_t steps = state.history.size(0);
  const int64_t counters = state.counters ? state.counters->element_count() : 0;
  check.that(steps > 0, "history must have at least one row, got shape ", state.history.shape());
  check_state(check, "input_ids", state.input_ids, kInt64, sequences);
  check_state(check, "history", state.history, kInt64, steps * sequences);
  check_state(check, "step", state.step, kInt64, 1);
  check_state(check, "unfinished", state.unfinished, kBool, sequences);
  check_state(check, "goes_on", state.goes_on, kBool, 1);
  check_state(check, "seeds", state.seeds, kInt64, sequences);
  check_state(check, "seen", state.seen, kBool, state.seen ? sequences * state.seen->size(1) : 0);
  check_state(check, "counters", state.counters, kInt64, counters);
  if (!check) return check.error();

  Call call(context, "append_tokens", tokens.device());
  return call.run(AppendTokensArgs{
      static_cast<const int64_t*>(call.contiguous_input(tokens)), updated<int64_t>(call, state.input_ids),
      updated<int64_t>(call, state.history), updated<int64_t>(call, state.step),
      updated<uint8_t>(call, state.unfinished), updated<uint8_t>(call, state.goes_on),
      static_cast<const int64_t*>(call.contiguous_input(stop_tokens)), updated<int64_t>(call, state.seeds),
      updated<int64_t>(call, state.counters), state.seen ? call.updated(*state.seen) : Rows{}, sequences, steps,
      stop_tokens.element_count(), counters, pad});
}

}  // namespace ferrule
