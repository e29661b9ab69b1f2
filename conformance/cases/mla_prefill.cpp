#include "conformance/cases/mla.h"

namespace ferrule::conformance {
namespace {

using enum DType;

struct Prefill {
  DType dtype;
  Values q_starts;
  Values k_starts;
  int64_t heads = 2;
  int64_t depth = 192;
  int64_t width = 128;
  bool causal = true;
  float scale = 0.1F;
  Values q = {};
  Values k = {};
  Values v = {};
  bool is_batch_invariant = false;

  /// Three tokens of NaN follow as padding.
  Prefill& fill(Fixture& fixture) {
    const auto random = [&](double tokens, int64_t size) {
      Values values = fixture.normal(static_cast<int64_t>(tokens) * heads * size, dtype);
      values.resize(values.size() + 3 * heads * size, NAN);
      return values;
    };
    q = random(q_starts.back(), depth);
    k = random(k_starts.back(), depth);
    v = random(k_starts.back(), width);
    return *this;
  }

  int64_t tokens() const { return std::ssize(q) / heads / depth; }

  Oracle expected() const {
    Oracle oracle{width};
    for (int64_t row = 0; row < tokens() * heads; ++row) {
      const int64_t token = row / heads;
      const auto next = std::ranges::upper_bound(q_starts, token) - q_starts.begin();
      const auto first = static_cast<int64_t>(k_starts[next - 1]);
      int64_t count = 0;
      if (next < std::ssize(q_starts))
        count = static_cast<int64_t>(k_starts[next]) - first -
                (causal ? static_cast<int64_t>(q_starts[next]) - 1 - token : 0);
      const int64_t key = first * heads + row % heads;
      oracle.add(&q[row * depth], depth, {&k[key * depth], heads * depth}, {&v[key * width], heads * width}, count,
                 scale);
    }
    return oracle;
  }

  Status attempt(Fixture& fixture, const Attended& result, Layout layout = Layout::kDense) const {
    fixture.trying(dtype, " ", depth, " / ", width, ", ", tokens(), " tokens, ", name_of(layout));
    const int64_t keys = std::ssize(k) / heads / depth;
    const std::array in{fixture.input(dtype, {tokens(), heads, depth}, q, layout),
                        fixture.input(dtype, {keys, heads, depth}, k, layout),
                        fixture.input(dtype, {keys, heads, width}, v, layout),
                        fixture.input(index_type(fixture), {std::ssize(q_starts)}, q_starts, layout),
                        fixture.input(index_type(fixture), {std::ssize(k_starts)}, k_starts, layout)};
    return fixture.attempt([&](Context context) {
      context.batch_invariant = is_batch_invariant;
      return mla_prefill(context, result, in[0], in[1], in[2], in[3], in[4], scale, causal);
    });
  }

  std::array<Tensor, 2> outputs(Fixture& fixture, Layout layout = Layout::kDense) const {
    return {fixture.output(dtype, {tokens(), heads, width}, layout),
            fixture.output(kFloat32, {tokens(), heads}, layout)};
  }

  void check(Fixture& fixture, Layout layout = Layout::kDense) const {
    const auto results = outputs(fixture, layout);
    expect_ok(attempt(fixture, {results[0], results[1]}, layout));
    expected().compare(results[0], results[1]);
  }
};

const Case kTuned("mla_prefill: 192 / 128 with lengths around each tile", [](Fixture& fixture) {
  for (const float scale : {0.1F, -0.1F}) {
    const Values starts{0, 1, 1, 129, 194, 455};
    Prefill{kBFloat16, starts, starts, 1, 192, 128, true, scale}.fill(fixture).check(fixture);
    for (const bool causal : {true, false})
      Prefill{kFloat16, {0, 17, 157, 160, 160}, {0, 650, 680, 680, 685}, 2, 192, 128, causal, scale}
          .fill(fixture)
          .check(fixture);
    if (fixture.kernel().ends_with("(sm80)"))
      expect(fixture.kernel().find("wgmma") == std::string::npos, "it ran as ", fixture.kernel());
  }
});

const Case kSizes("mla_prefill: other sizes and layouts", [](Fixture& fixture) {
  for (const auto& [depth, width] :
       {std::pair<int64_t, int64_t>{96, 64}, {1, 1}, {7, 21}, {32, 16}, {192, 128}, {576, 512}}) {
    for (const Layout layout : kLayouts) {
      const double queries = depth > 200 ? 5 : 70;
      Prefill{fixture.pick(kFloatTypes), {0, queries, queries + 9}, {0, 75, 80}, 1 + fixture.below(3), depth, width,
              fixture.below(3) > 0}
          .fill(fixture)
          .check(fixture, layout);
    }
  }
  Values many{0};
  while (many.size() < 70) many.push_back(many.back() + static_cast<double>(fixture.below(4)));
  Prefill{kBFloat16, many, many, 2, 32, 16}.fill(fixture).check(fixture);
  Prefill{kBFloat16, {0}, {0}}.fill(fixture).check(fixture);
});

const Case kXmxTiles("mla_prefill: around XMX's tiles", [](Fixture& fixture) {
  const Values starts{0, 15, 31, 48, 79, 111, 144, 271, 399, 528};
  for (const auto& [depth, width] : {std::pair<int64_t, int64_t>{32, 32}, {64, 96}, {96, 160}}) {
    const DType dtype = width == 96 ? kFloat16 : kBFloat16;
    Prefill{dtype, starts, starts, 1, depth, width}.fill(fixture).check(fixture, Layout::kSliced);
    fixture.expect_kernel("xmx_emulated", "xmx2d_flash");
    Prefill{dtype, {0, 17, 50, 51}, {0, 48, 65, 98}, 2, depth, width, width > 32}.fill(fixture).check(fixture);
    fixture.expect_kernel("xmx_emulated", "xmx2d_flash");
  }
});

const Case kInvariant("mla_prefill: batch invariance", [](Fixture& fixture) {
  Prefill prefill{kBFloat16, {0, 20, 200}, {0, 70, 250}, 1, 64, 64};
  prefill.fill(fixture).is_batch_invariant = true;
  const auto first_sequence = [&] {
    const auto results = prefill.outputs(fixture);
    expect_ok(prefill.attempt(fixture, {results[0], results[1]}));
    Values out = results[0].values();
    out.resize(20 * prefill.width);
    return out;
  };
  const Values together = first_sequence();
  prefill.q_starts.pop_back();
  prefill.k_starts.pop_back();
  prefill.q.resize(20 * prefill.depth);
  expect_equal(first_sequence(), together);
});

const Case kApart("mla_prefill: a NaN stays in its sequence", [](Fixture& fixture) {
  Prefill prefill{kBFloat16, {0, 20, 22, 40}, {0, 20, 22, 40}, 1};
  prefill.fill(fixture);
  prefill.k[20 * 192] = prefill.v[20 * 128] = NAN;
  prefill.check(fixture);
});

const Case kOutside("mla_prefill: starts outside the tokens read nothing", [](Fixture& fixture) {
  for (const DType dtype : {kBFloat16, kFloat32}) {
    for (const double start : {34.0, 2e9, -1.0, 9.0}) {
      Prefill prefill{dtype, {0, 10, 30}, {0, 10, 30}, 1};
      Oracle expected = prefill.fill(fixture).expected();
      prefill.k_starts[2] = start;
      const auto results = prefill.outputs(fixture);
      const Status status = prefill.attempt(fixture, {results[0], results[1]});
      if (fixture.on_host()) {
        expect_error(status, StatusCode::kFailed, "cu_seqlens_k must rise from 0 to at most 33, got ");
        expect(results[0].untouched(), "a refused call wrote its output");
        continue;
      }
      expected.spoil(10, 20);
      expected.compare(results[0], results[1]);
      prefill.q_starts[1] = start;
      expect_ok(prefill.attempt(fixture, {results[0], results[1]}));
      expect(!results[0].values().empty(), "reading them checks the guards");
    }
  }
});

const Case kChunks("merge_attention: a chunk after a cached prefix", [](Fixture& fixture) {
  for (const DType dtype : kFloatTypes) {
    for (const Layout layout : kLayouts) {
      Prefill whole{dtype, {0, 9}, {0, 50}, 3, 32, fixture.pick(std::array{16, 21, 300})};
      Prefill prefix = whole.fill(fixture);
      prefix.causal = false;
      prefix.k_starts[1] = 41;
      Prefill chunk = whole;
      chunk.k_starts[1] = 9;
      chunk.k.erase(chunk.k.begin(), chunk.k.begin() + 41 * whole.heads * whole.depth);
      chunk.v.erase(chunk.v.begin(), chunk.v.begin() + 41 * whole.heads * whole.width);
      const auto a = whole.outputs(fixture, layout);
      const auto b = whole.outputs(fixture);
      expect_ok(prefix.attempt(fixture, {a[0], a[1]}));
      expect_ok(chunk.attempt(fixture, {b[0], b[1]}));
      fixture.run(
          [&](const Context& context) { return merge_attention(context, {a[0], a[1]}, {a[0], a[1]}, {b[0], b[1]}); });
      whole.expected().compare(a[0], a[1]);
    }
  }
});

const Case kEmptyParts("merge_attention: empty parts, whatever they hold", [](Fixture& fixture) {
  for (const DType dtype : kFloatTypes) {
    const std::array in{fixture.input(dtype, {5, 1}, {0, NAN, NAN, 1, 1}),
                        fixture.input(kFloat32, {5}, {-INFINITY, INFINITY, -INFINITY, 0, 1e30}),
                        fixture.input(dtype, {5, 1}, {0, 5, 5, 3, 3}, Layout::kOddRows),
                        fixture.input(kFloat32, {5}, {-INFINITY, 0, 0, 0, -1e30})};
    const Tensor out = fixture.output(dtype, {5, 1});
    const Tensor lse = fixture.output(kFloat32, {5});
    fixture.run(
        [&](const Context& context) { return merge_attention(context, {out, lse}, {in[0], in[1]}, {in[2], in[3]}); });
    expect_equal(out.values(), {0, 5, 5, 2, 1});
    expect_within(lse.values(), {-INFINITY, 0, 0, std::log(2), 1e30F}, [](size_t /*i*/) { return 1e-6; });
  }
});

}  // namespace
}  // namespace ferrule::conformance
