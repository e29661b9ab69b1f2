// What the back ends that run on the host share.
#pragma once

#include <stdexcept>

#include "base/text.h"
#include "kernel/backend.h"

namespace ferrule {

/// Throws unless every id names a row. Ids are read when a kernel runs, since a replay may bring others.
inline void check_ids(const Indices& ids, int64_t count, int64_t rows, const char* name = "ids") {
  if (ids.data == nullptr) return;
  for (int64_t position = 0; position < count; ++position) {
    if (ids[position] < 0 || ids[position] >= rows) {
      throw std::out_of_range(
          text(name, " must be in [0, ", rows, "), got ", ids[position], " at position ", position));
    }
  }
}

inline void check_expert_ids(const MatmulArgs& args) {
  for (int64_t pair = 0; args.has_experts && pair < args.out.count; ++pair) {
    if (args.expert_ids[pair] >= args.experts) {
      throw std::out_of_range(
          text("expert_ids must be below ", args.experts, ", got ", args.expert_ids[pair], " at position ", pair));
    }
  }
}

inline void check_slots(const RopeArgs& args) {
  for (int64_t token = 0; args.v.exists() && token < args.cos.count; ++token) {
    if (args.slots[token] >= args.capacity) {
      throw std::out_of_range(
          text("slots must be below ", args.capacity, ", got ", args.slots[token], " at position ", token));
    }
  }
}

inline void check_lengths(const AttentionArgs& args) {
  for (int64_t sequence = 0; sequence * args.sequence_tokens < args.tokens; ++sequence) {
    if (!args.fits(sequence)) {
      throw std::out_of_range(
          text("seq_lens must be in [0, ", args.capacity, "], got ", args.length(sequence), " at position ", sequence));
    }
  }
}

inline void check_runs(const char* name, const TokenRuns& runs) {
  for (int64_t i = 0; i <= runs.count; ++i) {
    if (i == 0 ? runs.starts[0] == 0 : runs.is_run(i - 1)) continue;
    throw std::out_of_range(
        text(name, " must rise from 0 to at most ", runs.tokens, ", got ", runs.starts[i], " at position ", i));
  }
}

/// The sequence that has a block of `size` tokens, or that ends before its number.
inline int64_t sequence_of_block(const TokenRuns& runs, int64_t block, int size) {
  int64_t sequence = 0;
  for (auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(runs.count))); step > 0; step /= 2)
    sequence += sequence + step <= runs.count && runs.first_block(sequence + step, size) <= block ? step : 0;
  return sequence;
}

inline void append_on_host(const AppendTokensArgs& args, const Queue& /*queue*/) {
  bool goes_on = false;
  for (int64_t sequence = 0; sequence < args.sequences; ++sequence) goes_on |= args.append(sequence, *args.step);
  for (int64_t i = 0; i < args.counter_count; ++i) ++args.counters[i];
  ++*args.step;
  *args.goes_on = goes_on ? 1 : 0;
}

inline ErrorText runs_anywhere(const Queue& /*queue*/) { return nullptr; }

}  // namespace ferrule
