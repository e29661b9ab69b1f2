#include "ferrule/sample.h"

#include <algorithm>
#include <numeric>

#include "conformance/fixture.h"

namespace ferrule::conformance {
namespace {

using enum DType;

Values draw(Fixture& fixture, const TensorView& logits, bool is_random, const SampleOptions& options = {}) {
  Values numbers(logits.size(0));
  std::iota(numbers.begin(), numbers.end(), -3);
  const Tensor seeds = fixture.input(index_type(fixture), {logits.size(0)}, numbers);
  const Tensor tokens = fixture.output(kInt64, {logits.size(0)});
  fixture.run([&](const Context& context) {
    return sample(context, tokens, logits, is_random ? std::optional(seeds.view()) : std::nullopt, options);
  });
  return tokens.values();
}

TensorView repeated(const TensorView& row, int64_t count) {
  return {row.data(), row.dtype(), {count, row.size(0)}, {0, 1}, row.device()};
}

const Case kGreedy("sample: the best token after the penalty, and the first of a tie", [](Fixture& fixture) {
  for (const int64_t width : {1, 7, 64, 1001, 40008}) {
    for (const Layout layout : kLayouts) {
      const DType dtype = fixture.pick(kFloatTypes);
      fixture.trying(dtype, " ", name_of(layout), ", width ", width);
      Values logits = fixture.normal(3 * width, kFloat32, 4);
      Values seen(logits.size());
      Values expected;
      for (size_t i = 0; i < logits.size(); ++i) {
        logits[i] = std::round(logits[i]) - (i < logits.size() / 3 ? 30 : 0);
        seen[i] = static_cast<double>(fixture.below(2));
      }
      Values scores = logits;
      for (size_t i = 0; i < scores.size(); ++i) scores[i] *= seen[i] == 0 ? 1 : (scores[i] < 0 ? 2 : 0.5);
      for (auto row = scores.begin(); row != scores.end(); row += width)
        expected.push_back(static_cast<double>(std::max_element(row, row + width) - row));
      const Tensor in = fixture.input(dtype, {3, width}, logits, layout);
      const Tensor flags = fixture.input(kBool, {3, width}, seen, layout);
      expect_equal(draw(fixture, in, false, {.seen = flags, .repetition_penalty = 2}), expected);
    }
  }
});

const Case kShares("sample: each filter keeps its tokens, in their proportions", [](Fixture& fixture) {
  constexpr int64_t kDraws = 4000;
  const Values weights{2, 8, 0, 1, 4, 1, 16};  // They sum to 32.
  Values logits;
  for (const double weight : weights) logits.push_back(std::log(weight) / 2);
  const Tensor row = fixture.input(kFloat32, {7}, logits);
  // Each with the least weight that stays.
  for (const auto& [options, least] : {std::pair<SampleOptions, double>{{.temperature = 0.5F}, 1},
                                       {{.temperature = 0.5F, .top_k = 3}, 4},
                                       {{.temperature = 0.5F, .top_k = 5}, 1},
                                       {{.temperature = 0.5F, .top_p = 0.8F}, 4},
                                       {{.temperature = 0.5F, .top_k = 3, .top_p = 0.8F}, 8},
                                       {{.temperature = 0.5F, .top_p = 0}, 16},
                                       {{.temperature = 0.5F, .min_p = 0.1F}, 2},
                                       {{.temperature = 1e-44F}, 16}}) {
    fixture.trying("down to weight ", least);
    Values shares(7);
    for (const double token : draw(fixture, repeated(row, kDraws), true, options))
      shares.at(static_cast<size_t>(token)) += 1.0 / kDraws;
    Values expected = weights;
    std::ranges::replace_if(expected, [least = least](double weight) { return weight < least; }, 0);
    const double total = std::accumulate(expected.begin(), expected.end(), 0.0);
    for (double& each : expected) each /= total;
    expect_within(shares, expected, [&](size_t i) { return 4 * std::sqrt(expected[i] / kDraws); });
  }
});

const Case kSameDraws("sample: a seed gives the reference's token in a long row", [](Fixture& fixture) {
  constexpr int64_t kWidth = 33001;
  const Values logits = fixture.normal(kWidth, kBFloat16, 2);
  Fixture reference("reference", {}, 0);
  const Tensor row = fixture.input(kBFloat16, {kWidth}, logits);
  const Tensor on_host = reference.input(kFloat32, {kWidth}, logits);
  for (const SampleOptions& options :
       {SampleOptions{}, {.top_k = 50, .top_p = 0.9F}, {.temperature = 3, .top_p = 0.5F}})
    expect_equal(draw(fixture, repeated(row, 6), true, options), draw(reference, repeated(on_host, 6), true, options));
});

const Case kFaults("sample: logits that are not finite, and bad options", [](Fixture& fixture) {
  const Tensor logits = fixture.input(
      kFloat32, {5, 3},
      {1, NAN, 2, INFINITY, 0, 1, -INFINITY, -INFINITY, -INFINITY, -INFINITY, -3e38, -INFINITY, -3e38, 3e38, 0});
  for (const bool is_random : {false, true})
    expect_equal(draw(fixture, logits, is_random, {.top_k = 2, .top_p = 0.9F}), {-1, -1, -1, 1, 1});
  const Tensor tokens = fixture.output(kInt64, {5});
  for (const auto& [options, part] : {std::pair<SampleOptions, const char*>{{.temperature = 0}, "temperature must"},
                                      {{.repetition_penalty = 2}, "seen is needed"},
                                      {{.top_k = -1}, "top_k must"},
                                      {{.top_p = NAN}, "top_p must"},
                                      {{.min_p = 2}, "min_p must"}}) {
    expect_error(sample(fixture.context(), tokens, logits, std::nullopt, options), StatusCode::kInvalidArgument, part);
  }
  expect(tokens.untouched(), "a refused call wrote its output");
});

const Case kAppend("append_tokens: stop tokens, padding and the counters", [](Fixture& fixture) {
  const Tensor ids = fixture.output(kInt64, {3});
  const Tensor history = fixture.input(kInt64, {2, 3}, Values(6, 9));
  const Tensor step = fixture.input(kInt64, {}, {1});
  const Tensor unfinished = fixture.input(kBool, {3}, {1, 0, 1});
  const Tensor goes_on = fixture.output(kBool, {});
  const Tensor seeds = fixture.input(kInt64, {3}, {5, 6, 7});
  const Tensor seen = fixture.input(kBool, {3, 4}, Values(12, 0));
  const Tensor counters = fixture.input(kInt64, {70}, Values(70, 4));
  const Tensor stops = fixture.input(kInt64, {2}, {8, 3});
  const auto append = [&](const Values& values) {
    const Tensor tokens = fixture.input(kInt64, {3}, values);
    expect_ok(append_tokens(fixture.context(), {ids, history, step, unfinished, goes_on, seeds, seen, counters}, tokens,
                            stops, 1));
    return goes_on.values()[0] != 0;
  };
  expect(append({3, 2, 2}), "it ended early");
  expect(!append({0, 0, -1}), "it did not end");
  expect_equal(history.values(), {1, 1, -1, 3, 1, 2});
  expect_equal(ids.values(), {1, 1, 0});
  expect_equal(seen.values(), {0, 1, 0, 1, 0, 1, 0, 0, 0, 0, 1, 0});
  expect_equal(seeds.values(), {7, 8, 9});
  expect_equal(counters.values(), Values(70, 6));
  expect_equal(step.values(), {3});
});

}  // namespace
}  // namespace ferrule::conformance
