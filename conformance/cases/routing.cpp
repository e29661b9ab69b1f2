#include <algorithm>

#include "conformance/fixture.h"
#include "ferrule/moe.h"

namespace ferrule::conformance {
namespace {

using enum DType;

std::pair<Values, Values> route(Fixture& fixture, DType dtype, const Values& logits, int64_t experts, int64_t chosen,
                                bool normalize, Layout layout = Layout::kDense) {
  const int64_t tokens = static_cast<int64_t>(logits.size()) / experts;
  const Tensor in = fixture.input(dtype, {tokens, experts}, logits, layout);
  const Tensor weights = fixture.output(kFloat32, {tokens, chosen}, layout);
  const Tensor ids = fixture.output(fixture.pick(std::array{kInt32, kInt64}), {tokens, chosen}, layout);
  fixture.run([&](const Context& context) { return moe_route(context, weights, ids, in, {.normalize = normalize}); });
  return {weights.values(), ids.values()};
}

const Case kRoute("moe_route: the largest logits in order, and the lower expert of a tie", [](Fixture& fixture) {
  for (const auto& [experts, chosen] :
       {std::pair<int64_t, int64_t>{1, 1}, {5, 5}, {33, 2}, {128, 8}, {70, 40}, {1024, 10}}) {
    for (const Layout layout : kLayouts) {
      const bool normalize = fixture.below(2) == 0;
      fixture.trying(chosen, " of ", experts, " ", name_of(layout));
      Values logits = fixture.normal(19 * experts, kFloat32, 8);
      for (double& logit : logits) logit = std::round(logit) / 4;
      Values ids;
      Values weights;
      for (size_t first = 0; first < logits.size(); first += experts) {
        std::vector<std::pair<double, int64_t>> order(experts);
        for (int64_t expert = 0; expert < experts; ++expert) order[expert] = {-logits[first + expert], expert};
        std::ranges::sort(order);
        double total = 0;
        for (int64_t i = 0; i < (normalize ? chosen : experts); ++i) total += std::exp(-order[i].first);
        for (int64_t i = 0; i < chosen; ++i) {
          ids.push_back(static_cast<double>(order[i].second));
          weights.push_back(std::exp(-order[i].first) / total);
        }
      }
      const auto got = route(fixture, fixture.pick(kFloatTypes), logits, experts, chosen, normalize, layout);
      expect_equal(got.second, ids);
      expect_within(got.first, weights, [&](size_t i) { return 1e-5 * weights[i]; });
    }
  }
});

const Case kGroups("moe_route: groups, sigmoids and a bias", [](Fixture& fixture) {
  const Tensor logits = fixture.input(fixture.pick(kFloatTypes), {1, 6}, {3, -9, 1, 1, 0, 2});
  const Tensor bias = fixture.input(kFloat32, {6}, {0, 0, 0.5, 0, 0, 0});
  const Tensor weights = fixture.output(kFloat32, {1, 2});
  const Tensor ids = fixture.output(kInt64, {1, 2});
  const auto attempt = [&](const RouteOptions& options) {
    return fixture.attempt([&](const Context& context) { return moe_route(context, weights, ids, logits, options); });
  };
  const auto gives = [&](const RouteOptions& options, const Values& experts, const Values& expected) {
    expect_ok(attempt(options));
    expect_equal(ids.values(), experts);
    expect_within(weights.values(), expected, [](size_t /*i*/) { return 1e-4; });
  };
  gives({.normalize = false, .groups = 3, .top_groups = 1, .scale = 2}, {0, 1}, {1.18463, 0});
  gives({.normalize = false, .sigmoid = true}, {0, 5}, {0.95257, 0.88080});
  // The first group has the best expert, but the worst sum of two.
  gives({.sigmoid = true, .bias = bias, .groups = 3, .top_groups = 2}, {2, 5}, {0.45355, 0.54645});
  expect_error(attempt({.bias = bias}), StatusCode::kInvalidArgument, "bias must come with sigmoid scores");
  expect_error(attempt({.groups = 4}), StatusCode::kInvalidArgument, "groups must");
  expect_error(attempt({.groups = 6}), StatusCode::kInvalidArgument, "top_groups must be from 2 to 6, got 1");
});

const Case kExtremes("moe_route: ids are distinct experts, whatever the logits", [](Fixture& fixture) {
  const auto [weights, ids] =
      route(fixture, kFloat32, {1, NAN, 2, -INFINITY, 3e38, -INFINITY, -0.0, 0, -5}, 3, 2, true);
  expect_equal(ids, {1, 2, 1, 0, 0, 1});
  expect_equal(weights, {NAN, NAN, 1, 0, 0.5, 0.5});
  expect_equal(route(fixture, kFloat32, {}, 3, 2, true).second, {});
  const Tensor logits = fixture.output(kFloat32, {2, 3});
  const Tensor many = fixture.output(kFloat32, {2, 4});
  const Tensor many_ids = fixture.output(kInt32, {2, 4});
  expect_error(fixture.attempt([&](const Context& context) { return moe_route(context, many, many_ids, logits); }),
               StatusCode::kInvalidArgument, "top_k must be from 1 to the 3 experts, got 4");
  expect(many.untouched() && many_ids.untouched(), "a refused call wrote its output");
});

const Case kCombine("moe_combine: every dtype, size and layout", [](Fixture& fixture) {
  for (const auto& [chosen, width] : {std::pair<int64_t, int64_t>{0, 5}, {1, 1}, {3, 33}, {8, 2100}}) {
    for (const Layout layout : kLayouts) {
      const DType dtype = fixture.pick(kFloatTypes);
      const DType weight_type = fixture.pick(kFloatTypes);
      fixture.trying(dtype, " ", name_of(layout), ", ", chosen, " of width ", width);
      const Values results = fixture.normal(3 * chosen * width, dtype);
      const Values weights = fixture.normal(3 * chosen, weight_type);
      Values expected(3 * width, 0);
      for (size_t i = 0; i < results.size(); ++i)
        expected[i / width / chosen * width + i % width] += results[i] * weights[i / width];
      const Tensor in = fixture.input(dtype, {3, chosen, width}, results, layout);
      const Tensor factors = fixture.input(weight_type, {3, chosen}, weights, layout);
      const Tensor out = fixture.output(dtype, {3, width}, layout);
      fixture.run([&](const Context& context) { return moe_combine(context, out, in, factors); });
      expect_within(out.values(), expected, [&](size_t i) { return ulp(expected[i], dtype) + 1e-5; });
    }
  }
});

}  // namespace
}  // namespace ferrule::conformance
