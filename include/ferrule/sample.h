// Choosing the next token.
#pragma once

#include <optional>

#include "ferrule/context.h"
#include "ferrule/tensor.h"

namespace ferrule {

/// They apply in this order, as in Transformers. Tokens whose scores tie are kept or dropped together.
struct SampleOptions {
  /// bool, of the logits' shape. These tokens' logits are divided by `repetition_penalty`, or multiplied if negative.
  std::optional<TensorView> seen = {};
  float repetition_penalty = 1;
  float temperature = 1;
  /// 0 keeps all.
  std::int64_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
};

/// `tokens` [...] (int64) = a draw from each row of `logits` [..., V], which depends only on the row and on its one of
/// `seeds` [...]. With no seeds it is the best token, and the first of a tie. A row that holds NaN or +inf, or only
/// -inf, gives -1.
FERRULE_API Status sample(const Context& context, const TensorView& tokens, const TensorView& logits,
                          const std::optional<TensorView>& seeds, const SampleOptions& options = {});

/// What a generation loop keeps between two steps, for B sequences. All are contiguous, and int64 unless they are bool.
struct LoopState {
  /// [B]: the next step's input.
  TensorView input_ids;
  /// [R, B]: a ring, whose row `step % R` takes the tokens.
  TensorView history;
  /// One element, which rises by 1.
  TensorView step;
  /// bool [B]: cleared by a stop token or by -1.
  TensorView unfinished;
  /// One bool: whether any sequence is unfinished.
  TensorView goes_on;
  /// [B], and bool [B, V], as `sample` takes them. Each seed rises by 1, and each token is marked as seen.
  std::optional<TensorView> seeds = {};
  std::optional<TensorView> seen = {};
  /// Any numbers that rise by 1 with each step, such as positions, slots and lengths.
  std::optional<TensorView> counters = {};
};

/// Ends a step that chose `tokens` [B], so that the host has nothing to do before the next. A sequence that had already
/// finished gets `pad`.
FERRULE_API Status append_tokens(const Context& context, const LoopState& state, const TensorView& tokens,
                                 const TensorView& stop_tokens, std::int64_t pad);

}  // namespace ferrule
