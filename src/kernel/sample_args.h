// The arguments of the kernels that choose a token and append it.
#pragma once

#include "base/float16.h"
#include "kernel/rows.h"

namespace ferrule {

/// In place of a token, for logits that hold a NaN or +inf, or nothing but -inf.
inline constexpr int32_t kNoToken = -1;

struct SampleArgs {
  /// Tokens are counted in fp32.
  static constexpr int64_t kMaxVocabulary = 1 << 24;

  Rows tokens;  // A row of one int64 for each row of logits.
  Rows logits;
  Rows seen;  // Of bools, or none.
  Indices seeds;
  bool is_random;
  float penalty;
  float scale;         // From scores to exponents of 2: log2(e) / temperature.
  float top_k;         // Or 0.
  float top_p;         // Or 1.
  float min_exponent;  // log2(min_p), or -inf.

  /// For scalars and vectors.
  template <class Values>
  FERRULE_INLINE Values penalized(Values logit) const {
    return logit < 0.0F ? logit * penalty : logit / penalty;
  }
};

struct AppendTokensArgs {
  const int64_t* tokens;
  int64_t* input_ids;
  int64_t* history;  // A ring of `history_steps` rows.
  int64_t* step;
  uint8_t* unfinished;
  uint8_t* goes_on;
  const int64_t* stop_tokens;
  int64_t* seeds;     // Or null.
  int64_t* counters;  // Or null.
  Rows seen;
  int64_t sequences;
  int64_t history_steps;
  int64_t stop_count;
  int64_t counter_count;
  int64_t pad;

  /// Says whether the sequence goes on.
  FERRULE_INLINE bool append(int64_t sequence, int64_t at) const {
    const int64_t token = unfinished[sequence] != 0 ? tokens[sequence] : pad;
    bool is_unfinished = unfinished[sequence] != 0 && token >= 0;
    for (int64_t i = 0; i < stop_count; ++i) is_unfinished &= token != stop_tokens[i];
    history[static_cast<uint64_t>(at) % history_steps * sequences + sequence] = token;
    input_ids[sequence] = max_of<int64_t>(token, 0);
    unfinished[sequence] = is_unfinished ? 1 : 0;
    if (token >= 0 && token < seen.width) seen.row(sequence)[token] = 1;
    if (seeds != nullptr) seeds[sequence] = static_cast<int64_t>(static_cast<uint64_t>(seeds[sequence]) + 1);
    return is_unfinished;
  }
};

}  // namespace ferrule
