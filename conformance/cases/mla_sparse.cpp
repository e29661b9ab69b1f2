#include "conformance/cases/mla.h"

namespace ferrule::conformance {
namespace {

using enum DType;

/// The tokens choose among the keys of one sequence.
struct Sparse {
  Paged paged;
  DType dtype;
  int64_t heads;
  int64_t latent;
  int64_t tokens;
  int64_t top_k;
  Values q = {};
  Values slots = {};
  Oracle oracle = {};

  /// Token t skips about t in 4 of its slots, so the fifth sees no key.
  Sparse& fill(Fixture& fixture) {
    paged.fill(fixture);
    q = random_elements(fixture, tokens * heads * paged.width, dtype);
    const Values rows = values_of(paged.rows[0], paged.dtype);
    const Values queries = values_of(q, dtype);
    oracle = {latent};
    for (int64_t token = 0; token < tokens; ++token) {
      Values seen;
      for (int64_t place = 0; place < top_k; ++place) {
        const int64_t key = fixture.below(static_cast<int64_t>(paged.lengths[0]));
        slots.push_back(fixture.below(4) < token % 5 ? static_cast<double>(-1 - fixture.below(3)) : paged.slot(0, key));
        if (slots.back() >= 0)
          seen.insert(seen.end(), &rows[key * paged.width], &rows[key * paged.width] + paged.width);
      }
      const Oracle::Run keys{seen.data(), paged.width};
      for (int64_t head = 0; head < heads; ++head)
        oracle.add(&queries[(token * heads + head) * paged.width], paged.width, keys, keys,
                   std::ssize(seen) / paged.width, 0.03F);
    }
    return *this;
  }

  /// Compares the results unless the call is refused.
  Status attempt(Fixture& fixture, Layout layout = Layout::kDense) const {
    fixture.trying(dtype, " q of ", heads, " heads, ", paged.dtype, " pages of ", paged.page_size, ", ", top_k,
                   " slots, ", name_of(layout));
    const Tensor out = fixture.output(dtype == kFloat8E4M3 ? kBFloat16 : dtype, {tokens, heads, latent}, layout);
    const Tensor lse = fixture.output(kFloat32, {tokens, heads}, layout);
    const Paged::Tensors in = paged.place(fixture, layout);
    const Tensor query = fixture.input(dtype, {tokens, heads, paged.width}, q, layout);
    const Tensor chosen = fixture.input(index_type(fixture), {tokens, top_k}, slots, layout);
    Status status = fixture.attempt([&](const Context& context) {
      return mla_sparse(context, {out, lse}, query, in.cache(), chosen, 0.03F, if_fp8(dtype, in.scale));
    });
    status ? oracle.compare(out, lse) : expect(out.untouched(), "a refused call wrote its result");
    return status;
  }
};

const Case kTuned("mla_sparse: 512 + 64, with negative slots anywhere", [](Fixture& fixture) {
  for (const auto& [dtype, cache_type] :
       {std::pair{kBFloat16, kBFloat16}, {kFloat16, kFloat8E4M3}, {kFloat8E4M3, kFloat8E4M3}}) {
    for (const int64_t heads : {16, 70})
      expect_ok(Sparse{{cache_type, 576, 16, {300}}, dtype, heads, 512, 5, 230}.fill(fixture).attempt(
          fixture, fixture.pick(std::array{Layout::kDense, Layout::kSliced})));
  }
});

const Case kSizes("mla_sparse: other sizes and layouts, and many slots", [](Fixture& fixture) {
  for (const int64_t top_k : {0, 1, 33, 4100}) {
    for (const Layout layout : kLayouts) {
      const DType dtype = fixture.pick(kFloatTypes);
      expect_ok(Sparse{
          {dtype, fixture.pick(std::array{48, 37}), fixture.pick(std::array{1, 7, 500}), {400}}, dtype, 3, 32, 6, top_k}
                    .fill(fixture)
                    .attempt(fixture, layout));
    }
  }
  expect_ok(Sparse{{kBFloat16, 32, 64, {100}}, kBFloat16, 2, 16, 300, 70}.fill(fixture).attempt(fixture));
});

const Case kOutside("mla_sparse: a slot past the cache", [](Fixture& fixture) {
  for (const double slot : {64.0, 2e9}) {
    Sparse sparse{{kBFloat16, 576, 16, {40}}, kBFloat16, 20, 512, 3, 9};
    sparse.fill(fixture).slots[12] = slot;
    sparse.oracle.spoil(20, 20);
    if (const Status status = sparse.attempt(fixture); fixture.on_host() || !status)
      expect_error(status, StatusCode::kFailed, "slots must be below 64");
  }
});

}  // namespace
}  // namespace ferrule::conformance
