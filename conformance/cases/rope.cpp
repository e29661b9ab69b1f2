#include "conformance/fixture.h"
#include "ferrule/attention.h"

namespace ferrule::conformance {
namespace {

using enum DType;

struct Heads {
  Dims shape;
  Values values;
};

struct Rotation {
  DType dtype;
  Heads q, k, v, cos, sin;

  Rotation(Fixture& fixture, DType dtype, int64_t size, int64_t rotated, int64_t tokens = 3) : dtype(dtype) {
    const auto random = [&](const Dims& shape) { return Heads{shape, fixture.normal(count_of(shape), kBFloat16)}; };
    const Dims angle_shape{1 + fixture.below(2), tokens, rotated};
    q = random({2, tokens, 3, size});
    k = random({2, tokens, 2, size});
    v = random(k.shape);
    cos = random(angle_shape);
    sin = random(angle_shape);
    for (Heads* heads : {&q, &k, &v, &cos, &sin}) heads->values = rounded(heads->values, kFloat16);
  }

  Tensor place(Fixture& fixture, const Heads& heads, Layout layout) const {
    return fixture.input(dtype, heads.shape, heads.values, layout);
  }

  Values rotated(const Heads& x) const {
    Values result = x.values;
    const int64_t half = cos.shape[-1] / 2;
    for (int64_t row = 0; row * x.shape[3] < count_of(x.shape); ++row) {
      const int64_t angles = row / x.shape[2] * 2 * half % count_of(cos.shape);
      for (int64_t i = 0, at = row * x.shape[3]; i < 2 * half; ++i, ++at) {
        const double partner = i < half ? -x.values[at + half] : x.values[at - half];
        result[at] = x.values[at] * cos.values[angles + i] + partner * sin.values[angles + i];
      }
    }
    return result;
  }

  // The products of such values are exact in fp32, so only their sum is rounded.
  void expect_close(const Tensor& got, const Values& expected) const {
    expect_within(got.values(), expected, [&](size_t i) { return ulp(expected[i], dtype); });
  }
};

constexpr std::pair<int64_t, int64_t> kSizes[] = {{2, 2},   {7, 4},   {16, 16},   {34, 34},
                                                  {64, 64}, {80, 20}, {128, 128}, {256, 64}};

const Case kRope("rope: every size, dtype and layout, in place too", [](Fixture& fixture) {
  for (const auto& [size, rotated] : kSizes) {
    for (const Layout layout : kLayouts) {
      const Rotation t(fixture, fixture.pick(kFloatTypes), size, rotated, layout == Layout::kDense ? 70 : 3);
      fixture.trying(t.dtype, " ", name_of(layout), ", ", rotated, " of ", size);
      const DType angle_type = fixture.pick(kFloatTypes);
      const Tensor cos = fixture.input(angle_type, t.cos.shape, t.cos.values, layout);
      const Tensor sin = fixture.input(angle_type, t.sin.shape, t.sin.values, layout);
      const Tensor q = t.place(fixture, t.q, layout);
      const Tensor k = t.place(fixture, t.k, layout);
      const Tensor q_out = fixture.output(t.dtype, t.q.shape, fixture.pick(kLayouts));
      fixture.run([&](const Context& context) { return rope(context, q_out, k, q, k, {cos, sin}); });
      t.expect_close(q_out, t.rotated(t.q));
      t.expect_close(k, t.rotated(t.k));
    }
  }
});

Status write(Fixture& fixture, const Rotation& t, const Tensor& out, const KeyValues& cache, const Values& slots,
             Layout layout) {
  const std::array in{
      t.place(fixture, t.q, layout),   t.place(fixture, t.k, layout),
      t.place(fixture, t.v, layout),   t.place(fixture, t.cos, layout),
      t.place(fixture, t.sin, layout), fixture.input(fixture.pick(std::array{kInt32, kInt64}), {2, 3}, slots, layout)};
  return fixture.attempt([&](const Context& context) {
    return rope_write_cache(context, out, in[0], in[1], in[2], {in[3], in[4]}, cache, in[5]);
  });
}

Values in_cache(const Values& rows, const Values& slots, int64_t size) {
  Values cache(size * 2 * 2 * 5, 9);
  for (int64_t row = 0; row < 12; ++row) {
    const auto slot = static_cast<int64_t>(slots[row / 2]);
    if (slot >= 0 && slot < 5)
      std::copy_n(&rows[row * size], size, &cache[((row / 6 * 2 + row % 2) * 5 + slot) * size]);
  }
  return cache;
}

const Case kWrite("rope_write_cache: only the slots change, and none past the cache", [](Fixture& fixture) {
  for (const auto& [size, rotated] : kSizes) {
    for (const Layout layout : kLayouts) {
      const Rotation t(fixture, fixture.pick(kFloatTypes), size, rotated);
      fixture.trying(t.dtype, " ", name_of(layout), ", ", rotated, " of ", size);
      const Values before(size * 2 * 2 * 5, 9);
      const Tensor keys = fixture.input(t.dtype, {2, 2, 5, size}, before, layout);
      const Tensor values = fixture.input(t.dtype, {2, 2, 5, size}, before, fixture.pick(kLayouts));
      const Tensor out = fixture.output(t.dtype, t.q.shape, layout);
      const bool is_outside = fixture.below(3) == 0;
      const Values slots{4, -1, 0, 1, 2, is_outside ? 5.0 : 3.0};
      const Status status = write(fixture, t, out, {keys, values}, slots, layout);
      if (is_outside && fixture.on_host()) {
        expect_error(status, StatusCode::kFailed, "slots must be below 5, got 5 at position 5");
        expect_equal(keys.values(), before);
        expect(out.untouched(), "a refused call wrote its output");
        continue;
      }
      expect_ok(status);
      t.expect_close(out, t.rotated(t.q));
      t.expect_close(keys, in_cache(t.rotated(t.k), slots, size));
      expect_equal(values.values(), in_cache(t.v.values, slots, size));
    }
  }
});

const Case kRefusals("rope: empty tensors and bad arguments write nothing", [](Fixture& fixture) {
  const Tensor out = fixture.output(kFloat32, {1, 2, 1, 8});
  const Tensor x = fixture.output(kFloat32, {1, 2, 1, 8});
  const auto attempt = [&](const Tensor& heads, const Tensor& to, const Dims& shape) {
    const Tensor angles = fixture.output(kFloat32, shape);
    return fixture.attempt(
        [&](const Context& context) { return rope(context, to, heads, heads, heads, {angles, angles}); });
  };
  expect_error(attempt(x, out, {1, 2, 10}), StatusCode::kInvalidArgument, "even size from 2 to 8, got 10");
  expect_error(attempt(x, out, {1, 2, 3}), StatusCode::kInvalidArgument, "even size from 2 to 8, got 3");
  expect_error(attempt(x, out, {1, 3, 8}), StatusCode::kInvalidArgument, "cos must broadcast to shape [1, 2, 8]");
  const Tensor empty = fixture.output(kFloat32, {0, 2, 1, 8});
  expect_ok(attempt(empty, empty, {1, 2, 8}));
  expect(out.untouched() && x.untouched(), "a refused call wrote its output");
});

const Case kPairs("rope: adjacent pairs, in place too", [](Fixture& fixture) {
  for (const auto& size_and_rotated : kSizes) {
    const auto [size, rotated] = size_and_rotated;
    const auto interleaved = [size = size, half = rotated / 2](Values values) {
      const Values halves = values;
      for (int64_t at = 0; at < std::ssize(values); ++at) {
        const int64_t i = at % size;
        if (i < 2 * half) values[at] = halves[at - i + i / 2 + i % 2 * half];
      }
      return values;
    };
    for (const DType dtype : kFloatTypes) {
      for (const RopePairs pairs : {RopePairs::kAdjacent, RopePairs::kAdjacentToHalves}) {
        const Rotation t(fixture, dtype, size, rotated);
        fixture.trying(dtype, ", ", rotated, " of ", size);
        const std::array in{fixture.input(dtype, t.q.shape, interleaved(t.q.values)),
                            fixture.input(dtype, t.k.shape, interleaved(t.k.values)),
                            t.place(fixture, t.cos, Layout::kDense), t.place(fixture, t.sin, Layout::kDense)};
        const Tensor k_out = fixture.output(dtype, t.k.shape);
        fixture.run(
            [&](const Context& context) { return rope(context, in[0], k_out, in[0], in[1], {in[2], in[3], pairs}); });
        t.expect_close(in[0], pairs == RopePairs::kAdjacent ? interleaved(t.rotated(t.q)) : t.rotated(t.q));
        t.expect_close(k_out, pairs == RopePairs::kAdjacent ? interleaved(t.rotated(t.k)) : t.rotated(t.k));
      }
    }
  }
});

}  // namespace
}  // namespace ferrule::conformance
