// What the cases of the convolution and the delta rule share.
#pragma once

#include <algorithm>
#include <numeric>

#include "conformance/fixture.h"
#include "ferrule/deltanet.h"

namespace ferrule::conformance {

/// Sequences and their slots. An empty list stands for an argument that is left out.
struct Batch {
  Values starts;
  Values slots = {};
  int64_t columns = 1;
  Values accepted = {};
  Values has_state = {};
  int64_t pad_slot = -1;
  int64_t padding = 0;  // Tokens after the last sequence.

  /// Shuffled slots, and some sequences that start from zeros.
  static Batch of(Fixture& fixture, const std::vector<int64_t>& lengths, int64_t columns = 1) {
    Batch batch{{0}, Values(lengths.size() * columns), columns};
    std::iota(batch.slots.begin(), batch.slots.end(), 1);
    for (int64_t i = 1; i < std::ssize(batch.slots); ++i) std::swap(batch.slots[i], batch.slots[fixture.below(i + 1)]);
    for (const int64_t length : lengths) {
      batch.starts.push_back(batch.starts.back() + static_cast<double>(length));
      batch.has_state.push_back(fixture.below(4) > 0 ? 1 : 0);
    }
    batch.padding = 2;
    return batch;
  }

  int64_t count() const { return std::ssize(starts) - 1; }
  int64_t start(int64_t sequence) const { return static_cast<int64_t>(starts[sequence]); }
  int64_t tokens() const { return start(count()) + padding; }
  int64_t pool_size() const { return count() * columns + 1; }
  int64_t accepted_of(int64_t sequence) const {
    return accepted.empty() ? 1 : static_cast<int64_t>(accepted[sequence]);
  }
  bool starts_from_zeros(int64_t sequence) const { return !has_state.empty() && has_state[sequence] == 0; }

  /// -1 for padding.
  int64_t slot(int64_t sequence, int64_t column) const {
    const int64_t slot = slots.empty() ? sequence : static_cast<int64_t>(slots[sequence * columns + column]);
    return slot < 0 || slot == pad_slot ? -1 : slot;
  }

  /// Runs `op(context, sequences)`.
  template <class Op>
  Status attempt(Fixture& fixture, Layout layout, const Op& op) const {
    std::vector<Tensor> tensors;
    tensors.reserve(4);
    const auto given = [&](const Values& values, const Dims& shape, DType dtype) -> std::optional<TensorView> {
      if (values.empty()) return {};
      return tensors.emplace_back(fixture.input(dtype, shape, values, layout)).view();
    };
    const PooledSequences sequences{
        given(starts, {count() + 1}, index_type(fixture)).value_or(TensorView{}),
        given(slots, columns == 1 ? Dims{count()} : Dims{count(), columns}, index_type(fixture)), pad_slot,
        given(has_state, {count()}, DType::kBool), given(accepted, {count()}, index_type(fixture))};
    return fixture.attempt([&](const Context& context) { return op(context, sequences); });
  }
};

/// A batch of three sequences of two tokens, with one index of the second spoilt in each way.
struct SpoiltBatch {
  Batch batch;
  const char* error;

  static std::vector<SpoiltBatch> all() {
    const Values starts{0, 2, 4, 6};
    return {{{starts, {0, 4, 2}}, "slots must be below 4, got 4 for sequence 1"},
            {{starts, {0, 2e9, 2}}, "slots must be below 4, got 2000000000"},
            {{starts, {0, 1, 2, 3, 4, 5}, 2, {1, 3, 2}}, "num_accepted must be from 1 to 2, got 3 for sequence 1"},
            {{starts, {0, 1, 2, 3, 4, 5}, 2, {1, 0, 2}}, "num_accepted must be from 1 to 2, got 0"},
            {{{0, 2, 5, 6}, {0, 1, 2, 3, 4, 5}, 2, {1, 1, 2}}, "a speculative step at most 2 tokens, got 3"}};
  }

  /// The host refuses the call. A device skips the sequence, and gives NaN for it.
  template <class Layer>
  void check(Fixture& fixture) const {
    Layer layer{batch};
    const auto outs = layer.fill(fixture).outputs(fixture);
    const Status status = layer.attempt(fixture, outs);
    if (fixture.on_host()) {
      expect_error(status, StatusCode::kFailed, error);
      expect(outs[0].untouched(), "a refused call wrote its output");
      expect_equal(outs[1].values(), layer.state);
      return;
    }
    layer.batch.slots[batch.columns] = -1;
    auto expected = layer.expected();
    const int64_t token_size = std::ssize(expected[0]) / batch.tokens();
    std::fill(&expected[0][batch.start(1) * token_size], &expected[0][batch.start(2) * token_size], NAN);
    layer.compare(outs, expected);
  }
};

/// Moves the third sequence's start, after the tensors have their sizes.
template <class Layer>
void check_wrong_start(Fixture& fixture, Layer layer, double start) {
  const auto outs = layer.fill(fixture).outputs(fixture);
  const std::string error = "cu_seqlens must rise from 0 to at most " + std::to_string(layer.batch.tokens());
  layer.batch.starts[2] = start;
  const Status status = layer.attempt(fixture, outs);
  fixture.on_host() ? expect_error(status, StatusCode::kFailed, error) : expect_ok(status);
  expect(!outs[0].values().empty() && !outs[1].values().empty(), "reading them checks the guards");
}

}  // namespace ferrule::conformance
