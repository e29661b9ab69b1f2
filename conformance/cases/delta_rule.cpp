#include "conformance/cases/deltanet.h"

namespace ferrule::conformance {
namespace {

using enum DType;

struct DeltaRule {
  Batch batch;
  DType dtype = kBFloat16;
  int64_t key_size = 32;
  int64_t value_size = 32;
  int64_t key_heads = 1;
  int64_t heads = 2;
  DType state_dtype = kFloat32;
  bool l2norm = true;
  std::optional<float> scale = {};
  Values q = {}, k = {}, v = {}, g = {}, beta = {}, state = {};
  Values a_log = {}, dt_bias = {};
  int64_t tokens_a_part = 1;
  int64_t gate_size = 1;  // For KDA, that of a key.

  int64_t head_size() const { return key_size * value_size; }
  int64_t tokens() const { return std::ssize(beta) / heads; }

  DeltaRule& gating_channels(bool does = true) {
    gate_size = does ? key_size : 1;
    return *this;
  }

  DeltaRule& fill(Fixture& fixture) {
    const auto random = [&](int64_t size, DType type, double deviation) {
      Values values = fixture.normal(batch.start(batch.count()) * size, type, deviation);
      values.resize(batch.tokens() * size, NAN);
      return values;
    };
    const double deviation = l2norm ? 3 : 0.8 / std::sqrt(key_size);
    q = random(key_heads * key_size, dtype, deviation);
    k = random(key_heads * key_size, dtype, deviation);
    v = random(heads * value_size, dtype, 1);
    g = random(heads * gate_size, kFloat32, 0.03);
    beta = random(heads, kFloat32, 1);
    for (double& value : g) value = -std::abs(value);
    for (double& value : beta) value = rounded(1 / (1 + std::exp(value)), dtype);
    state = fixture.normal(batch.pool_size() * heads * head_size(), state_dtype);
    for (int64_t i = 0; i < batch.count(); ++i) {
      if (batch.starts_from_zeros(i) && batch.slot(i, 0) >= 0 && batch.accepted.empty())
        std::fill_n(state.begin() + batch.slot(i, 0) * heads * head_size(), heads * head_size(), NAN);
    }
    return *this;
  }

  /// q = k = e0, v = 2 e0, no decay and beta = 1/2: the results are 1, 1.5, 1.75 and so on.
  static DeltaRule toy(const Batch& batch, DType dtype, int64_t size = 32) {
    DeltaRule rule{batch, dtype, size, size, 1, 1, kFloat32, false, 1.0F};
    rule.q = rule.v = Values(batch.tokens() * size);
    for (int64_t token = 0; token < batch.tokens(); ++token) rule.v[token * size] = 2 * (rule.q[token * size] = 1);
    rule.k = rule.q;
    rule.g = Values(batch.tokens(), 0);
    rule.beta = Values(batch.tokens(), 0.5);
    rule.state = Values(batch.pool_size() * rule.head_size());
    return rule;
  }

  Values key_of(const Values& all, int64_t token, int64_t head) const {
    const auto first = all.begin() + (token * key_heads + head / (heads / key_heads)) * key_size;
    Values key(first, first + key_size);
    const double length = std::sqrt(std::inner_product(key.begin(), key.end(), key.begin(), 1e-6));
    for (double& value : key) value /= l2norm ? length : 1;
    return key;
  }

  void recur(int64_t sequence, int64_t head, Values& out, Values& after) const {
    const auto place = [&](int64_t slot) { return after.begin() + (slot * heads + head) * head_size(); };
    Values memory(head_size());
    if (!batch.starts_from_zeros(sequence))
      std::copy_n(place(batch.slot(sequence, batch.accepted_of(sequence) - 1)), head_size(), memory.begin());
    for (int64_t token = batch.start(sequence); token < batch.start(sequence + 1); ++token) {
      const Values key = key_of(k, token, head);
      const Values query = key_of(q, token, head);
      const int64_t at = token * heads + head;
      for (int64_t i = 0; i < key_size; ++i) {
        const double gate = g[at * gate_size + i % gate_size];
        const double decay = a_log.empty() ? std::exp(gate)
                                           : std::pow(1 + std::exp(gate + dt_bias[head * gate_size + i % gate_size]),
                                                      -std::exp(a_log[head]));
        for (int64_t row = 0; row < value_size; ++row) memory[row * key_size + i] *= decay;
      }
      const double rate = a_log.empty() ? beta[at] : 1 / (1 + std::exp(-beta[at]));
      for (int64_t row = 0; row < value_size; ++row) {
        double* values = &memory[row * key_size];
        const double delta =
            rate * (v[at * value_size + row] - std::inner_product(key.begin(), key.end(), values, 0.0));
        for (int64_t i = 0; i < key_size; ++i) values[i] += delta * key[i];
        out[at * value_size + row] =
            std::inner_product(query.begin(), query.end(), values, 0.0) * (scale ? *scale : 1 / std::sqrt(key_size));
      }
      const int64_t slot = batch.slot(sequence, batch.columns > 1 ? token - batch.start(sequence) : 0);
      if (slot >= 0) std::ranges::copy(memory, place(slot));
    }
  }

  /// The results, and the states.
  std::array<Values, 2> expected() const {
    std::array both{Values(v.size()), state};
    for (int64_t i = 0; i < batch.count(); ++i) {
      if (batch.start(i) == batch.start(i + 1) || batch.slot(i, 0) < 0) continue;
      for (int64_t head = 0; head < heads; ++head) recur(i, head, both[0], both[1]);
    }
    return both;
  }

  std::array<Tensor, 2> outputs(Fixture& fixture, Layout layout = Layout::kDense) const {
    return {fixture.output(dtype, {tokens(), heads, value_size}, layout),
            fixture.input(state_dtype, {batch.pool_size(), heads, value_size, key_size}, state, layout)};
  }

  Status attempt(Fixture& fixture, const std::array<Tensor, 2>& outs, Layout layout = Layout::kDense) const {
    fixture.trying(dtype, " with a state of ", state_dtype, ", ", value_size, " x ", key_size, ", ", tokens(),
                   " tokens, ", name_of(layout));
    const Dims gates = fixture.below(2) == 0 ? Dims{tokens(), heads} : Dims{tokens(), key_heads, heads / key_heads};
    const std::array in{
        fixture.input(dtype, {tokens(), key_heads, key_size}, q, layout),
        fixture.input(dtype, {tokens(), key_heads, key_size}, k, layout),
        fixture.input(dtype, {tokens(), heads, value_size}, v, layout),
        fixture.input(kFloat32, gate_size > 1 ? Dims{tokens(), heads, key_size} : gates, g, layout),
        fixture.input(dtype, gates, beta, layout),
        fixture.input(kFloat32, {std::ssize(a_log)}, a_log, layout),
        fixture.input(dtype, gate_size > 1 ? Dims{std::ssize(a_log), key_size} : Dims{std::ssize(a_log)}, dt_bias,
                      layout)};
    DeltaRuleOptions options{scale, l2norm};
    if (!a_log.empty()) options = {scale, l2norm, in[5].view(), in[6].view()};
    return batch.attempt(fixture, layout, [&](const Context& context, const PooledSequences& sequences) {
      return gated_delta_rule(context, outs[0], {in[0], in[1], in[2], in[3], in[4]}, outs[1], sequences, options);
    });
  }

  /// The bound holds for each part of the results and each state on its own. Zeros, NaN and untouched states are exact.
  void compare(const std::array<Tensor, 2>& outs, const std::array<Values, 2>& right) const {
    const auto compare_parts = [](const Values& got, const Values& wanted, const Values& before, int64_t size,
                                  double bound) {
      for (int64_t first = 0; first < std::ssize(got); first += size) {
        const Values part(got.begin() + first, got.begin() + first + size);
        const Values expected(wanted.begin() + first, wanted.begin() + first + size);
        if (std::isnan(expected[0]) || std::equal(expected.begin(), expected.end(), before.begin() + first)) {
          expect_equal(part, expected);
        } else {
          const double error = relative_error(part, expected);
          expect(error <= bound, "part ", first / size, " of size ", size, " has a relative error of ", error);
        }
      }
    };
    const double bound = dtype == kFloat32 ? 1e-4 : 1e-2;
    compare_parts(outs[0].values(), right[0], Values(v.size()), tokens_a_part * heads * value_size, bound);
    compare_parts(outs[1].values(), right[1], state, heads * head_size(), state_dtype == kFloat32 ? bound : 1e-2);
  }

  void check(Fixture& fixture, Layout layout = Layout::kDense) const {
    const auto outs = outputs(fixture, layout);
    expect_ok(attempt(fixture, outs, layout));
    compare(outs, expected());
  }
};

/// Each type, and the one with the size that have kernels of their own.
constexpr std::pair<DType, int64_t> kForms[] = {{kFloat32, 32}, {kFloat16, 32}, {kBFloat16, 32}, {kBFloat16, 128}};

const Case kTuned("gated_delta_rule: size 128, with lengths around each chunk", [](Fixture& fixture) {
  for (const DType dtype : kFloatTypes) {
    Batch batch = Batch::of(fixture, {1, 0, 31, 32, 33, 2, 40, 97, 11, 12, 16, 17, 1, 35});
    batch.slots[6] = -1;
    batch.pad_slot = static_cast<int64_t>(batch.slots[12]);
    DeltaRule{batch, dtype, 128, 192, 2, 2, fixture.pick(kFloatTypes), false, -2}.fill(fixture).check(
        fixture, fixture.pick(kLayouts));
    DeltaRule{batch, dtype, 128, 128, 1, 2}.fill(fixture).check(fixture);
    expect(dtype == kFloat32 || fixture.kernel().find("chunks") != std::string::npos ||
               fixture.kernel().starts_with("loops"),
           "prefill ran ", fixture.kernel());
  }
});

const Case kCrowded("gated_delta_rule: size 128, with more heads than a device has cores", [](Fixture& fixture) {
  DeltaRule{Batch::of(fixture, {33, 200, 64, 1, 45, 32}), kBFloat16, 128, 128, 4, 16, fixture.pick(kFloatTypes)}
      .fill(fixture)
      .check(fixture);
  for (const auto& [dtype, value_size] : {std::pair<DType, int64_t>{kBFloat16, 64}, {kFloat16, 128}})
    DeltaRule{Batch::of(fixture, {450, 0, 33, 2, 97, 32, 5, 64}), dtype, 128, value_size, 3, 9}.fill(fixture).check(
        fixture);
});

const Case kLong("gated_delta_rule: size 128, with few long sequences and little decay", [](Fixture& fixture) {
  for (const auto& [dtype, is_kda] : {std::pair{kBFloat16, false}, {kFloat16, false}, {kBFloat16, true}}) {
    DeltaRule rule{Batch::of(fixture, {2100, 300, 40, 1}), dtype, 128, 128, 1, 1};
    // Early tokens then still matter at the end.
    for (double& value : rule.gating_channels(is_kda).fill(fixture).g) value /= 64;
    for (double& value : rule.beta) value /= 16;
    rule.check(fixture);
  }
});

const Case kChannels("gated_delta_rule: a gate for each key channel (KDA)", [](Fixture& fixture) {
  for (const auto& [key_size, value_size] :
       {std::pair<int64_t, int64_t>{128, 128}, {128, 64}, {16, 32}, {80, 64}, {3, 9}, {136, 16}}) {
    for (const DType dtype : kFloatTypes) {
      DeltaRule rule{Batch::of(fixture, {1, 0, 31, 32, 70, 12}),
                     dtype,
                     key_size,
                     value_size,
                     2,
                     2 * (1 + fixture.below(2)),
                     fixture.pick(kFloatTypes),
                     fixture.below(2) == 0};
      rule.gating_channels().fill(fixture).check(fixture, key_size == 128 ? Layout::kDense : fixture.pick(kLayouts));
    }
  }
  Batch drafts = Batch::of(fixture, {4, 3, 4}, 4);
  drafts.accepted = {4, 1, 2};
  DeltaRule{drafts, kBFloat16, 128, 64}.gating_channels().fill(fixture).check(fixture);
});

const Case kStrongChannels("gated_delta_rule: KDA with strong decay in some channels, and with raw gates",
                           [](Fixture& fixture) {
                             for (const auto& [dtype, size] : kForms) {
                               DeltaRule rule{Batch::of(fixture, {100, 3}), dtype, size, size};
                               for (double& value : rule.gating_channels().fill(fixture).g)
                                 value = fixture.below(9) == 0
                                             ? fixture.pick(std::array{-6.0, -90.0, -3e4, -double{INFINITY}})
                                             : value;
                               rule.q = rule.k;
                               rule.check(fixture);
                               rule.g = fixture.normal(std::ssize(rule.g), kFloat32, 2);
                               rule.a_log = {2.75, -4};
                               rule.dt_bias = fixture.normal(2 * size, dtype, 8);
                               rule.check(fixture);
                             }
                           });

const Case kSizes("gated_delta_rule: other sizes, layouts and types of state", [](Fixture& fixture) {
  for (const auto& [key_size, value_size] :
       {std::pair<int64_t, int64_t>{16, 32}, {80, 64}, {3, 9}, {21, 35}, {136, 16}, {512, 40}}) {
    for (const Layout layout : kLayouts) {
      DeltaRule{Batch::of(fixture, {1, 45, 3}),
                fixture.pick(kFloatTypes),
                key_size,
                value_size,
                2,
                2 * (1 + fixture.below(3)),
                fixture.pick(kFloatTypes),
                fixture.below(2) == 0,
                fixture.pick(std::array<std::optional<float>, 2>{std::nullopt, -2})}
          .fill(fixture)
          .check(fixture, layout);
    }
  }
  DeltaRule{Batch::of(fixture, std::vector<int64_t>(70, 1))}.fill(fixture).check(fixture);
  DeltaRule{{.starts = {0, 40, 41}}}.fill(fixture).check(fixture);
  DeltaRule{{.starts = {0}, .padding = 40}}.fill(fixture).check(fixture);
  DeltaRule{{.starts = {0, 0}}}.fill(fixture).check(fixture);
});

const Case kXmxTiles("gated_delta_rule: around XMX's tiles", [](Fixture& fixture) {
  for (const auto& [key_size, value_size] : {std::pair<int64_t, int64_t>{32, 160}, {64, 96}, {96, 64}, {128, 32}}) {
    for (const bool is_kda : {false, true}) {
      DeltaRule rule{Batch::of(fixture, {31, 32, 33, 40, 41, 48, 49, 63, 64, 65}),
                     kBFloat16,
                     key_size,
                     value_size,
                     2,
                     is_kda ? 2 : 4,
                     fixture.pick(kFloatTypes)};
      rule.gating_channels(is_kda).fill(fixture).check(fixture,
                                                       fixture.pick(std::array{Layout::kDense, Layout::kSliced}));
      fixture.expect_kernel("xmx_emulated", "xmx2d_chunks");
    }
  }
});

const Case kTails("gated_delta_rule: every length from 1 to 200", [](Fixture& fixture) {
  Batch batch{{0}};
  for (int length = 1; length <= 200; ++length) batch.starts.push_back(batch.starts.back() + length);
  for (const auto& form : kForms) {
    const DType dtype = form.first;
    Values expected;
    for (int length = 1; length <= 200; ++length) {
      for (int t = 1; t <= length; ++t) {
        expected.push_back(2 - std::ldexp(1, 1 - t));
        expected.resize(expected.size() + form.second - 1);
      }
    }
    const DeltaRule rule = DeltaRule::toy(batch, dtype, form.second);
    const auto outs = rule.outputs(fixture);
    expect_ok(rule.attempt(fixture, outs));
    expect_within(outs[0].values(), expected, [&](size_t i) { return expected[i] == 0 ? 0 : ulp(1.5, dtype); });
  }
});

const Case kPadding("gated_delta_rule: two conventions of padding", [](Fixture& fixture) {
  const auto check = [&](const Values& slots, int64_t pad_slot, const Values& expected) {
    const DeltaRule rule = DeltaRule::toy({.starts = {0, 1, 2, 3}, .slots = slots, .pad_slot = pad_slot}, kFloat32);
    const auto outs = rule.outputs(fixture);
    expect_ok(rule.attempt(fixture, outs));
    const Values state = outs[1].values();
    expect_equal({state[0], state[rule.head_size()], state[2 * rule.head_size()]}, expected);
  };
  check({0, -1, 2}, -1, {1, 0, 1});
  check({1, 0, 0}, 0, {0, 1, 0});
});

const Case kDecay("gated_delta_rule: strong decay does not overflow", [](Fixture& fixture) {
  for (const auto& [dtype, size] : kForms) {
    for (const double strong : {-6.0, -90.0, -3e4, -1e38, -double{INFINITY}}) {
      DeltaRule rule{Batch::of(fixture, {100, 3}), dtype, size, size};
      for (double& value : rule.fill(fixture).g) value = fixture.below(3) == 0 ? rounded(strong, kFloat32) : value;
      // After such a decay a result is v (k . q), whose relative error has no bound unless they are alike.
      rule.q = rule.k;
      rule.check(fixture);
    }
  }
});

const Case kAlike("gated_delta_rule: one key over and over, with no decay", [](Fixture& fixture) {
  for (const auto& [dtype, size] : kForms) {
    for (const double beta : {1.0, 0.875, 0.0625}) {
      DeltaRule rule{{.starts = {0, 300}}, dtype, size, size};
      rule.fill(fixture);
      for (size_t i = 0; i < rule.k.size(); ++i) rule.q[i] = rule.k[i] = rule.k[i % rule.key_size];
      std::ranges::fill(rule.g, 0);
      std::ranges::fill(rule.beta, beta);
      // A small beta leaves results far below the state, whose rounding to bf16 shows in a chunk's first token.
      rule.tokens_a_part = beta < 0.5 ? 30 : 1;
      rule.check(fixture);
    }
  }
});

const Case kRawGates("gated_delta_rule: makes the gates from a layer's a and b", [](Fixture& fixture) {
  for (const auto& [dtype, size] : kForms) {
    DeltaRule rule{Batch::of(fixture, {1, 70, 5}), dtype, size, size, 2, 6};
    rule.fill(fixture).q = rule.k;
    rule.g = fixture.normal(std::ssize(rule.g), kFloat32, 2);
    rule.beta = fixture.normal(std::ssize(rule.g), dtype, 2);
    rule.beta[6] = -200;
    rule.beta[7] = 200;
    rule.a_log = {0, 2.75, -4, 14, 1, -8};
    rule.dt_bias = {1, -4, 0, -18, -200, 200};
    rule.check(fixture);
  }
});

const Case kSpeculative("gated_delta_rule: rolls back to the accepted tokens", [](Fixture& fixture) {
  for (const Layout layout : kLayouts) {
    Batch batch = Batch::of(fixture, {4, 4, 4, 4, 1, 2, 0, 4}, 4);
    batch.accepted = {1, 2, 3, 4, 4, 2, 0, 0};
    batch.slots[2] = batch.slots[7 * 4] = -1;
    DeltaRule{batch, fixture.pick(kFloatTypes), 128, 40, 1, 2, fixture.pick(kFloatTypes)}.fill(fixture).check(fixture,
                                                                                                              layout);
  }
  Batch usual = Batch::of(fixture, {4, 3, 4}, 4);
  usual.accepted = {4, 1, 2};
  usual.slots[2] = -1;
  DeltaRule{usual, kBFloat16, 128, 64}.fill(fixture).check(fixture);
  DeltaRule{Batch::of(fixture, {40}, 40)}.fill(fixture).check(fixture);
});

const Case kApart("gated_delta_rule: a NaN stays in its sequence", [](Fixture& fixture) {
  for (const auto& [dtype, size] : kForms) {
    DeltaRule rule{Batch::of(fixture, {40, 33, 35, 1, 2}), dtype, size, size, 1, 1};
    rule.fill(fixture).k[40 * size] = NAN;
    rule.g[108] = NAN;
    rule.check(fixture);
  }
});

const Case kOutside("gated_delta_rule: an index past its table touches no state", [](Fixture& fixture) {
  auto batches = SpoiltBatch::all();
  batches.push_back({{{0, 2, 4, 6}, {0, 1, 2, 7, 4, 5}, 2, {1, 1, 2}}, "slots must be below 7, got 7"});
  batches.push_back({{{0, 2, 50, 90}, {0, 4, 2}}, "slots must be below 4, got 4"});
  for (const SpoiltBatch& spoilt : batches) spoilt.check<DeltaRule>(fixture);
});

const Case kStarts("gated_delta_rule: starts outside the tokens read nothing", [](Fixture& fixture) {
  for (const double start : {121.0, 2e9, -1.0, 3.0}) {
    for (const int64_t size : {32, 128})
      check_wrong_start(fixture, DeltaRule{{{0, 40, 80, 120}}, kBFloat16, size, size}, start);
  }
});

}  // namespace
}  // namespace ferrule::conformance
