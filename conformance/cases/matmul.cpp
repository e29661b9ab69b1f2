#include <algorithm>
#include <numeric>
#include <utility>

#include "base/scalar.h"
#include "conformance/cases/weights.h"

namespace ferrule::conformance {
namespace {

using enum DType;

// At least one batch for each kernel.
constexpr int64_t kBatches[] = {1, 3, 8, 9, 17, 64, 65, 130};

Tensor product(Fixture& fixture, const Tensor& x, const Weight& weight, Layout layout = Layout::kDense) {
  Dims shape = x.view().shape();
  shape[-1] = weight.data.size(0);
  Tensor out = fixture.output(x.view().dtype(), shape, layout);
  fixture.run([&](const Context& context) { return quantized_matmul(context, out, x, weight); });
  return out;
}

// The matrix of sum_k term(w_k, x_k), for every token and weight row.
template <class Term>
Values sums(const Matrix& matrix, const Values& x, const Term& term) {
  Values result;
  for (size_t token = 0; token < x.size(); token += matrix.width) {
    for (int64_t row = 0; row < matrix.rows; ++row) {
      double sum = 0;
      for (int64_t k = 0; k < matrix.width; ++k) sum += term(matrix.values[row * matrix.width + k], x[token + k]);
      result.push_back(sum);
    }
  }
  return result;
}

Values exact_product(const Matrix& matrix, const Values& x) { return sums(matrix, x, std::multiplies<>()); }

Values size_of_terms(const Matrix& matrix, const Values& x) {
  return sums(matrix, x, [](double w, double value) { return std::abs(w * value); });
}

// The contract's bound: sum_k |w_k| * (amax_k / 254 + |x_k| / 64).
Values allowed_error(const Matrix& matrix, Values x) {
  for (auto token = x.begin(); token != x.end(); token += matrix.width) {
    for (int64_t first = 0; first < matrix.width; first += 256) {
      const std::span block(token + first, std::min<int64_t>(256, matrix.width - first));
      const double amax = std::abs(std::ranges::max(block, {}, [](double value) { return std::abs(value); }));
      for (double& value : block) value = amax / 254 + std::abs(value) / 64;
    }
  }
  return size_of_terms(matrix, x);
}

// Three values of one size in each token round exactly, to int8 and to bf16. A wrong index then shows in full.
void check_sparse(Fixture& fixture, const Matrix& matrix, const Weight& weight, int64_t tokens, Layout layout) {
  Values x(tokens * matrix.width, 0);
  for (int64_t token = 0; token < tokens; ++token) {
    for (const int64_t k :
         {fixture.below(matrix.width), fixture.below(matrix.width), matrix.width - 1 - token % matrix.width}) {
      x[token * matrix.width + k] = fixture.pick(std::array{-0.75, 0.75});
    }
  }
  const DType dtype = fixture.pick(kFloatTypes);
  const Values expected = exact_product(matrix, x);
  const Values terms = size_of_terms(matrix, x);
  const Tensor out = product(fixture, fixture.input(dtype, {tokens, matrix.width}, x, layout), weight, layout);
  // A weight may be rounded to bf16, and the scale and the offset of one near zero nearly cancel in fp32.
  expect_within(out.values(), expected,
                [&](size_t i) { return terms[i] * weight_error(fixture) + ulp(expected[i], dtype) + 4e-6; });
}

void check_dense(Fixture& fixture, const Matrix& matrix, const Weight& weight, int64_t tokens, DType dtype) {
  const Values x = fixture.normal(tokens * matrix.width, dtype);
  const Values bound = allowed_error(matrix, x);
  const Tensor out = product(fixture, fixture.input(dtype, {tokens, matrix.width}, x), weight);
  expect_within(out.values(), exact_product(matrix, x), [&](size_t i) { return bound[i] + ulp(0, dtype); });
}

struct Size {
  int64_t tokens;
  int64_t rows;
  int64_t width;  // Rounded up to whole blocks.
};

// Below, at and above each panel, step, chunk, segment, pass and tile.
constexpr Size kSizes[] = {{1, 1, 1},     {1, 15, 95},   {1, 16, 512},   {1, 17, 544},  {1, 70, 1056}, {1, 5, 17000},
                           {2, 33, 257},  {3, 8, 1024},  {4, 16, 2080},  {5, 47, 96},   {7, 3, 17000}, {16, 20, 480},
                           {17, 31, 160}, {33, 65, 513}, {65, 129, 200}, {257, 18, 32}, {40, 81, 5600}};

const Case kEverySize("quantized_matmul: every type and size, plain and packed", [](Fixture& fixture) {
  for (const QuantTypeInfo& type : weight_types()) {
    for (const Size& size : kSizes) {
      const int64_t width = (size.width + type.block_size - 1) / type.block_size * type.block_size;
      const Matrix matrix = random_blocks(fixture, type, size.rows, width);
      const Placed plain = place(fixture, matrix);
      const Placed fast = packed(fixture, plain);
      fixture.trying(type.name, " ", Dims{size.tokens, size.rows, width});
      check_sparse(fixture, matrix, plain.weight, size.tokens, Layout::kDense);
      check_sparse(fixture, matrix, fast.weight, size.tokens, Layout::kDenseFirst);
      check_dense(fixture, matrix, fixture.pick(std::array{plain.weight, fast.weight}), size.tokens,
                  fixture.pick(kFloatTypes));
    }
  }
});

// Rows of results that are a multiple of 16 bytes take block stores.
const Case kXmxTiles("quantized_matmul: around XMX's tiles", [](Fixture& fixture) {
  constexpr Size kEdges[] = {{9, 15, 32},    {31, 16, 96},   {32, 17, 128},  {33, 40, 160}, {127, 127, 32},
                             {128, 128, 64}, {129, 129, 32}, {257, 136, 64}, {40, 33, 544}};
  // Every size of block, and alignments from 1 to 16.
  for (const QuantType id :
       {QuantType::kMXFP4, QuantType::kNVFP4, QuantType::kQ1_0, QuantType::kQ4_K, QuantType::kQ6_K, QuantType::kF32}) {
    const QuantTypeInfo& type = *info_of(id);
    for (const Size& size : kEdges) {
      const Matrix matrix = random_blocks(fixture, type, size.rows, round_up(size.width - 1, type.block_size));
      const Placed weight = place(fixture, matrix);
      fixture.trying(type.name, " ", Dims{size.tokens, size.rows, matrix.width});
      check_sparse(fixture, matrix, weight.weight, size.tokens, Layout::kSliced);
      check_dense(fixture, matrix, weight.weight, size.tokens, kBFloat16);
      fixture.expect_kernel("xmx_emulated", "xmx2d_matmul");
    }
  }
});

const Case kLarge("quantized_matmul: enough rows to fill a GPU", [](Fixture& fixture) {
  for (const Size& size :
       {Size{1, 80001, 32}, Size{2, 9001, 288}, Size{130, 4500, 96}, Size{16, 700, 2080}, Size{1030, 264, 64}}) {
    fixture.trying(Dims{size.tokens, size.rows, size.width});
    const Matrix matrix = random_blocks(fixture, *info_of(QuantType::kQ4_0), size.rows, size.width);
    for (const DType dtype : {kBFloat16, kFloat32})
      check_dense(fixture, matrix, place(fixture, matrix).weight, size.tokens, dtype);
  }
});

// So many tokens that Hopper rounds coarse weights to int8. Only a few are checked, since the oracle is slow.
const Case kManyTokens("quantized_matmul: many tokens, with outliers and a common mean", [](Fixture& fixture) {
  for (const QuantTypeInfo& type : weight_types()) {
    const bool is_wide = type.type == QuantType::kQ4_K || type.type == QuantType::kMXFP4;
    const int64_t width = round_up(is_wide ? 1100 : 200, type.block_size);
    const Size size = fixture.on_host() ? Size{is_wide ? 520 : 260, 20, width} : Size{1300, 2570, width};
    const DType dtype = fixture.pick(std::array{kBFloat16, kFloat32});
    fixture.trying(type.name, " ", dtype);
    const Matrix matrix = random_blocks(fixture, type, size.rows, size.width);
    Values x = fixture.normal(size.tokens * size.width, dtype);
    const auto token = [&](Values& all, int64_t index, int64_t width) { return std::span(&all[index * width], width); };
    token(x, 1, size.width)[7] = 1024;
    std::ranges::fill(token(x, 2, size.width), 3);
    std::ranges::fill(token(x, 3, size.width), 0);
    token(x, 4, size.width).back() = NAN;
    Values out =
        product(fixture, fixture.input(dtype, {size.tokens, size.width}, x), place(fixture, matrix).weight).values();
    for (const int64_t index : std::array<int64_t, 9>{0, 1, 2, 3, 4, 5, 255, 256, size.tokens - 1}) {
      const std::span own = token(x, index, size.width);
      const Values expected = exact_product(matrix, {own.begin(), own.end()});
      const std::span got = token(out, index, size.rows);
      const double token_norm = std::sqrt(std::inner_product(own.begin(), own.end(), own.begin(), 0.0));
      expect_within({got.begin(), got.end()}, expected, [&](size_t row) {
        const auto weights = matrix.values.begin() + static_cast<int64_t>(row) * size.width;
        const double mean_square =
            std::inner_product(weights, weights + size.width, weights, 0.0) / static_cast<double>(size.width);
        return 0.15 * token_norm * std::sqrt(mean_square) + std::abs(expected[row]) / 64;
      });
    }
  }
});

const Case kEveryLayout("quantized_matmul: strides", [](Fixture& fixture) {
  for (const QuantTypeInfo& type : weight_types()) {
    const Matrix matrix = random_blocks(fixture, type, 19, 5 * type.block_size);
    for (const Layout layout : kLayouts) {
      const Placed weight = place(fixture, matrix, layout);
      for (const int64_t tokens : {1, 6, 20}) {
        fixture.trying(type.name, " ", name_of(layout), ", ", tokens, " tokens");
        check_sparse(fixture, matrix, weight.weight, tokens, layout);
      }
    }
  }
});

const Case kAccuracy("quantized_matmul: 1% on normal values, with the same bits twice", [](Fixture& fixture) {
  for (const QuantTypeInfo& type : weight_types()) {
    if (!can_quantize(type.type)) continue;
    const Matrix matrix = quantized(type, 128, 768, fixture.normal(int64_t{128} * 768, kFloat32));
    const Placed weight = place(fixture, matrix);
    for (const int64_t tokens : {1, 4, 24}) {
      fixture.trying(type.name, ", ", tokens, " tokens");
      const Values x = fixture.normal(tokens * 768, kBFloat16);
      const Tensor input = fixture.input(kBFloat16, {1, tokens, 768}, x);
      const Tensor out = product(fixture, input, weight.weight);
      const double error = relative_error(out.values(), exact_product(matrix, x));
      expect(error <= 0.01, "the relative error is ", error);
      expect(out.bits() == product(fixture, input, weight.weight).bits(), "a second call gave other bits");
    }
  }
});

// The largest codes against the largest activations: any 16-bit partial sum that can overflow does.
const Case kExtremes("quantized_matmul: extreme codes", [](Fixture& fixture) {
  for (const QuantTypeInfo& type : weight_types()) {
    if (type.block_size == 1) continue;
    for (const double fill : {0x00, 0x7f, 0x80, 0xff}) {
      // Most bytes of a block are codes. Each of the others keeps a random byte if the fill would ruin the scale.
      Values block = random_blocks(fixture, type, 1, type.block_size).bytes;
      for (double& byte : block) {
        const double kept = std::exchange(byte, fill);
        const Values values = from_bytes(type, 1, type.block_size, block).values;
        const auto is_usual = [](double value) { return std::abs(value) < 64; };
        const auto is_large = [](double value) { return std::abs(value) > 0.1; };
        if (!std::ranges::all_of(values, is_usual) || std::ranges::none_of(values, is_large)) byte = kept;
      }
      const Matrix matrix = from_bytes(type, 1, type.block_size, block);
      const Placed weight = place(fixture, matrix);
      for (const int64_t tokens : {1, 2}) {
        fixture.trying(type.name, " filled with ", fill, ", ", tokens, " tokens");
        Values x(matrix.width, -1);
        x.resize(tokens * matrix.width, 1);
        const double terms = size_of_terms(matrix, x)[0];
        expect_within(product(fixture, fixture.input(kFloat32, {tokens, matrix.width}, x), weight.weight).values(),
                      exact_product(matrix, x), [&](size_t /*i*/) { return terms * weight_error(fixture); });
      }
    }
  }
});

Matrix repeated_block(QuantType type, int64_t rows, int64_t width, Values header, double code_byte) {
  const QuantTypeInfo& info = *info_of(type);
  header.resize(info.block_bytes, code_byte);
  Values bytes;
  for (int64_t i = 0; i < rows * width / info.block_size; ++i) bytes.insert(bytes.end(), header.begin(), header.end());
  return from_bytes(info, rows, width, bytes);
}

Matrix unit_q8(int64_t rows, int64_t width) { return repeated_block(QuantType::kQ8_0, rows, width, {0x00, 0x3c}, 1); }

const Case kKnownValues("quantized_matmul: known values", [](Fixture& fixture) {
  const Placed ones = place(fixture, unit_q8(5, 128));
  const Placed small = place(fixture, repeated_block(QuantType::kQ4_1, 4, 256, {0x00, 0x20, 0x00, 0x20}, 0x11));
  for (const int64_t tokens : kBatches) {
    fixture.trying("weights that end at the guard, ", tokens, " tokens");
    const Tensor x = fixture.input(kFloat16, {tokens, 128}, Values(tokens * 128, 1));
    expect_equal(product(fixture, x, ones.weight).values(), Values(tokens * 5, 128));

    fixture.trying("block sums past the range of fp16, ", tokens, " tokens");
    const Tensor large = fixture.input(kBFloat16, {tokens, 256}, Values(tokens * 256, 4096));
    expect_equal(product(fixture, large, small.weight).values(), Values(tokens * 4, 16384));

    fixture.trying("activations at the top of fp32, ", tokens, " tokens");
    const Tensor huge = fixture.input(kFloat32, {tokens, 256}, [&] {
      Values values(tokens * 256, 0);
      for (int64_t token = 0; token < tokens; ++token) std::fill_n(&values[token * 256], 32, 3.4e38);
      return values;
    }());
    expect_within(product(fixture, huge, small.weight).values(), Values(tokens * 4, 1.7e38),
                  [](size_t) { return 1e36; });
  }
});

const Case kNan("quantized_matmul: a NaN stays in its row", [](Fixture& fixture) {
  for (const QuantTypeInfo& type : weight_types()) {
    const Matrix matrix = random_blocks(fixture, type, 18, 512);
    const Placed placed = place(fixture, matrix);
    for (const int64_t tokens : kBatches) {
      fixture.trying(type.name, ", ", tokens, " tokens");
      Values x(tokens * 512, 0);
      x[tokens / 2 * 512 + fixture.below(512)] = NAN;
      const Tensor input = fixture.input(fixture.pick(kFloatTypes), {tokens, 512}, x);
      expect_equal(product(fixture, input, placed.weight).values(), exact_product(matrix, x));
    }
  }
});

const Case kNoWorkspace("quantized_matmul: a GPU needs no workspace for 16 tokens", [](Fixture& fixture) {
  const Placed ones = place(fixture, unit_q8(4096, 256));
  const Tensor x = fixture.input(kFloat16, {16, 256}, Values(int64_t{16} * 256, 1));
  const Tensor out = fixture.output(kFloat16, {16, 4096});
  const Fixture::Op multiply = [&](const Context& context) { return quantized_matmul(context, out, x, ones.weight); };
  expect_ok(fixture.on_host() ? fixture.attempt(multiply) : multiply(fixture.context()));
  expect_equal(out.values(), Values(int64_t{16} * 4096, 256));
});

const Case kEmpty("quantized_matmul: empty tensors", [](Fixture& fixture) {
  expect_equal(product(fixture, fixture.output(kFloat32, {0, 128}), place(fixture, unit_q8(5, 128)).weight).values(),
               {});
  expect_equal(product(fixture, fixture.output(kFloat32, {2, 128}), place(fixture, unit_q8(0, 128)).weight).values(),
               {});
  for (const Layout layout : kLayouts) {
    fixture.trying("sums of no terms, ", name_of(layout));
    expect_equal(
        product(fixture, fixture.output(kFloat16, {2, 0}), place(fixture, unit_q8(21, 0)).weight, layout).values(),
        Values(42, 0));
  }
});

const Case kRefusals("quantized_matmul: bad arguments write nothing", [](Fixture& fixture) {
  const Placed weight = place(fixture, unit_q8(5, 64));
  const Tensor out = fixture.output(kFloat32, {2, 5});
  const auto refuses = [&](const Tensor& x, const Weight& matrix, std::string_view message) {
    expect_error(quantized_matmul(fixture.context(), out, x, matrix), StatusCode::kInvalidArgument, message);
    expect(out.untouched(), "out was written");
  };
  refuses(fixture.output(kFloat32, {2, 32}), weight.weight, "x must have rows of 64 values");
  refuses(fixture.output(kFloat32, {3, 64}), weight.weight, "out must have shape [3, 5], got [2, 5]");
  refuses(fixture.output(kFloat16, {2, 64}), weight.weight, "out must be float16, got float32");
  refuses(fixture.output(kFloat32, {2, 64}), {fixture.output(kUInt8, {68}), QuantType::kQ8_0},
          "must have 2 dimensions");
});

}  // namespace
}  // namespace ferrule::conformance
