#include "conformance/cases/deltanet.h"

namespace ferrule::conformance {
namespace {

using enum DType;

struct Conv {
  Batch batch;
  DType dtype = kBFloat16;
  int64_t channels = 40;
  int64_t width = 4;
  DType state_dtype = dtype;
  std::optional<Activation> activation = Activation::kSilu;
  Values x = {};
  Values weight = {};
  Values bias = {};
  Values state = {};

  int64_t length() const { return width - 1 + batch.columns - 1; }

  Conv& fill(Fixture& fixture) {
    x = fixture.normal(batch.start(batch.count()) * channels, dtype);
    x.resize(batch.tokens() * channels, NAN);
    weight = fixture.normal(channels * width, kBFloat16);
    if (fixture.below(2) == 0) bias = fixture.normal(channels, kFloat32);
    state = fixture.normal(batch.pool_size() * channels * length(), state_dtype);
    for (int64_t i = 0; i < batch.count(); ++i) {
      if (batch.starts_from_zeros(i) && batch.slot(i, 0) >= 0)
        std::fill_n(state.begin() + batch.slot(i, 0) * channels * length(), channels * length(), NAN);
    }
    return *this;
  }

  void convolve(int64_t sequence, int64_t channel, Values& out, Values& after) const {
    const auto own = after.begin() + (batch.slot(sequence, 0) * channels + channel) * length();
    Values seen(width - 1);
    if (!batch.starts_from_zeros(sequence)) std::copy_n(own + batch.accepted_of(sequence) - 1, width - 1, seen.begin());
    for (int64_t token = batch.start(sequence); token < batch.start(sequence + 1); ++token) {
      seen.push_back(x[token * channels + channel]);
      const double sum = std::inner_product(seen.end() - width, seen.end(), weight.begin() + channel * width,
                                            bias.empty() ? 0 : bias[channel]);
      const double sigmoid = 1 / (1 + std::exp(-sum));
      out[token * channels + channel] = !activation ? sum : sigmoid * (activation == Activation::kSilu ? sum : 1);
    }
    if (width > 1) std::copy(batch.accepted.empty() ? seen.end() - (width - 1) : seen.begin() + 1, seen.end(), own);
  }

  /// The results, and the states.
  std::array<Values, 2> expected() const {
    std::array both{Values(x.size()), state};
    for (int64_t i = 0; i < batch.count(); ++i) {
      if (batch.slot(i, 0) < 0 || batch.start(i) == batch.start(i + 1)) continue;
      for (int64_t channel = 0; channel < channels; ++channel) convolve(i, channel, both[0], both[1]);
    }
    return both;
  }

  std::array<Tensor, 2> outputs(Fixture& fixture, Layout layout = Layout::kDense) const {
    return {fixture.output(dtype, {static_cast<int64_t>(x.size()) / channels, channels}, layout),
            fixture.input(state_dtype, {batch.pool_size(), channels, length()}, state, layout)};
  }

  Status attempt(Fixture& fixture, const std::array<Tensor, 2>& outs, std::span<const TensorView> parts,
                 Layout layout) const {
    fixture.trying(dtype, " with a state of ", state_dtype, ", ", channels, " x ", width, ", ", name_of(layout));
    const Tensor weights =
        fixture.input(fixture.pick(std::array{dtype, dtype, kBFloat16, kFloat32}), {channels, width}, weight, layout);
    const Tensor biases = fixture.input(kFloat32, {std::ssize(bias)}, bias, layout);
    const ConvOptions options{bias.empty() ? std::nullopt : std::optional(biases.view()), activation};
    return batch.attempt(fixture, layout, [&](const Context& context, const PooledSequences& sequences) {
      return causal_conv1d(context, outs[0], parts, weights, outs[1], sequences, options);
    });
  }

  Status attempt(Fixture& fixture, const std::array<Tensor, 2>& outs, Layout layout = Layout::kDense) const {
    const Tensor in = fixture.input(dtype, outs[0].view().shape(), x, layout);
    return attempt(fixture, outs, {&in.view(), 1}, layout);
  }

  void compare(const std::array<Tensor, 2>& outs, const std::array<Values, 2>& right) const {
    expect_within(outs[0].values(), right[0], [&](size_t i) { return ulp(right[0][i], dtype) + 1e-5; });
    expect_equal(outs[1].values(), rounded(right[1], state_dtype));
  }

  void check(Fixture& fixture, Layout layout = Layout::kDense) const {
    const auto outs = outputs(fixture, layout);
    expect_ok(attempt(fixture, outs, layout));
    compare(outs, expected());
  }
};

const Case kMixed("causal_conv1d: prefill, decode and padding in one batch", [](Fixture& fixture) {
  for (const DType dtype : kFloatTypes) {
    for (const Layout layout : kLayouts) {
      Batch batch = Batch::of(fixture, {1, 0, 2, 3, 33, 5, 130, 1, 32, 4});
      batch.slots[5] = -1;
      batch.pad_slot = static_cast<int64_t>(batch.slots[9]);
      Conv{batch, dtype, fixture.pick(std::array{8, 40, 43}), 4, fixture.pick(kFloatTypes)}.fill(fixture).check(fixture,
                                                                                                                layout);
    }
  }
  Conv{Batch::of(fixture, std::vector<int64_t>(150, 1)), kBFloat16, 16}.fill(fixture).check(fixture);
  Conv{Batch::of(fixture, {1, 2, 1}), kBFloat16, 2104}.fill(fixture).check(fixture);
  Conv{{.starts = {0, 260, 261}}}.fill(fixture).check(fixture);
  Conv{{.starts = {0}, .padding = 3}}.fill(fixture).check(fixture);
  Conv{{.starts = {0, 0}}}.fill(fixture).check(fixture);
});

const Case kWidths("causal_conv1d: other widths and activations", [](Fixture& fixture) {
  const std::array<std::optional<Activation>, 3> activations{std::nullopt, Activation::kSilu, Activation::kSigmoid};
  for (const int64_t width : {1, 2, 3, 4, 5, 32}) {
    for (const auto& activation : activations) {
      Conv{Batch::of(fixture, {1, 3, 140, 31}),
           fixture.pick(kFloatTypes),
           1 + fixture.below(20),
           width,
           kFloat32,
           activation}
          .fill(fixture)
          .check(fixture, fixture.pick(kLayouts));
    }
  }
});

const Case kSpeculative("causal_conv1d: rolls back to the accepted tokens", [](Fixture& fixture) {
  for (const int64_t width : {1, 2, 4}) {
    for (const Layout layout : kLayouts) {
      Batch batch = Batch::of(fixture, {4, 4, 4, 4, 1, 2, 0, 4}, 4);
      batch.accepted = {1, 2, 3, 4, 4, 2, 0, 0};
      batch.slots[7 * 4] = -1;
      Conv{batch, fixture.pick(kFloatTypes), 24, width}.fill(fixture).check(fixture, layout);
    }
  }
});

const Case kParts("causal_conv1d: channels in parts, and in place", [](Fixture& fixture) {
  for (const int64_t size : {8, 5}) {
    // Each of two heads has its q, its k, a v twice as long, and as much that is not convolved.
    Conv conv{Batch::of(fixture, {1, 40}), kBFloat16, 8 * size};
    const int64_t tokens = conv.fill(fixture).batch.tokens();
    const Tensor projected = fixture.input(kBFloat16, {tokens, 2, 6 * size}, Values(tokens * 12 * size, NAN));
    Values values = projected.values();
    std::vector<TensorView> parts;
    for (const int64_t part : {0, 1, 2}) {
      const int64_t width = part < 2 ? size : 2 * size;
      for (int64_t row = 0; row < tokens * 2; ++row)
        std::copy_n(&conv.x[row / 2 * 8 * size + part * 2 * size + row % 2 * width], width,
                    &values[(row * 6 + part) * size]);
      parts.emplace_back(static_cast<uint16_t*>(projected.view().data()) + part * size, kBFloat16,
                         Dims{tokens, 2, width}, projected.view().strides(), fixture.device());
    }
    projected.set(values);
    const auto outs = conv.outputs(fixture);
    expect_ok(conv.attempt(fixture, outs, parts, Layout::kDense));
    conv.compare(outs, conv.expected());

    outs[0].set(conv.x);
    outs[1].set(conv.state);
    expect_ok(conv.attempt(fixture, outs, {&outs[0].view(), 1}, Layout::kDense));
    conv.compare(outs, conv.expected());
  }
});

const Case kPartsInPlace("causal_conv1d: parts of the tensor that takes the result", [](Fixture& fixture) {
  Conv conv{Batch::of(fixture, {200, 3}), kBFloat16, 96};
  const auto outs = conv.fill(fixture).outputs(fixture);
  outs[0].set(conv.x);
  const TensorView& out = outs[0].view();
  std::vector<TensorView> parts;
  for (const int64_t first : {0, 32, 64})
    parts.emplace_back(static_cast<uint16_t*>(out.data()) + first, kBFloat16, Dims{out.size(0), 32}, out.strides(),
                       fixture.device());
  expect_ok(conv.attempt(fixture, outs, parts, Layout::kDense));
  conv.compare(outs, conv.expected());
});

const Case kOutside("causal_conv1d: an index past its table touches no state", [](Fixture& fixture) {
  for (const SpoiltBatch& spoilt : SpoiltBatch::all()) spoilt.check<Conv>(fixture);
});

const Case kStarts("causal_conv1d: starts outside the tokens read nothing", [](Fixture& fixture) {
  for (const double start : {41.0, 2e9, -1.0, 9.0}) check_wrong_start(fixture, Conv{{{0, 10, 20, 40}}}, start);
});

}  // namespace
}  // namespace ferrule::conformance
