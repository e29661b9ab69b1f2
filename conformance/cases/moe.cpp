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

  Placed place(Rig& rig, Layout layout = Layout::kDense) const {
    const Tensor bytes = rig.input(kUInt8, {count, rows(), all.byte_shape()[1]}, all.bytes, layout);
    return {bytes, {bytes, all.type.type}};
  }
};

Status multiply(Rig& rig, const Tensor& out, const Tensor& x, const Weight& weight, const Tensor& ids) {
  return rig.attempt([&](const Context& context) { return quantized_moe(context, out, x, weight, ids); });
}

// Two values of one size in each row of x round exactly, to int8 and to bf16. A wrong index then shows in full.
void check_moe(Rig& rig, const Experts& experts, const Weight& weight, int64_t chosen, const Values& ids,
               Layout layout = Layout::kDense) {
  const auto pairs = static_cast<int64_t>(ids.size());
  const int64_t width = experts.all.width;
  const bool shares_rows = rig.below(2) == 0;
  const Dims x_shape = shares_rows ? Dims{pairs / chosen, width} : Dims{pairs / chosen, chosen, width};
  Values x(count_of(x_shape), 0);
  std::vector<std::array<int64_t, 2>> places;
  for (size_t first = 0; first < x.size(); first += width) {
    places.push_back({rig.below(width / 2), width / 2 + rig.below(width - width / 2)});
    for (const int64_t k : places.back()) x[first + k] = rig.pick(std::array{-0.75, 0.75});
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
  const DType dtype = rig.pick(kFloatTypes);
  const bool fits_int32 = std::ranges::all_of(ids, [](double id) { return std::abs(id) < 0x1p31; });
  const Tensor id_tensor =
      rig.input(fits_int32 && rig.below(2) == 0 ? kInt32 : kInt64, {pairs / chosen, chosen}, ids, layout);
  const Tensor out = rig.output(dtype, {pairs / chosen, chosen, experts.rows()}, layout);
  expect_ok(multiply(rig, out, rig.input(dtype, x_shape, x, layout), weight, id_tensor));
  expect_within(out.values(), expected,
                [&](size_t i) { return terms[i] == 0 ? 0 : terms[i] / 256 + ulp(expected[i], dtype) + 4e-6; });
  expect(std::ranges::none_of(out.bits(),
                              [&](uint64_t bits) { return bits == ~uint64_t{0} >> (64 - 8 * size_of(dtype)); }),
         "a result was not written");
}

/// A few are negative, and the first expert gets many.
Values random_ids(Rig& rig, int64_t pairs, int64_t experts) {
  Values ids(pairs);
  for (double& id : ids) id = static_cast<double>(rig.below(4) == 0 ? -rig.below(3) : rig.below(experts));
  return ids;
}

const Case kEveryType("quantized_moe: every type and batch, plain and packed", [](Rig& rig) {
  for (const QuantTypeInfo& type : weight_types()) {
    for (const auto& [tokens, rows] : {std::pair<int64_t, int64_t>{1, 35}, {9, 16}, {40, 3}, {250, 34}}) {
      rig.trying(type.name, ", ", tokens, " tokens");
      const int64_t width =
          type.block_size == 1 ? 77 : std::max(3 * type.block_size, 544 / type.block_size * type.block_size);
      const Experts experts{random_blocks(rig, type, 5 * rows, width), 5};
      const Placed plain = experts.place(rig);
      check_moe(rig, experts, plain.weight, 3, random_ids(rig, 3 * tokens, 5));
      check_moe(rig, experts, packed(rig, plain).weight, 2, random_ids(rig, 2 * tokens, 5));
    }
  }
});

// Between them, they reach every size of tile.
constexpr int64_t kBatches[] = {1, 30, 100, 700};

const Case kEveryLayout("quantized_moe: strides", [](Rig& rig) {
  for (const QuantType type : {QuantType::kQ4_0, QuantType::kQ4_K, QuantType::kF16}) {
    const Experts experts{random_blocks(rig, *info_of(type), int64_t{9} * 19, 256), 9};
    for (const Layout layout : kLayouts) {
      for (const int64_t tokens : kBatches) {
        rig.trying(info_of(type)->name, " ", name_of(layout), ", ", tokens, " tokens");
        check_moe(rig, experts, experts.place(rig, layout).weight, 2, random_ids(rig, 2 * tokens, 9), layout);
      }
    }
  }
});

const Case kManyExperts("quantized_moe: 1024 experts and more, and 65536 tokens", [](Rig& rig) {
  for (const auto& [count, tokens] : {std::pair<int64_t, int64_t>{1024, 65536}, {1024, 700}, {5000, 300}}) {
    rig.trying(count, " experts, ", tokens, " tokens");
    const Experts experts{random_blocks(rig, *info_of(QuantType::kQ8_0), 2 * count, 32), count};
    check_moe(rig, experts, experts.place(rig).weight, 2, random_ids(rig, 2 * tokens, count));
  }
});

const Case kKnownValues("quantized_moe: 8192 tokens, each to all 8 experts", [](Rig& rig) {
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
  const Tensor out = rig.output(kBFloat16, {8192, 8, 32});
  expect_ok(multiply(rig, out, rig.input(kBFloat16, {8192, 32}, Values(int64_t{8192} * 32, 1)),
                     experts.place(rig).weight, rig.input(kInt32, {8192, 8}, ids)));
  expect_equal(out.values(), expected);
});

const Case kBadIds("quantized_moe: ids past the experts", [](Rig& rig) {
  for (const QuantType type : {QuantType::kQ8_0, QuantType::kF16}) {
    const Experts experts{random_blocks(rig, *info_of(type), int64_t{4} * 5, 64), 4};
    const Placed placed = experts.place(rig);
    for (const int64_t tokens : kBatches) {
      for (const double bad : {4.0, 0x1p32}) {
        rig.trying(info_of(type)->name, ", ", tokens, " tokens, id ", bad);
        Values ids = random_ids(rig, 2 * tokens, 4);
        ids[rig.below(2 * tokens)] = bad;
        if (!rig.on_host()) {
          check_moe(rig, experts, placed.weight, 2, ids);
          continue;
        }
        const Tensor out = rig.output(kFloat32, {tokens, 2, 5});
        expect_error(
            multiply(rig, out, rig.output(kFloat32, {tokens, 64}), placed.weight, rig.input(kInt64, {tokens, 2}, ids)),
            StatusCode::kFailed, "quantized_moe: expert_ids must be below 4");
        expect(out.untouched(), "out was written");
      }
    }
  }
});

const Case kRefusals("quantized_moe: empty tensors and bad arguments", [](Rig& rig) {
  const Tensor bytes = rig.output(kUInt8, {4, 5, 34});
  const Weight weight{bytes, QuantType::kQ8_0};
  expect_ok(multiply(rig, rig.output(kFloat32, {0, 2, 5}), rig.output(kFloat32, {0, 32}), weight,
                     rig.output(kInt32, {0, 2})));
  const Tensor none = rig.input(kInt32, {3, 2}, Values(6, -1));
  const Tensor zeros = rig.output(kFloat32, {3, 2, 5});
  expect_ok(multiply(rig, zeros, rig.output(kFloat32, {3, 32}), {rig.output(kUInt8, {0, 5, 34}), weight.type}, none));
  expect_equal(zeros.values(), Values(30, 0));

  const Tensor out = rig.output(kFloat32, {3, 2, 5});
  const auto refuses = [&](const Dims& x_shape, const Weight& matrices, const Tensor& ids, std::string_view message) {
    expect_error(multiply(rig, out, rig.output(kFloat32, x_shape), matrices, ids), StatusCode::kInvalidArgument,
                 message);
    expect(out.untouched(), "out was written");
  };
  refuses({3, 1, 32}, weight, none, "x must have shape [3, 32] or [3, 2, 32], got [3, 1, 32]");
  refuses({3, 32}, {rig.output(kUInt8, {5, 34}), weight.type}, none, "weight must have 3 dimensions");
  refuses({3, 32}, weight, rig.output(kInt32, {6}), "expert_ids must have 2 dimensions");
  refuses({3, 32}, weight, rig.output(kFloat32, {3, 2}), "expert_ids must be int32 or int64");
});

}  // namespace
}  // namespace ferrule::conformance
