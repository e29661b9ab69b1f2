#include "conformance/cases/mla.h"
#include "ferrule/attention.h"

namespace ferrule::conformance {
namespace {

using enum DType;

/// A slot of `paged` has the keys of all heads, and then their values.
struct Problem {
  DType dtype;
  DType cache_type;
  int64_t queries;
  int64_t key_heads;
  int64_t group;
  int64_t size;
  int64_t page_size;
  Values lengths;
  AttentionOptions options = {};
  Values sinks = {};
  Values q = {};
  Paged paged = {};
  bool is_batch_invariant = false;

  int64_t heads() const { return key_heads * group; }
  Dims shape() const { return {std::ssize(lengths), queries, heads(), size}; }
  Dims cache_shape() const { return {paged.pages, page_size, 2 * key_heads, size}; }

  /// Pages before the window are gone, and the slots before it hold NaN.
  Problem& fill(Fixture& fixture) {
    paged = {cache_type, 2 * key_heads * size, page_size, lengths};
    paged.fill(fixture);
    q = fixture.normal(count_of(shape()), dtype);
    for (int64_t sequence = 0; options.window && sequence < paged.sequences(); ++sequence) {
      const auto first = static_cast<int64_t>(lengths[sequence]) - queries + 1 - *options.window;
      for (int64_t key = 0; key < first; ++key)
        std::fill_n(&paged.cache[static_cast<int64_t>(paged.slot(sequence, key)) * paged.width], paged.width,
                    cache_type == kFloat8E4M3 ? kNanCode : NAN);
      for (int64_t column = 0; column < first / page_size; ++column)
        paged.table[sequence * paged.columns + column] = -1;
    }
    return *this;
  }

  Oracle expected() const {
    Oracle oracle{size, {}, {}, options.softcap};
    for (int64_t sequence = 0, at = 0; sequence < paged.sequences(); ++sequence) {
      Values rows = values_of(paged.rows[sequence], cache_type);
      const int64_t length = std::ssize(rows) / paged.width;
      // The values' scale is twice that of the keys.
      for (int64_t i = 0; cache_type == kFloat8E4M3 && i < std::ssize(rows); ++i)
        rows[i] *= i % paged.width < key_heads * size ? 1 : 2;
      rows.resize(rows.size() + paged.width);
      for (int64_t row = 0; row < queries * heads(); ++row, at += size) {
        const int64_t end = length - queries + 1 + row / heads();
        const int64_t begin = std::max<int64_t>(end - options.window.value_or(length), 0);
        const double* keys = &rows[begin * paged.width + row % heads() / group * size];
        oracle.add(&q[at], size, {keys, paged.width}, {keys + key_heads * size, paged.width}, end - begin,
                   options.scale.value_or(1 / std::sqrt(size)), sinks.empty() ? -INFINITY : sinks[row % heads()]);
      }
    }
    return oracle;
  }

  struct Caches {
    Tensor both, key_scale, value_scale;

    operator PagedKeyValues() const {  // NOLINT(google-explicit-constructor): passed to ops.
      const TensorView& view = both.view();
      const auto half = [&](int64_t which, const Tensor& scale) {
        const int64_t count = view.size(2) / 2;
        auto* data = static_cast<std::byte*>(view.data()) + which * count * view.stride(2) * size_of(view.dtype());
        return CachePages{
            {data, view.dtype(), {view.size(0), view.size(1), count, view.size(3)}, view.strides(), view.device()},
            if_fp8(view.dtype(), scale)};
      };
      return {half(0, key_scale), half(1, value_scale)};
    }
  };

  Caches place(Fixture& fixture, const Values& elements, Layout layout) const {
    return {fixture.input(cache_type, cache_shape(), elements, layout),
            fixture.input(kFloat32, {1}, {fp8_scale_for_tests()}),
            fixture.input(kFloat32, {1}, {2 * fp8_scale_for_tests()})};
  }

  Status attempt(Fixture& fixture, const Tensor& out, Layout layout = Layout::kDense) const {
    fixture.trying(dtype, " q ", shape(), ", ", cache_type, " cache ", cache_shape(), ", ", name_of(layout));
    const Caches caches = place(fixture, paged.cache, layout);
    const std::array in{fixture.input(dtype, shape(), q, layout),
                        fixture.input(index_type(fixture), {paged.sequences(), paged.columns}, paged.table, layout),
                        fixture.input(index_type(fixture), {paged.sequences()}, lengths, layout),
                        fixture.input(fixture.pick(kFloatTypes), {std::ssize(sinks)}, sinks, layout)};
    AttentionOptions all = options;
    if (!sinks.empty()) all.sinks = in[3];
    return fixture.attempt([&](Context context) {
      context.batch_invariant = is_batch_invariant;
      return paged_attention(context, out, in[0], caches, {in[1], in[2]}, all);
    });
  }

  void check(Fixture& fixture, Layout layout = Layout::kDense) const {
    const Tensor out = fixture.output(dtype, shape(), layout);
    expect_ok(attempt(fixture, out, layout));
    expected().compare(out);
  }
};

const Case kTuned("paged_attention: the usual head sizes, with drafts and FP8", [](Fixture& fixture) {
  for (const int64_t size : {64, 128, 256}) {
    for (const DType dtype : {kBFloat16, kFloat16}) {
      for (const DType cache_type : {dtype, kFloat8E4M3}) {
        const auto [queries, group] =
            fixture.pick(std::array{std::pair<int64_t, int64_t>{1, 1}, std::pair<int64_t, int64_t>{1, 4},
                                    std::pair<int64_t, int64_t>{4, 4}, std::pair<int64_t, int64_t>{3, 7}});
        Problem{
            dtype, cache_type, queries, 2, group, size, fixture.pick(std::array{1, 3, 16, 100}), {330, 0, 1, 33, 64}}
            .fill(fixture)
            .check(fixture);
      }
    }
  }
});

const Case kSizes("paged_attention: other sizes, dtypes and layouts", [](Fixture& fixture) {
  for (const int64_t size : {1, 13, 48, 80, 128, 512}) {
    for (const Layout layout : kLayouts) {
      const DType dtype = fixture.pick(kFloatTypes);
      Problem{dtype,
              fixture.pick(std::array{dtype, dtype, kFloat8E4M3, kBFloat16}),
              fixture.pick(std::array{1, 2, 19}),
              1 + fixture.below(3),
              1 + fixture.below(3),
              size,
              1 + fixture.below(20),
              {70, 2},
              {fixture.pick(std::array{0.05F, -0.1F})}}
          .fill(fixture)
          .check(fixture, layout);
    }
  }
});

const Case kOptions("paged_attention: windows, caps and sinks", [](Fixture& fixture) {
  for (const auto& [dtype, size] : {std::pair<DType, int64_t>{kBFloat16, 64}, {kFloat16, 32}, {kFloat32, 24}}) {
    for (const int64_t window : {1, 5, 64, 700}) {
      for (const int64_t queries : {1, 3, 40}) {
        Problem problem{dtype, fixture.pick(std::array{dtype, kFloat8E4M3}), queries, 2, 2, size, 16, {900, 2, 0, 77}};
        problem.options.window = window;
        if (fixture.below(2) == 0) problem.options.softcap = 2;
        if (fixture.below(3) > 0) problem.sinks = {2, -INFINITY, 5, -1};
        problem.fill(fixture).check(fixture);
      }
    }
  }
});

const Case kXmxTiles("paged_attention: around XMX's tiles", [](Fixture& fixture) {
  using Sizes = std::array<int64_t, 4>;
  for (const auto& [size, queries, group, page_size] :
       {Sizes{32, 1, 17, 16}, {96, 3, 5, 17}, {128, 1, 1, 32}, {256, 4, 4, 24}, {32, 43, 3, 100}}) {
    for (const DType dtype : {kBFloat16, kFloat16}) {
      Problem problem{dtype, dtype, queries, 2, group, size, page_size, {15, 16, 17, 31, 32, 33, 0, 150}};
      if (dtype == kFloat16) problem.options.window = 21;
      problem.fill(fixture).check(fixture, fixture.pick(std::array{Layout::kDense, Layout::kSliced}));
      fixture.expect_kernel("xmx_emulated", "xmx2d_flash");
    }
  }
});

const Case kInvariant("paged_attention: batch invariance", [](Fixture& fixture) {
  Problem problem{kBFloat16, kBFloat16, 2, 2, 2, 64, 16, {900, 2000, 3}};
  problem.fill(fixture).is_batch_invariant = true;
  const auto first_sequence = [&] {
    const Tensor out = fixture.output(kBFloat16, problem.shape());
    expect_ok(problem.attempt(fixture, out));
    Values values = out.values();
    values.resize(values.size() / 3);
    return values;
  };
  const Values together = first_sequence();
  problem.lengths = {900, 0, 0};
  expect_equal(first_sequence(), together);
});

const Case kShares("paged_attention: long, ragged and many sequences", [](Fixture& fixture) {
  Values many(300);
  for (double& length : many)
    length = static_cast<double>(fixture.below(4) == 0 ? fixture.below(300) : fixture.below(9));
  for (const Values& lengths : {Values{9000}, Values{3, 5000, 0, 64, 65, 900}, Values(130, 70), many})
    Problem{kBFloat16, kBFloat16, 2, 2, 2, 64, 16, lengths, {}, {3, 6, 0, 9}}.fill(fixture).check(fixture);
  Problem{kBFloat16, kFloat8E4M3, 1, 40, 1, 64, 16, Values(30, 200)}.fill(fixture).check(fixture);
});

const Case kOutside("paged_attention: an index past its table", [](Fixture& fixture) {
  for (const int64_t size : {64, 48, 20}) {
    for (const bool is_length : {true, false}) {
      Problem problem{kBFloat16, kBFloat16, 2, 2, 2, size, 16, {40, 300, 20}, {}, {1, 2, 3, 4}};
      Oracle oracle = problem.fill(fixture).expected();
      (is_length ? problem.lengths[1] : problem.paged.table[problem.paged.columns + 9]) = 1000;
      const Tensor out = fixture.output(kBFloat16, problem.shape());
      const Status status = problem.attempt(fixture, out);
      if (fixture.on_host()) {
        expect_error(status, StatusCode::kFailed, is_length ? "seq_lens must be in" : "block_table must be in");
        expect(out.untouched(), "a refused call wrote its result");
        continue;
      }
      expect_ok(status);
      oracle.spoil(8, 8);
      oracle.compare(out);
    }
  }
});

const Case kWrite("paged_write_cache: writes the slots that it is given, and no others", [](Fixture& fixture) {
  for (const Layout layout : kLayouts) {
    for (const DType cache_type : {kBFloat16, kFloat8E4M3}) {
      Problem problem{kFloat32, cache_type, 1, 3, 1, fixture.pick(std::array{5, 64}), 4, {9}};
      const Paged& paged = problem.fill(fixture).paged;
      const int64_t width = paged.width / 2;
      Values halves[2];
      const Values rows = values_of(paged.rows[0], cache_type);
      for (int64_t i = 0; i < std::ssize(rows); ++i)
        halves[i / width % 2].push_back(rows[i] * (cache_type == kFloat8E4M3 && i / width % 2 == 1 ? 2 : 1));
      Values slots(9);
      for (int64_t key = 0; key < 9; ++key) slots[key] = paged.slot(0, key);
      Values wanted = paged.cache;
      const double unused = wanted[0];
      std::fill_n(&wanted[static_cast<int64_t>(slots[4]) * paged.width], paged.width, unused);
      slots[4] = -1;
      const Problem::Caches caches = problem.place(fixture, Values(wanted.size(), unused), layout);
      const std::array in{fixture.input(kFloat32, {9, 3, problem.size}, halves[0], layout),
                          fixture.input(kFloat32, {9, 3, problem.size}, halves[1], layout),
                          fixture.input(index_type(fixture), {9}, slots, layout)};
      fixture.run([&](const Context& context) { return paged_write_cache(context, in[0], in[1], caches, in[2]); });
      expect_equal(caches.both.values(), wanted);
    }
  }
});

}  // namespace
}  // namespace ferrule::conformance
