#include "conformance/rig.h"
#include "ferrule/attention.h"

namespace ferrule::conformance {
namespace {

using enum DType;

struct Heads {
  Dims shape;
  Values values;
};

struct Turning {
  DType dtype;
  Heads q, k, v, cos, sin;

  Turning(Rig& rig, DType dtype, int64_t size, int64_t turned, int64_t tokens = 3) : dtype(dtype) {
    const auto random = [&](const Dims& shape) { return Heads{shape, rig.normal(count_of(shape), kBFloat16)}; };
    const Dims angle_shape{1 + rig.below(2), tokens, turned};
    q = random({2, tokens, 3, size});
    k = random({2, tokens, 2, size});
    v = random(k.shape);
    cos = random(angle_shape);
    sin = random(angle_shape);
    for (Heads* heads : {&q, &k, &v, &cos, &sin}) heads->values = rounded(heads->values, kFloat16);
  }

  Tensor place(Rig& rig, const Heads& heads, Layout layout) const {
    return rig.input(dtype, heads.shape, heads.values, layout);
  }

  Values turned(const Heads& x) const {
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

const Case kRope("rope: every size, dtype and layout, in place too", [](Rig& rig) {
  for (const auto& [size, turned] : kSizes) {
    for (const Layout layout : kLayouts) {
      const Turning t(rig, rig.pick(kFloatTypes), size, turned, layout == Layout::kDense ? 70 : 3);
      rig.trying(t.dtype, " ", name_of(layout), ", ", turned, " of ", size);
      const DType angle_type = rig.pick(kFloatTypes);
      const Tensor cos = rig.input(angle_type, t.cos.shape, t.cos.values, layout);
      const Tensor sin = rig.input(angle_type, t.sin.shape, t.sin.values, layout);
      const Tensor q = t.place(rig, t.q, layout);
      const Tensor k = t.place(rig, t.k, layout);
      const Tensor q_out = rig.output(t.dtype, t.q.shape, rig.pick(kLayouts));
      rig.run([&](const Context& context) { return rope(context, q_out, k, q, k, {cos, sin}); });
      t.expect_close(q_out, t.turned(t.q));
      t.expect_close(k, t.turned(t.k));
    }
  }
});

Status write(Rig& rig, const Turning& t, const Tensor& out, const KeyValues& cache, const Values& slots,
             Layout layout) {
  const std::array in{
      t.place(rig, t.q, layout),   t.place(rig, t.k, layout),
      t.place(rig, t.v, layout),   t.place(rig, t.cos, layout),
      t.place(rig, t.sin, layout), rig.input(rig.pick(std::array{kInt32, kInt64}), {2, 3}, slots, layout)};
  return rig.attempt([&](const Context& context) {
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

const Case kWrite("rope_write_cache: only the slots change, and none past the cache", [](Rig& rig) {
  for (const auto& [size, turned] : kSizes) {
    for (const Layout layout : kLayouts) {
      const Turning t(rig, rig.pick(kFloatTypes), size, turned);
      rig.trying(t.dtype, " ", name_of(layout), ", ", turned, " of ", size);
      const Values before(size * 2 * 2 * 5, 9);
      const Tensor keys = rig.input(t.dtype, {2, 2, 5, size}, before, layout);
      const Tensor values = rig.input(t.dtype, {2, 2, 5, size}, before, rig.pick(kLayouts));
      const Tensor out = rig.output(t.dtype, t.q.shape, layout);
      const bool is_outside = rig.below(3) == 0;
      const Values slots{4, -1, 0, 1, 2, is_outside ? 5.0 : 3.0};
      const Status status = write(rig, t, out, {keys, values}, slots, layout);
      if (is_outside && rig.on_host()) {
        expect_error(status, StatusCode::kFailed, "slots must be below 5, got 5 at position 5");
        expect_equal(keys.values(), before);
        expect(out.untouched(), "a refused call wrote its output");
        continue;
      }
      expect_ok(status);
      t.expect_close(out, t.turned(t.q));
      t.expect_close(keys, in_cache(t.turned(t.k), slots, size));
      expect_equal(values.values(), in_cache(t.v.values, slots, size));
    }
  }
});

const Case kRefusals("rope: empty tensors and bad arguments write nothing", [](Rig& rig) {
  const Tensor out = rig.output(kFloat32, {1, 2, 1, 8});
  const Tensor x = rig.output(kFloat32, {1, 2, 1, 8});
  const auto attempt = [&](const Tensor& heads, const Tensor& to, const Dims& shape) {
    const Tensor angles = rig.output(kFloat32, shape);
    return rig.attempt(
        [&](const Context& context) { return rope(context, to, heads, heads, heads, {angles, angles}); });
  };
  expect_error(attempt(x, out, {1, 2, 10}), StatusCode::kInvalidArgument, "even size from 2 to 8, got 10");
  expect_error(attempt(x, out, {1, 2, 3}), StatusCode::kInvalidArgument, "even size from 2 to 8, got 3");
  expect_error(attempt(x, out, {1, 3, 8}), StatusCode::kInvalidArgument, "cos must broadcast to shape [1, 2, 8]");
  const Tensor empty = rig.output(kFloat32, {0, 2, 1, 8});
  expect_ok(attempt(empty, empty, {1, 2, 8}));
  expect(out.untouched() && x.untouched(), "a refused call wrote its output");
});

const Case kPairs("rope: adjacent pairs, in place too", [](Rig& rig) {
  for (const auto& size_and_turned : kSizes) {
    const auto [size, turned] = size_and_turned;
    const auto interleaved = [size = size, half = turned / 2](Values values) {
      const Values halves = values;
      for (int64_t at = 0; at < std::ssize(values); ++at) {
        const int64_t i = at % size;
        if (i < 2 * half) values[at] = halves[at - i + i / 2 + i % 2 * half];
      }
      return values;
    };
    for (const DType dtype : kFloatTypes) {
      for (const RopePairs pairs : {RopePairs::kAdjacent, RopePairs::kAdjacentToHalves}) {
        const Turning t(rig, dtype, size, turned);
        rig.trying(dtype, ", ", turned, " of ", size);
        const std::array in{rig.input(dtype, t.q.shape, interleaved(t.q.values)),
                            rig.input(dtype, t.k.shape, interleaved(t.k.values)), t.place(rig, t.cos, Layout::kDense),
                            t.place(rig, t.sin, Layout::kDense)};
        const Tensor k_out = rig.output(dtype, t.k.shape);
        rig.run(
            [&](const Context& context) { return rope(context, in[0], k_out, in[0], in[1], {in[2], in[3], pairs}); });
        t.expect_close(in[0], pairs == RopePairs::kAdjacent ? interleaved(t.turned(t.q)) : t.turned(t.q));
        t.expect_close(k_out, pairs == RopePairs::kAdjacent ? interleaved(t.turned(t.k)) : t.turned(t.k));
      }
    }
  }
});

}  // namespace
}  // namespace ferrule::conformance
