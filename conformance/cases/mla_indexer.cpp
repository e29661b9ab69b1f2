#include "conformance/cases/mla.h"

namespace ferrule::conformance {
namespace {

using enum DType;

/// All values are small integers, so every back end has the exact scores, and many of them tie.
struct Indexer {
  Paged paged;
  DType dtype;
  int64_t queries;
  int64_t heads;
  int64_t top_k;
  Values q = {};
  Values weights = {};

  Indexer& fill(Fixture& fixture) {
    const auto integers = [&](int64_t count, bool are_codes) {
      constexpr std::array<double, 5> kCodes{0xc0, 0xb8, 0, 0x38, 0x40};  // Of -2 to 2.
      Values values(count);
      for (double& value : values) value = are_codes ? fixture.pick(kCodes) : static_cast<double>(fixture.below(5) - 2);
      return values;
    };
    for (const double length : paged.lengths)
      paged.rows.push_back(integers(static_cast<int64_t>(length) * paged.width, paged.dtype == kFloat8E4M3));
    paged.fill(fixture);
    q = integers(paged.sequences() * queries * heads * paged.width, false);
    weights = integers(paged.sequences() * queries * heads, false);
    return *this;
  }

  Values expected() const {
    Values slots;
    for (int64_t token = 0; token < paged.sequences() * queries; ++token) {
      const Values rows = values_of(paged.rows[token / queries], paged.dtype);
      std::vector<std::pair<double, int64_t>> order;
      for (int64_t key = 0; key < std::ssize(rows) / paged.width - queries + 1 + token % queries; ++key) {
        double score = 0;
        for (int64_t row = token * heads; row < (token + 1) * heads; ++row) {
          const double* query = &q[row * paged.width];
          score += weights[row] *
                   std::max(std::inner_product(query, query + paged.width, &rows[key * paged.width], 0.0), 0.0);
        }
        order.emplace_back(-score, key);
      }
      std::ranges::sort(order);
      order.resize(std::min<size_t>(order.size(), top_k));
      std::ranges::sort(order, {}, [](const auto& each) { return each.second; });
      for (const auto& [score, key] : order) slots.push_back(paged.slot(token / queries, key));
      slots.resize((token + 1) * top_k, -1);
    }
    return slots;
  }

  Tensor output(Fixture& fixture, Layout layout = Layout::kDense) const {
    return fixture.output(kInt32, {paged.sequences(), queries, top_k}, layout);
  }

  Status attempt(Fixture& fixture, const Tensor& out, Layout layout = Layout::kDense) const {
    fixture.trying(dtype, " q of ", heads, " x ", paged.width, ", ", paged.dtype, " keys, top ", top_k, ", ",
                   name_of(layout));
    const Paged::Tensors in = paged.place(fixture, layout);
    const Tensor query = fixture.input(dtype, {paged.sequences(), queries, heads, paged.width}, q, layout);
    const Tensor factors =
        fixture.input(fixture.pick(kFloatTypes), {paged.sequences(), queries, heads}, weights, layout);
    return fixture.attempt(
        [&](const Context& context) { return mla_indexer(context, out, query, factors, in.cache(), in.sequences()); });
  }

  void check(Fixture& fixture, Layout layout = Layout::kDense) const {
    const Tensor out = output(fixture, layout);
    expect_ok(attempt(fixture, out, layout));
    expect_equal(out.values(), expected());
  }
};

const Case kSizes("mla_indexer: every size, dtype and layout", [](Fixture& fixture) {
  for (const auto& [heads, size] : {std::pair<int64_t, int64_t>{64, 128}, {1, 16}, {17, 48}, {3, 5}, {128, 256}}) {
    for (const Layout layout : kLayouts) {
      const DType dtype = fixture.pick(kFloatTypes);
      const Paged paged{fixture.pick(std::array{dtype, dtype, kFloat8E4M3}),
                        size,
                        1 + fixture.below(20),
                        {heads > 20 ? 70.0 : 210.0, 0, 2, 21}};
      Indexer{paged, dtype, 1 + fixture.below(3), heads, fixture.pick(std::array{1, 20, 50, 300})}.fill(fixture).check(
          fixture, layout);
    }
  }
});

const Case kLong("mla_indexer: long sequences, whose ties go to the earlier key", [](Fixture& fixture) {
  for (const int64_t top_k : {1, 2048, 4999})
    Indexer{{kBFloat16, 16, 64, {5000, 2049}}, kBFloat16, 2, 2, top_k}.fill(fixture).check(fixture);
  Indexer equal{{kBFloat16, 16, 64, {5000}}, kBFloat16, 1, 2, 2500};
  equal.fill(fixture).weights = {0, 0};
  equal.check(fixture);
  Indexer{{kBFloat16, 32, 16, {150}}, kBFloat16, 150, 4, 40}.fill(fixture).check(fixture);
});

const Case kOutside("mla_indexer: an index past its table", [](Fixture& fixture) {
  for (const bool is_length : {true, false}) {
    Indexer indexer{{kBFloat16, 32, 16, {100, 100}}, kBFloat16, 1, 4, 8};
    Values wanted = indexer.fill(fixture).expected();
    (is_length ? indexer.paged.lengths[0] : indexer.paged.table[3]) = 1000;
    const Tensor out = indexer.output(fixture);
    if (const Status status = indexer.attempt(fixture, out); fixture.on_host() || !status) {
      expect_error(status, StatusCode::kFailed, is_length ? "seq_lens must be in" : "block_table must be in");
      expect(out.untouched(), "a refused call wrote its result");
    } else {
      std::fill_n(wanted.begin(), 8, INT32_MAX);
      expect_equal(out.values(), wanted);
    }
  }
});

}  // namespace
}  // namespace ferrule::conformance
