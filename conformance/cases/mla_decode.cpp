#include <tuple>

#include "conformance/cases/mla.h"

namespace ferrule::conformance {
namespace {

using enum DType;

struct Decode {
  Paged paged;
  DType dtype;
  int64_t queries = 1;
  int64_t heads = 16;
  int64_t latent = 512;
  float scale = 0.07F;
  Values q = {};
  Values planned_lengths = {};

  Dims shape(int64_t width) const { return {paged.sequences(), queries, heads, width}; }

  Decode& fill(Fixture& fixture, double deviation = 1) {
    paged.fill(fixture);
    q = random_elements(fixture, count_of(shape(paged.width)), dtype, deviation);
    return *this;
  }

  Oracle expected() const {
    Oracle oracle{latent};
    const Values query = values_of(q, dtype);
    for (int64_t sequence = 0, at = 0; sequence < paged.sequences(); ++sequence) {
      const Values rows = values_of(paged.rows[sequence], paged.dtype);
      const Oracle::Run keys{rows.data(), paged.width};
      for (int64_t row = 0; row < queries * heads; ++row, at += paged.width)
        oracle.add(&query[at], paged.width, keys, keys, std::ssize(rows) / paged.width - queries + 1 + row / heads,
                   scale);
    }
    return oracle;
  }

  struct Results {
    Tensor out, lse;
    Status status;
  };

  Results attempt(Fixture& fixture, Layout layout = Layout::kDense) const {
    fixture.trying(dtype, " q ", shape(paged.width), ", ", paged.dtype, " pages of ", paged.page_size, ", ",
                   name_of(layout));
    Results results{fixture.output(dtype == kFloat8E4M3 ? kBFloat16 : dtype, shape(latent), layout),
                    fixture.output(kFloat32, {paged.sequences(), queries, heads}, layout),
                    {}};
    const Paged::Tensors in = paged.place(fixture, layout);
    const Tensor query = fixture.input(dtype, shape(paged.width), q, layout);
    const Tensor plan = fixture.output(kInt64, {mla_plan_size(paged.sequences())}, layout);
    MlaDecodeOptions options{if_fp8(dtype, in.scale)};
    if (!planned_lengths.empty()) {
      const Tensor lengths = fixture.input(kInt32, {paged.sequences()}, planned_lengths);
      fixture.run([&](const Context& context) { return mla_plan(context, plan, lengths); });
      options.plan = plan;
    }
    results.status = fixture.attempt([&](const Context& context) {
      return mla_decode(context, {results.out, results.lse}, query, in.cache(), in.sequences(), scale, options);
    });
    return results;
  }

  Values check(Fixture& fixture, Layout layout = Layout::kDense) const {
    const Results results = attempt(fixture, layout);
    expect_ok(results.status);
    expected().compare(results.out, results.lse);
    return results.out.values();
  }
};

const Case kTuned("mla_decode: 512 + 64 with any heads, queries and pages", [](Fixture& fixture) {
  for (const auto& [queries, heads] : {std::pair<int64_t, int64_t>{1, 1}, {1, 16}, {3, 5}, {2, 16}, {8, 9}, {1, 128}}) {
    for (const DType dtype : {kBFloat16, kFloat16}) {
      const int64_t page_size = fixture.pick(std::array{1, 3, 16, 64, 100});
      Decode{{dtype, 576, page_size, {queries * heads > 32 ? 70.0 : 290.0, 0, 1, 33}}, dtype, queries, heads}
          .fill(fixture)
          .check(fixture);
    }
  }
});

const Case kFp8("mla_decode: FP8 caches and queries, and other mixed dtypes", [](Fixture& fixture) {
  for (const DType dtype : {kBFloat16, kFloat16, kFloat32, kFloat8E4M3}) {
    for (const DType cache_type : {kFloat8E4M3, kBFloat16}) {
      Decode{{cache_type, 576, 16, {200, 31}}, dtype, 2, 10, 512, 0.03F}.fill(fixture).check(fixture);
      Decode{{cache_type, 48, 7, {200, 31}}, dtype, 2, 10, 32}.fill(fixture).check(fixture);
    }
  }
  Decode{{kFloat8E4M3, 576, 16, {200, 31}}, kFloat16, 1, 16, 512, -0.03F}.fill(fixture).check(fixture);
  Decode{{kFloat16, 576, 16, {200, 31}}, kFloat16, 2, 16, 512, -0.03F}.fill(fixture).check(fixture);
  for (const float size : {1e-20F, 1e20F})  // Queries outside fp16's range.
    Decode{{kFloat8E4M3, 576, 16, {40}}, kBFloat16, 1, 16, 512, 0.05F / size}.fill(fixture, size).check(fixture);
});

const Case kSizes("mla_decode: other sizes, scales and layouts", [](Fixture& fixture) {
  for (const auto& [width, latent] :
       {std::pair<int64_t, int64_t>{288, 256}, {1, 1}, {13, 9}, {48, 48}, {1280, 1024}, {576, 512}}) {
    for (const Layout layout : kLayouts) {
      const DType dtype = fixture.pick(kFloatTypes);
      const float scale = fixture.pick(std::array{0.05F, 0.1F, -0.1F, 0.0F});
      Decode{{dtype, width, 1 + fixture.below(20), {width > 100 ? 40.0 : 700.0, 2}},
             dtype,
             1 + fixture.below(3),
             7,
             latent,
             scale}
          .fill(fixture)
          .check(fixture, layout);
    }
  }
});

const Case kXmxTiles("mla_decode: around XMX's tiles", [](Fixture& fixture) {
  using Sizes = std::array<int64_t, 4>;
  for (const auto& [width, latent, heads, page_size] :
       {Sizes{32, 32, 15, 16}, {96, 64, 129, 17}, {160, 128, 16, 24}, {192, 160, 17, 33}, {576, 512, 65, 64}}) {
    const Values lengths = heads > 32 ? Values{33, 2} : Values{15, 16, 17, 31, 32, 33, 0, 200};
    // Sliced queries have no one pitch, and so take no block loads.
    for (const int64_t queries : {1, 2}) {
      const DType dtype = queries == 1 ? kBFloat16 : kFloat16;
      Decode{{dtype, width, page_size, lengths}, dtype, queries, heads, latent}.fill(fixture).check(
          fixture, queries == 1 ? Layout::kDense : Layout::kSliced);
      fixture.expect_kernel("xmx_emulated", "xmx2d_flash");
    }
  }
});

const Case kShares("mla_decode: long, ragged and many sequences, with any plan", [](Fixture& fixture) {
  Values many(300, 5);
  for (double& length : many)
    length = static_cast<double>(fixture.below(4) == 0 ? fixture.below(300) : fixture.below(9));
  for (const Values& lengths :
       {Values{20000}, Values{3, 5000, 0, 64, 65, 900}, Values{2000, 1900, 1990}, Values(130, 70), many}) {
    Decode decode{{kBFloat16, 32, 64, lengths}, kBFloat16, 2, 2, 16, 0.3F};
    const Values unplanned = decode.fill(fixture).check(fixture);
    decode.planned_lengths = lengths;
    expect_equal(decode.check(fixture), unplanned);
    for (double& length : decode.planned_lengths) length = static_cast<double>(fixture.below(3000));
    decode.check(fixture);
  }
});

const Case kRings("mla_decode: workers with many tiles and sequences each", [](Fixture& fixture) {
  // A plan for short sequences keeps each with one worker, and one for a long last sequence gives the others to the
  // first.
  for (const Values& planned : {Values{1, 1, 1, 1}, Values{1, 1, 1, 1e6}}) {
    for (const auto& [cache_type, heads] :
         {std::pair<DType, int64_t>{kBFloat16, 4}, {kFloat8E4M3, 4}, {kBFloat16, 33}, {kFloat8E4M3, 33}}) {
      Decode decode{{cache_type, 576, 16, {300, 0, 95, 10}}, kBFloat16, 1, heads};
      decode.fill(fixture).planned_lengths = planned;
      decode.check(fixture);
    }
  }
});

const Case kToy("mla_decode: NaN in unused slots, and padding rows", [](Fixture& fixture) {
  for (const int64_t page_size : {4, 16, 64}) {
    for (const DType dtype : kFloatTypes) {
      Decode toy{{dtype, 576, page_size, {13, 3, 5, 1, 0}}, dtype};
      for (const double length : toy.paged.lengths) {
        Values& rows = toy.paged.rows.emplace_back();
        for (int key = 0; key < length; ++key) rows.resize(rows.size() + 576, key);
      }
      const auto results = toy.fill(fixture, 0).attempt(fixture);
      const Values out = results.out.values();
      const Values lse = results.lse.values();
      const auto close = [](size_t /*i*/) { return 1e-4; };
      expect_within({out[0], out[8192], out[16384], out[24576], out.back()}, {6, 1, 2, 0, 0}, close);
      expect_within({lse[0], lse.back()}, {2.5649, -INFINITY}, close);
    }
  }
});

const Case kLarge("mla_decode: large scores overflow nothing, and a NaN stays in its head", [](Fixture& fixture) {
  for (const int64_t heads : {16, 40}) {
    Decode decode{{kFloat16, 576, 64, {150}}, kFloat16, 1, heads};
    decode.fill(fixture, 60).q[576] = NAN;
    decode.check(fixture);
  }
});

const Case kOutside("mla_decode: a length past the table or a page past the cache reads nothing", [](Fixture& fixture) {
  for (const auto& [dtype, width, heads] : {std::tuple<DType, int64_t, int64_t>{kBFloat16, 576, 2},
                                            {kBFloat16, 576, 33},
                                            {kFloat16, 32, 2},
                                            {kFloat32, 20, 2}}) {
    Decode good{{dtype, width, 16, {20, 140}}, dtype, 1, heads, width == 576 ? 512 : 16};
    Oracle expected = good.fill(fixture).expected();
    expected.spoil(heads, heads);
    for (const auto& [is_length, value] :
         {std::pair{true, 145.0}, {true, -1.0}, {true, 2e9}, {false, -1.0}, {false, 12.0}}) {
      Decode bad = good;
      (is_length ? bad.paged.lengths[1] : bad.paged.table[9 + fixture.below(9)]) = value;
      const auto results = bad.attempt(fixture);
      if (fixture.on_host()) {
        expect_error(results.status, StatusCode::kFailed,
                     is_length ? "seq_lens must be in [0, 144]" : "block_table must be in [0, 12)");
        expect(results.out.untouched(), "a refused call wrote its output");
      } else {
        expect_ok(results.status);
        expected.compare(results.out, results.lse);
      }
    }
  }
});

const Case kRefusals("mla_decode: empty batches and bad arguments", [](Fixture& fixture) {
  Decode{{kBFloat16, 576, 16, {}}, kBFloat16}.fill(fixture).check(fixture);
  Decode{{kBFloat16, 576, 16, {0, 0}}, kBFloat16}.fill(fixture).check(fixture);
  const auto refuses = [&](int64_t width, int64_t latent, float scale, const char* message) {
    const auto results =
        Decode{{kFloat32, width, 4, {3}}, kFloat32, 1, 1, latent, scale}.fill(fixture).attempt(fixture);
    expect_error(results.status, StatusCode::kInvalidArgument, message);
    expect(results.out.untouched(), "a refused call wrote its output");
  };
  refuses(8, 9, 1, "latent_dim must be from 1 to q's 8 channels, got 9");
  refuses(1281, 8, 1, "q must have rows of 1 to 1280 values, got 1281");
  refuses(8, 8, NAN, "scale must be finite");
});

}  // namespace
}  // namespace ferrule::conformance
