#include <iterator>

#include "conformance/cases/mla.h"

namespace ferrule::conformance {
namespace {

using enum DType;

constexpr std::array kCacheTypes{kFloat32, kFloat16, kBFloat16, kFloat8E4M3};

const Case kWrite("mla_write_cache: only the named slots change", [](Fixture& fixture) {
  for (const auto& [latent, rope] : {std::pair<int64_t, int64_t>{512, 64}, {5, 3}, {17, 0}}) {
    for (const Layout layout : kLayouts) {
      const DType dtype = fixture.pick(kCacheTypes);
      const int64_t width = latent + rope;
      fixture.trying(dtype, " ", width, " ", name_of(layout));
      Values expected = random_elements(fixture, 15 * width, dtype);
      const Tensor pages = fixture.input(dtype, {3, 5, width}, expected, layout);
      const Values slots{14, -1, 0, 7, fixture.on_host() ? -5.0 : 15.0};
      const Values elements = random_elements(fixture, 5 * width, dtype);
      const Values values = values_of(elements, dtype);
      Values halves[2];
      for (int64_t i = 0; i < 5 * width; ++i) {
        halves[i % width < latent ? 0 : 1].push_back(values[i]);
        const auto slot = static_cast<int64_t>(slots[i / width]);
        if (slot >= 0 && slot < 15) expected[slot * width + i % width] = elements[i];
      }
      const std::array in{fixture.input(dtype == kFloat8E4M3 ? kBFloat16 : dtype, {5, latent}, halves[0], layout),
                          fixture.input(kFloat32, {5, rope}, halves[1], layout),
                          fixture.input(index_type(fixture), {5}, slots, layout),
                          fixture.input(kFloat32, {}, {fp8_scale_for_tests()})};
      fixture.run([&](const Context& context) {
        return mla_write_cache(context, in[0], in[1], {pages, if_fp8(dtype, in[3])}, in[2]);
      });
      expect_equal(pages.values(), expected);
    }
  }
});

const Case kCodes("mla_write_cache: FP8 divides and saturates, and bad arguments write nothing", [](Fixture& fixture) {
  const Tensor pages = fixture.input(kFloat8E4M3, {2, 2, 3}, Values(12, 1));
  const std::array in{fixture.input(kFloat32, {2, 2}, {2, -2, 7, 7}), fixture.input(kFloat32, {2, 1}, {1000, 7}),
                      fixture.input(kFloat32, {1}, {2})};
  const auto write = [&](const Values& slots, const std::optional<TensorView>& scale) {
    const Tensor places = fixture.input(kInt64, {2}, slots);
    return fixture.attempt(
        [&](const Context& context) { return mla_write_cache(context, in[0], in[1], {pages, scale}, places); });
  };
  expect_error(write({0, 1}, {}), StatusCode::kInvalidArgument, "cache_scale is needed, since cache is float8_e4m3fn");
  if (fixture.on_host()) expect_error(write({0, 4}, in[2]), StatusCode::kFailed, "slots must be below 4, got 4");
  expect_ok(write({3, -1}, in[2]));
  expect_equal(pages.values(), {1, 1, 1, 1, 1, 1, 1, 1, 1, 0x38, 0xb8, 0x7e});
});

const Case kGather("mla_gather_cache: the sequences end to end, and then zeros", [](Fixture& fixture) {
  for (const int64_t width : {576, 3, 21}) {
    for (const Layout layout : kLayouts) {
      Paged paged{fixture.pick(kCacheTypes), width, 1 + fixture.below(9), Values(width == 3 ? 600 : 4)};
      for (double& length : paged.lengths) length = static_cast<double>(fixture.below(3) * fixture.below(12));
      paged.fill(fixture);
      const DType dtype = fixture.pick(kFloatTypes);
      fixture.trying(paged.dtype, " to ", dtype, " ", width, " ", name_of(layout));
      Values expected;
      for (const Values& rows : paged.rows)
        std::ranges::copy(rounded(values_of(rows, paged.dtype), dtype), std::back_inserter(expected));
      expected.resize(expected.size() + 2 * width);
      const Paged::Tensors in = paged.place(fixture, layout);
      const Tensor out = fixture.output(dtype, {std::ssize(expected) / width, width}, layout);
      fixture.run([&](const Context& context) { return mla_gather_cache(context, out, in.cache(), in.sequences()); });
      expect_equal(out.values(), expected);
    }
  }
});

const Case kOutside("mla_gather_cache: indices past their tables read nothing", [](Fixture& fixture) {
  const auto gives = [&](const Values& table, const Values& lengths, const Values& on_gpu, const char* message) {
    const Paged::Tensors in = Paged{kFloat32, 1, 2, lengths, {}, 1, 2, table, {1, 2, 3, 4}}.place(fixture);
    const Tensor out = fixture.output(kFloat32, {std::ssize(on_gpu), 1});
    const Status status = fixture.attempt(
        [&](const Context& context) { return mla_gather_cache(context, out, in.cache(), in.sequences()); });
    if (fixture.on_host()) return expect_error(status, StatusCode::kFailed, message);
    expect_equal(out.values(), on_gpu);
  };
  gives({2, 1}, {1, 2}, {NAN, 3, 4}, "block_table must be in [0, 2), got 2");
  gives({0, 1}, {3, 1}, {NAN, NAN, NAN, 3}, "seq_lens must be in [0, 2]");
  gives({0, 1}, {2, 2}, {1, 2, 3}, "total must be at least the sum of seq_lens, 4, got 3");
});

}  // namespace
}  // namespace ferrule::conformance
