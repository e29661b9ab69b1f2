#include <algorithm>

#include "conformance/cases/weights.h"

namespace ferrule::conformance {
namespace {

using enum DType;

/// All the experts' rows, one matrix after another.
struct Experts {
  Matrix all;
  int64_t count;

  int64_t rows() const { return all.rows / std::max<int64_t>(count, 1); }

  Placed place(Fixture& fixture, Layout layout = Layout::kDense) const {
    const Tensor bytes = fixture.input(kUInt8, {count, rows(), all.byte_shape()[1]}, all.bytes, layout);
    return {bytes, {bytes, all.type.type}};
  }
};

Status multiply(Fixture& fixture, const Tensor& out, const Tensor& x, const Weight& weight, const Tensor& ids) {
  return fixture.attempt([&](const Context& context) { return quantized_moe(context, out, x, weight, ids); });
}

// Two values of one size in each row of x round exactly, to int8 and to bf16. A wrong index then shows in full.
void check_moe(Fixture& fixture, const Experts& experts, const Weight& weight, int64_t chosen, const Values& ids,
               Layout layout = Layout::kDense) {
  const auto pairs = static_cast<int64_t>(ids.size());
  const int64_t width = experts.all.width;
  const bool shares_rows = fixture.below(2) == 0;
  const Dims x_shape = shares_rows ? Dims{pairs / chosen, width} : Dims{pairs / chosen, chosen, width};
  Values x(count_of(x_shape), 0);
  std::vector<std::array<int64_t, 2>> places;
  for (size_t first = 0; first < x.size(); first += width) {
    places.push_back({fixture.below(width / 2), width / 2 + fixture.below(width - width / 2)});
    for (const int64_t k : places.back()) x[first + k] = fixture.pick(std::array{-0.75, 0.75});
  }

  Values expected;
  Values terms;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const int64_t token = shares_rows ? pair / chosen : pair;
    const auto expert = static_cast<int64_t>(ids[pair]);
    for (int64_t row = 0; row < experts.rows(); ++row) {
      expected.push_back(expert < experts.count ? 0 : NAN);
      terms.push_back(0);
      if (expert < 0 || expert >= experts.count) continue;
      for (const int64_t k : places[token]) {
        const double term = experts.all.values[(expert * experts.rows() + row) * width + k] * x[token * width + k];
        expected.back() += term;
        terms.back() += std::abs(term);
      }
    }
  }
  const DType dtype = fixture.pick(kFloatTypes);
  const bool fits_int32 = std::ranges::all_of(ids, [](double id) { return std::abs(id) < 0x1p31; });
  const Tensor id_tensor =
      fixture.input(fits_int32 && fixture.below(2) == 0 ? kInt32 : kInt64, {pairs / chosen, chosen}, ids, layout);
  const Tensor out = fixture.output(dtype, {pairs / chosen, chosen, experts.rows()}, layout);
  expect_ok(multiply(fixture, out, fixture.input(dtype, x_shape, x, layout), weight, id_tensor));
  expect_within(out.values(), expected, [&](size_t i) {
    return terms[i] == 0 ? 0 : terms[i] * weight_error(fixture) + ulp(expected[i], dtype) + 4e-6;
  });
  expect(std::ranges::none_of(out.bits(),
                              [&](uint64_t bits) { return bits == ~uint64_t{0} >> (64 - 8 * size_of(dtype)); }),
         "a result was not written");
}

/// A few are negative, and the first expert gets many.
Values random_ids(Fixture& fixture, int64_t pairs, int64_t experts) {
  Values ids(pairs);
  for (double& id : ids) id = static_cast<double>(fixture.below(4) == 0 ? -fixture.below(3) : fixture.below(experts));
  return ids;
}

const Case kEveryType("quantized_moe: every type and batch, plain and packed", [](Fixture& fixture) {
  for (const QuantTypeInfo& type : weight_types()) {
    for (const auto& [tokens, rows] : {std::pair<int64_t, int64_t>{1, 35}, {9, 16}, {40, 3}, {250, 34}}) {
      fixture.trying(type.name, ", ", tokens, " tokens");
      const int64_t width =
          type.block_size == 1 ? 77 : std::max(3 * type.block_size, 544 / type.block_size * type.block_size);
      const Experts experts{random_blocks(fixture, type, 5 * rows, width), 5};
      const Placed plain = experts.place(fixture);
      check_moe(fixture, experts, plain.weight, 3, random_ids(fixture, 3 * tokens, 5));
      check_moe(fixture, experts, packed(fixture, plain).weight, 2, random_ids(fixture, 2 * tokens, 5));
    }
  }
});

// Between them, they reach every size of tile.
constexpr int64_t kBatches[] = {1, 30, 100, 700};

const Case kEveryLayout("quantized_moe: strides", [](Fixture& fixture) {
  for (const QuantType type : {QuantType::kQ4_0, QuantType::kQ4_K, QuantType::kF16}) {
    const Experts experts{random_blocks(fixture, *info_of(type), int64_t{9} * 19, 256), 9};
    for (const Layout layout : kLayouts) {
      for (const int64_t tokens : kBatches) {
        fixture.trying(info_of(type)->name, " ", name_of(layout), ", ", tokens, " tokens");
        check_moe(fixture, experts, experts.place(fixture, layout).weight, 2, random_ids(fixture, 2 * tokens, 9),
                  layout);
      }
    }
  }
});

const Case kXmxTiles("quantized_moe: around XMX's tiles", [](Fixture& fixture) {
  // The pairs of each expert, and last those with a negative id. Their mean sets the size of a tile.
  for (const std::array<int, 4>& counts : {std::array{31, 32, 33, 0}, {127, 128, 129, 2}, {257, 0, 513, 40}}) {
    Values ids;
    for (int expert = 0; expert < 4; ++expert) ids.insert(ids.end(), counts[expert], expert < 3 ? expert : -1);
    for (size_t i = 1; i < ids.size(); ++i) std::swap(ids[i], ids[fixture.below(static_cast<int64_t>(i) + 1)]);
    for (const QuantType type : {QuantType::kQ8_0, QuantType::kBF16, QuantType::kF16}) {
      fixture.trying(info_of(type)->name, ", ", ids.size(), " pairs");
      const Experts experts{random_blocks(fixture, *info_of(type), int64_t{3} * 70, 96), 3};
      check_moe(fixture, experts, experts.place(fixture).weight, 2, ids);
      fixture.expect_kernel("xmx_emulated", "xmx2d_matmul");
    }
  }
});

const Case kManyExperts("quantized_moe: 1024 experts and more, and 65536 tokens", [](Fixture& fixture) {
  for (const auto& [count, tokens] : {std::pair<int64_t, int64_t>{1024, 65536}, {1024, 700}, {5000, 300}}) {
    fixture.trying(count, " experts, ", tokens, " tokens");
    const Experts experts{random_blocks(fixture, *info_of(QuantType::kQ8_0), 2 * count, 32), count};
    check_moe(fixture, experts, experts.place(fixture).weight, 2, random_ids(fixture, 2 * tokens, count));
  }
});

const Case kKnownValues("quantized_moe: 8192 tokens, each to all 8 experts", [](Fixture& fixture) {
  Values bytes;
  for (int row = 0; row < 8 * 32; ++row) {
    bytes.insert(bytes.end(), {0x00, 0x3c});
    bytes.insert(bytes.end(), 32, 1 + (row >> 5));
  }
  const Experts experts{from_bytes(*info_of(QuantType::kQ8_0), int64_t{8} * 32, 32, bytes), 8};
  Values ids(int64_t{8192} * 8);
  Values expected;
  for (size_t pair = 0; pair < ids.size(); ++pair) {
    ids[pair] = static_cast<double>(pair % 8);
    expected.insert(expected.end(), 32, 32 * (ids[pair] + 1));
  }
  const Tensor out = fixture.output(kBFloat16, {8192, 8, 32});
  expect_ok(multiply(fixture, out, fixture.input(kBFloat16, {8192, 32}, Values(int64_t{8192} * 32, 1)),
                     experts.place(fixture).weight, fixture.input(kInt32, {8192, 8}, ids)));
  expect_equal(out.values(), expected);
});

const Case kBias("quantized_moe: a bias joins the rounded product, but not the zeros of a negative id",
                 [](Fixture& fixture) {
                   for (const QuantType type : {QuantType::kQ8_0, QuantType::kF16}) {
                     for (const int64_t rows : {1, 8, 31, 32, 33}) {
                       for (const Layout layout : kLayouts) {
                         fixture.trying(info_of(type)->name, " ", name_of(layout), ", ", rows, " rows");
                         const Experts experts{random_blocks(fixture, *info_of(type), 4 * rows, 64), 4};
                         const Placed placed = experts.place(fixture);
                         const int64_t tokens = fixture.pick(std::array{1, 40});
                         const DType dtype = fixture.pick(kFloatTypes);
                         const DType bias_dtype = fixture.below(2) == 0 ? dtype : fixture.pick(kFloatTypes);
                         Values ids = random_ids(fixture, 2 * tokens, 4);
                         if (!fixture.on_host()) ids.back() = 4;
                         const Values biases = fixture.normal(4 * rows, bias_dtype);
                         const std::array in{fixture.input(dtype, {tokens, 64}, fixture.normal(tokens * 64, dtype)),
                                             fixture.input(index_type(fixture), {tokens, 2}, ids, layout),
                                             fixture.input(bias_dtype, {4, rows}, biases, layout)};
                         const std::array out{fixture.output(dtype, {tokens, 2, rows}, layout),
                                              fixture.output(dtype, {tokens, 2, rows}, layout)};
                         expect_ok(multiply(fixture, out[0], in[0], placed.weight, in[1]));
                         fixture.run([&](const Context& context) {
                           return quantized_moe(context, out[1], in[0], placed.weight, in[1], in[2].view());
                         });
                         Values expected = out[0].values();
                         for (size_t i = 0; i < expected.size(); ++i) {
                           const auto expert = static_cast<int64_t>(ids[i / rows]);
                           if (expert >= 0 && expert < 4) expected[i] += biases[expert * rows + i % rows];
                         }
                         expect_equal(out[1].values(), rounded(rounded(expected, kFloat32), dtype));
                       }
                     }
                   }
                 });

const Case kBadIds("quantized_moe: ids past the experts", [](Fixture& fixture) {
  for (const QuantType type : {QuantType::kQ8_0, QuantType::kF16}) {
    const Experts experts{random_blocks(fixture, *info_of(type), int64_t{4} * 5, 64), 4};
    const Placed placed = experts.place(fixture);
    for (const int64_t tokens : kBatches) {
      for (const double bad : {4.0, 0x1p32}) {
        fixture.trying(info_of(type)->name, ", ", tokens, " tokens, id ", bad);
        Values ids = random_ids(fixture, 2 * tokens, 4);
        ids[fixture.below(2 * tokens)] = bad;
        if (!fixture.on_host()) {
          check_moe(fixture, experts, placed.weight, 2, ids);
          continue;
        }
        const Tensor out = fixture.output(kFloat32, {tokens, 2, 5});
        expect_error(multiply(fixture, out, fixture.output(kFloat32, {tokens, 64}), placed.weight,
                              fixture.input(kInt64, {tokens, 2}, ids)),
                     StatusCode::kFailed, "quantized_moe: expert_ids must be below 4");
        expect(out.untouched(), "out was written");
      }
    }
  }
});

const Case kRefusals("quantized_moe: empty tensors and bad arguments", [](Fixture& fixture) {
  const Tensor bytes = fixture.output(kUInt8, {4, 5, 34});
  const Weight weight{bytes, QuantType::kQ8_0};
  expect_ok(multiply(fixture, fixture.output(kFloat32, {0, 2, 5}), fixture.output(kFloat32, {0, 32}), weight,
                     fixture.output(kInt32, {0, 2})));
  const Tensor none = fixture.input(kInt32, {3, 2}, Values(6, -1));
  const Tensor zeros = fixture.output(kFloat32, {3, 2, 5});
  expect_ok(multiply(fixture, zeros, fixture.output(kFloat32, {3, 32}),
                     {fixture.output(kUInt8, {0, 5, 34}), weight.type}, none));
  expect_equal(zeros.values(), Values(30, 0));

  const Tensor out = fixture.output(kFloat32, {3, 2, 5});
  const auto refuses = [&](const Dims& x_shape, const Weight& matrices, const Tensor& ids, std::string_view message) {
    expect_error(multiply(fixture, out, fixture.output(kFloat32, x_shape), matrices, ids), StatusCode::kInvalidArgument,
                 message);
    expect(out.untouched(), "out was written");
  };
  refuses({3, 1, 32}, weight, none, "x must have shape [3, 32] or [3, 2, 32], got [3, 1, 32]");
  refuses({3, 32}, {fixture.output(kUInt8, {5, 34}), weight.type}, none, "weight must have 3 dimensions");
  refuses({3, 32}, weight, fixture.output(kInt32, {6}), "expert_ids must have 2 dimensions");
  refuses({3, 32}, weight, fixture.output(kFloat32, {3, 2}), "expert_ids must be int32 or int64");
});

}  // namespace
}  // namespace ferrule::conformance
