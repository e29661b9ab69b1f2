#include "ferrule/attention.h"

#include <algorithm>

#include "conformance/fixture.h"

namespace ferrule::conformance {
namespace {

using enum DType;

struct Problem {
  DType dtype;
  int64_t queries;
  int64_t key_heads;
  int64_t group;
  int64_t size;
  int64_t capacity;
  Values lengths;
  AttentionOptions options = {};
  Values mask = {};   // For each token and slot.
  Values sinks = {};  // For each head.
  Values q = {};
  Values keys = {};
  Values values = {};

  int64_t sequences() const { return static_cast<int64_t>(lengths.size()); }
  Dims query_shape() const { return {sequences(), queries, key_heads * group, size}; }
  Dims cache_shape() const { return {sequences(), key_heads, capacity, size}; }

  bool sees(int64_t token, int64_t key) const {
    const auto length = static_cast<int64_t>(lengths[token / queries]);
    const int64_t end = options.causal ? length - queries + token % queries + 1 : length;
    return key < end && key >= end - options.window.value_or(end) &&
           (mask.empty() || mask[token * capacity + key] != 0);
  }

  /// Slots that no query sees hold NaN.
  Problem& fill(Fixture& fixture, double deviation = 1) {
    q = fixture.normal(count_of(query_shape()), dtype, deviation);
    keys = fixture.normal(count_of(cache_shape()), dtype);
    values = fixture.normal(count_of(cache_shape()), dtype);
    for (int64_t slot = 0; slot < sequences() * key_heads * capacity; ++slot) {
      bool is_seen = false;
      for (int64_t i = 0; i < queries; ++i) is_seen |= sees(slot / capacity / key_heads * queries + i, slot % capacity);
      for (int64_t i = 0; i < size && !is_seen; ++i) keys[slot * size + i] = values[slot * size + i] = NAN;
    }
    return *this;
  }

  Values expected() const {
    Values result(q.size(), 0);
    for (int64_t row = 0; row * size < count_of(query_shape()); ++row) {
      const int64_t token = row / group / key_heads;
      const int64_t first = (token / queries * key_heads + row / group % key_heads) * capacity;
      double total = sinks.empty() ? 0 : std::exp(sinks[row % (key_heads * group)]);
      for (int64_t key = 0; key < capacity; ++key) {
        if (!sees(token, key)) continue;
        double score = 0;
        for (int64_t i = 0; i < size; ++i) score += q[row * size + i] * keys[(first + key) * size + i];
        score *= options.scale.value_or(1 / std::sqrt(size));
        const double weight =
            std::exp(options.softcap ? *options.softcap * std::tanh(score / *options.softcap) : score);
        total += weight;
        for (int64_t i = 0; i < size; ++i) result[row * size + i] += weight * values[(first + key) * size + i];
      }
      for (int64_t i = 0; i < size && total != 0; ++i) result[row * size + i] /= total;
    }
    return result;
  }

  Status attempt(Fixture& fixture, const Tensor& out, Layout layout = Layout::kDense) const {
    const std::array in{fixture.input(dtype, query_shape(), q, layout),
                        fixture.input(dtype, cache_shape(), keys, layout),
                        fixture.input(dtype, cache_shape(), values, layout),
                        fixture.input(fixture.pick(std::array{kInt32, kInt64}), {sequences()}, lengths, layout),
                        fixture.input(kBool, {sequences(), queries, mask.empty() ? 0 : capacity}, mask, layout)};
    AttentionOptions all = options;
    if (!mask.empty()) all.mask = in[4];
    std::optional<Tensor> sink_logits;
    if (!sinks.empty())
      all.sinks =
          sink_logits.emplace(fixture.input(fixture.pick(kFloatTypes), {key_heads * group}, sinks, layout)).view();
    return fixture.attempt(
        [&](const Context& context) { return attention(context, out, in[0], {in[1], in[2]}, in[3], all); });
  }

  Values check(Fixture& fixture, Layout layout = Layout::kDense, double slack = 2e-5) const {
    fixture.trying(dtype, " ", name_of(layout), ", q ", query_shape(), ", cache ", cache_shape());
    const Tensor out = fixture.output(dtype, query_shape(), layout);
    expect_ok(attempt(fixture, out, layout));
    const Values wanted = expected();
    // One zero may be a sum that cancels, and a row of them has no key.
    expect_within(out.values(), wanted, [&](size_t i) {
      return wanted[i] == 0 && wanted[i - i % size] == 0 ? 0 : ulp(wanted[i], dtype) + slack;
    });
    return out.values();
  }
};

const Case kSizes("attention: every head size, group and number of queries", [](Fixture& fixture) {
  for (const int64_t size : {1, 8, 13, 64, 72, 128, 136, 256, 300, 512}) {
    for (const auto& [queries, group] : {std::pair<int64_t, int64_t>{1, 1}, {1, 7}, {2, 3}, {19, 1}, {7, 5}}) {
      Problem{fixture.pick(kFloatTypes), queries, 1 + fixture.below(2), group, size, 70, {70, 5, 0}}
          .fill(fixture)
          .check(fixture);
    }
  }
});

const Case kPrompts("attention: prompts that fill several blocks of queries", [](Fixture& fixture) {
  for (const int64_t queries : {86, 130}) {
    Problem problem{fixture.pick(kFloatTypes), queries, 2, 3, 24, 150, {150, 131}};
    if (queries == 130) problem.options.window = 37;
    problem.fill(fixture).check(fixture);
  }
});

const Case kLengths("attention: lengths around each tile and part", [](Fixture& fixture) {
  for (const double length : {1, 31, 32, 33, 48, 49, 64, 65, 129, 1537, 4100}) {
    for (const int64_t queries : {1, 9}) {
      Problem{fixture.pick(kFloatTypes), queries, 1, 4, 32, static_cast<int64_t>(length) + fixture.below(3), {length}}
          .fill(fixture)
          .check(fixture);
    }
  }
  for (const DType dtype : {kFloat16, kBFloat16}) {
    for (const int64_t size : {64, 128, 256})
      Problem{dtype, 1, 1, 11, size, 2200, {2200, 17}}.fill(fixture).check(fixture);
  }
  Problem{kBFloat16, 1, 8, 4, 128, 40, Values(24, 37)}.fill(fixture).check(fixture);
});

const Case kOptions("attention: windows, masks, caps and scales, in every layout", [](Fixture& fixture) {
  for (const Layout layout : kLayouts) {
    for (int flags = 0; flags < 16; ++flags) {
      const int64_t size = fixture.pick(std::array{16, 64});
      Problem problem{fixture.pick(kFloatTypes), flags % 2 == 0 ? 1 : 21, 2, 2, size, 150, {150, 77}};
      if ((flags & 2) != 0) problem.options.window = fixture.pick(std::array<int64_t, 4>{1, 5, 70, INT64_MAX});
      if ((flags & 2) == 0) problem.options.causal = fixture.below(2) == 0;
      if ((flags & 4) != 0) problem.options.softcap = fixture.pick(std::array{0.5F, 50.0F, 1e6F});
      if (fixture.below(2) == 0) problem.options.scale = fixture.pick(std::array{0.0F, -0.3F, 0.5F});
      for (int64_t i = 0; (flags & 8) != 0 && i < 2 * problem.queries * 150; ++i)
        problem.mask.push_back(i % 150 >= 70 && fixture.below(3) > 0 ? 1 : 0);
      problem.fill(fixture).check(fixture, layout);
    }
  }
});

const Case kSinks("attention: sinks, in every kernel, with and without split keys", [](Fixture& fixture) {
  for (const int64_t size : {13, 32, 64, 128, 256}) {
    for (const auto& [queries, length] :
         {std::pair<int64_t, double>{1, 3}, {1, 64}, {1, 65}, {1, 700}, {2, 33}, {70, 75}}) {
      Problem problem{fixture.pick(kFloatTypes),    queries,    2, fixture.pick(std::array{1, 5, 9}), size,
                      static_cast<int64_t>(length), {length, 0}};
      if (fixture.below(2) == 0) problem.options.softcap = 2.0F;
      if (fixture.below(3) == 0) problem.options.window = 40;
      for (int64_t head = 0; head < 2 * problem.group; ++head)
        problem.sinks.push_back(fixture.pick(std::array<double, 8>{-INFINITY, -2.5, 0, 1, 3, 4.5, 8, 200}));
      problem.fill(fixture).check(fixture,
                                  fixture.pick(std::array{Layout::kDense, Layout::kDense, Layout::kMisaligned}));
    }
  }
});

const Case kLarge("attention: large scores overflow nothing, and a NaN stays in its head", [](Fixture& fixture) {
  for (const int64_t queries : {1, 20}) {
    Problem problem{kFloat16, queries, 1, 3, 64, 200, {200}};
    problem.fill(fixture, 60).q[64] = NAN;
    problem.check(fixture, Layout::kDense, 1e-3);
  }
});

const Case kGrowth("attention: the bits do not depend on the capacity", [](Fixture& fixture) {
  Problem small{kFloat32, 1, 1, 2, 64, 300, {300}};
  Problem large = small.fill(fixture);
  large.capacity = 5000;
  large.keys.resize(large.capacity * 64, NAN);
  large.values.resize(large.capacity * 64, NAN);
  expect_equal(large.check(fixture), small.check(fixture));
});

const Case kOutside("attention: a length outside the cache reads nothing", [](Fixture& fixture) {
  for (const double length : {-1.0, 9.0, 2e9}) {
    for (const int64_t queries : {1, 20}) {
      Problem problem{kFloat32, queries, 1, 2, 8, 8, {8, 0}};
      if (length > 0) problem.sinks = {0, 1};
      Values expected = problem.fill(fixture).expected();
      problem.lengths[1] = length;
      const Tensor out = fixture.output(kFloat32, problem.query_shape());
      const Status status = problem.attempt(fixture, out);
      if (fixture.on_host()) {
        expect_error(status, StatusCode::kFailed, "seq_lens must be in [0, 8], got ");
        expect(out.untouched(), "a refused call wrote its output");
        continue;
      }
      expect_ok(status);
      std::fill(expected.begin() + queries * 16, expected.end(), NAN);
      expect_within(out.values(), expected, [](size_t /*i*/) { return 1e-5; });
    }
  }
});

const Case kRefusals("attention: empty tensors and bad arguments", [](Fixture& fixture) {
  Problem{kFloat32, 2, 1, 2, 8, 0, {0}}.fill(fixture).check(fixture);
  Problem{kFloat32, 0, 1, 2, 8, 4, {3}}.fill(fixture).check(fixture);
  const auto refuses = [&](int64_t size, const AttentionOptions& options, const char* message) {
    Problem problem{kFloat32, 1, 1, 2, size, 4, {3}};
    problem.fill(fixture).options = options;
    const Tensor out = fixture.output(kFloat32, problem.query_shape());
    expect_error(problem.attempt(fixture, out), StatusCode::kInvalidArgument, message);
    expect(out.untouched(), "a refused call wrote its output");
  };
  refuses(513, {}, "q must have heads of at most 512 values, got 513");
  refuses(8, {.window = 0}, "window must be at least 1, got 0");
  refuses(8, {.causal = false, .window = 2}, "causal must be true with a window");
  refuses(8, {.softcap = 0}, "softcap must be finite and above 0");
  refuses(8, {.scale = NAN}, "scale must be finite");
});

}  // namespace
}  // namespace ferrule::conformance
