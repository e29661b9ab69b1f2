// dequantize, quantize, quantized_embedding and pack.
#include "conformance/cases/weights.h"

namespace ferrule::conformance {
namespace {

using enum DType;

Tensor dequantized(Fixture& fixture, const Weight& weight, DType dtype, const Dims& shape,
                   Layout layout = Layout::kDense) {
  Tensor out = fixture.output(dtype, shape, layout);
  fixture.run([&](const Context& context) { return dequantize(context, out, weight); });
  return out;
}

const Case kDequantize("dequantize: every type, dtype and layout", [](Fixture& fixture) {
  for (const QuantTypeInfo& type : weight_types()) {
    for (const int64_t blocks : {1, 3, 5, 33}) {
      const Matrix matrix = random_blocks(fixture, type, 5, blocks * type.block_size);
      for (const Layout layout : kLayouts) {
        const DType dtype = fixture.pick(kFloatTypes);
        fixture.trying(type.name, " width ", matrix.width, " ", name_of(layout), " to ", dtype);
        const Tensor out = dequantized(fixture, place(fixture, matrix, layout).weight, dtype, {5, matrix.width},
                                       fixture.pick(kLayouts));
        expect_equal(out.values(), rounded(matrix.values, dtype));
      }
    }
  }
});

const Case kEveryHalf("dequantize: every fp16 and bf16 value converts exactly", [](Fixture& fixture) {
  for (const QuantType type : {QuantType::kF16, QuantType::kBF16}) {
    Values values(1 << 16);
    for (size_t bits = 0; bits < values.size(); ++bits) values[bits] = decode(bits, info_of(type)->dtype);
    const Tensor weight = fixture.input(info_of(type)->dtype, {256, 256}, values);
    for (const DType dtype : kFloatTypes) {
      fixture.trying(info_of(type)->name, " to ", dtype);
      expect_equal(dequantized(fixture, {weight, type}, dtype, {256, 256}).values(), rounded(values, dtype));
    }
  }
});

const Case kQuantize("quantize: the reference's bytes, close to the values", [](Fixture& fixture) {
  for (const QuantTypeInfo& type : weight_types()) {
    if (!can_quantize(type.type)) continue;
    for (const Layout layout : kLayouts) {
      const DType dtype = fixture.pick(kFloatTypes);
      fixture.trying(type.name, " from ", dtype, " ", name_of(layout));
      Values values = fixture.normal(int64_t{7} * 768, dtype);
      std::fill_n(values.begin(), 256, 0);
      const Matrix expected = quantized(type, 7, 768, values);
      const Tensor input = fixture.input(dtype, {7, 768}, values, layout);
      const Tensor out = fixture.output(kUInt8, expected.byte_shape(), fixture.pick(kLayouts));
      fixture.run([&](const Context& context) { return quantize(context, out, input, type.type); });
      expect_equal(out.values(), expected.bytes);

      // Codes of b bits over about 5 deviations give an error of 5 / 2^b / sqrt(12).
      const int bits = std::min(8 * type.block_bytes / type.block_size -
                                    (type.type == QuantType::kQ4_1 || type.type == QuantType::kQ5_1 ? 1 : 0),
                                8);
      expect(relative_error(expected.values, values) < 1.6 / (1 << bits), "the error is ",
             relative_error(expected.values, values));
    }
  }
});

const Case kImportance("quantize: importance moves the error to other columns", [](Fixture& fixture) {
  constexpr int64_t kRows = 9;
  constexpr int64_t kWidth = 512;
  Values importance(kWidth);
  for (int64_t i = 0; i < kWidth; ++i) importance[i] = i < 32 ? 0 : (i % 5 == 0 ? 64 : 1);
  for (const QuantTypeInfo& type : weight_types()) {
    if (!can_quantize(type.type) || type.block_size == 1 || type.type == QuantType::kQ8_0) continue;
    fixture.trying(type.name);
    const Values values = fixture.normal(kRows * kWidth, kFloat32);
    const Matrix expected = quantized(type, kRows, kWidth, values, importance);
    const Tensor input = fixture.input(kFloat32, {kRows, kWidth}, values);
    const Tensor weights = fixture.input(kFloat32, {kWidth}, importance, fixture.pick(kLayouts));
    const Tensor out = fixture.output(kUInt8, expected.byte_shape());
    fixture.run([&](const Context& context) { return quantize(context, out, input, type.type, weights); });
    expect_equal(out.values(), expected.bytes);

    const auto weighted_error = [&](const Matrix& matrix) {
      double sum = 0;
      for (size_t i = 0; i < values.size(); ++i)
        sum += importance[i % kWidth] * std::pow(matrix.values[i] - values[i], 2);
      return sum;
    };
    const double ratio = weighted_error(expected) / weighted_error(quantized(type, kRows, kWidth, values));
    expect(ratio < 0.8, "the weighted error is ", ratio, " of that without importance");
  }
});

Status embed(Fixture& fixture, const Tensor& out, const Tensor& ids, const Weight& weight) {
  return fixture.attempt([&](const Context& context) { return quantized_embedding(context, out, ids, weight); });
}

Values rows_at(const Matrix& matrix, const Values& ids) {
  Values rows;
  for (const double id : ids) {
    const bool exists = id >= 0 && id < static_cast<double>(matrix.rows);
    for (int64_t i = 0; i < matrix.width; ++i) {
      rows.push_back(exists ? matrix.values[static_cast<int64_t>(id) * matrix.width + i] : NAN);
    }
  }
  return rows;
}

const Case kEmbedding("quantized_embedding: every type, plain and packed", [](Fixture& fixture) {
  for (const QuantTypeInfo& type : weight_types()) {
    const Matrix matrix = random_blocks(fixture, type, 37, 5 * type.block_size);
    const Placed plain = place(fixture, matrix);
    const Values ids = {36, 0, 17, 17, 31, 32};
    for (const Placed& table : {plain, packed(fixture, plain)}) {
      for (const Layout layout : kLayouts) {
        fixture.trying(type.name, " ", name_of(layout));
        const DType dtype = fixture.pick(kFloatTypes);
        const Tensor out = fixture.output(dtype, {2, 3, matrix.width}, layout);
        expect_ok(embed(fixture, out, fixture.input(fixture.pick(std::array{kInt32, kInt64}), {2, 3}, ids, layout),
                        table.weight));
        expect_equal(out.values(), rounded(rows_at(matrix, ids), dtype));
      }
    }
  }
});

const Case kBadIds("quantized_embedding: ids outside the table", [](Fixture& fixture) {
  for (const QuantType type : {QuantType::kQ8_0, QuantType::kF16}) {
    const Matrix matrix = random_blocks(fixture, *info_of(type), 4, 64);
    const Placed table = place(fixture, matrix);
    for (const double bad : {4.0, -1.0, 0x1p32}) {
      fixture.trying(info_of(type)->name, " id ", bad);
      const Tensor out = fixture.output(kFloat32, {3, 64});
      const Status status = embed(fixture, out, fixture.input(kInt64, {3}, {1, bad, 3}), table.weight);
      if (fixture.on_host()) {
        expect_error(status, StatusCode::kFailed, "quantized_embedding: ids must be in [0, 4)");
        expect(out.untouched(), "out was written");
      } else {
        expect_ok(status);
        expect(!out.untouched(), "out was not written");
        expect_equal(out.values(), rows_at(matrix, {1, bad, 3}));
      }
    }
  }
});

const Case kPack("pack: the same values, and the same bytes back", [](Fixture& fixture) {
  for (const QuantTypeInfo& type : weight_types()) {
    for (const int64_t rows : {1, 15, 16, 17, 48}) {
      fixture.trying(type.name, " 3 matrices of ", rows, " rows");
      const Matrix matrix = random_blocks(fixture, type, 3 * rows, 3 * type.block_size);
      const Dims shape{3, rows, matrix.byte_shape()[1]};
      const Tensor bytes = fixture.input(kUInt8, shape, matrix.bytes, fixture.pick(kLayouts));
      const Placed fast = packed(fixture, {bytes, {bytes, type.type}});
      expect_equal(dequantized(fixture, fast.weight, kFloat32, {3, rows, matrix.width}).values(), matrix.values);
      const Tensor back = fixture.output(kUInt8, shape, fixture.pick(kLayouts));
      fixture.run([&](const Context& context) { return pack(context, back, WeightLayout::kGguf, fast.weight); });
      expect_equal(back.values(), matrix.bytes);
    }
  }
});

const Case kEmpty("dequantize: empty tensors", [](Fixture& fixture) {
  const Tensor none = fixture.output(kUInt8, {0, 34});
  const Tensor floats = dequantized(fixture, {none, QuantType::kQ8_0}, kFloat32, {0, 32});
  fixture.run([&](const Context& context) { return quantize(context, none, floats, QuantType::kQ8_0); });
  const Tensor table = fixture.output(kUInt8, {4, 34});
  expect_ok(embed(fixture, floats, fixture.output(kInt64, {0}), {table, QuantType::kQ8_0}));
  expect(none.untouched() && floats.untouched(), "something was written");
});

const Case kRefusals("dequantize: bad arguments write nothing", [](Fixture& fixture) {
  const Tensor out = fixture.output(kFloat32, {2, 32});
  const Tensor bytes = fixture.output(kUInt8, {2, 34});
  const auto refuses = [&](const Status& status, std::string_view message) {
    expect_error(status, StatusCode::kInvalidArgument, message);
    expect(out.untouched() && bytes.untouched(), "an output was written");
  };
  const Context context = fixture.context();
  refuses(dequantize(context, out, {bytes, QuantType::kQ4_0}), "whole Q4_0 blocks (18 bytes each), got rows of 34");
  refuses(dequantize(context, out, {bytes, QuantType::kI32}), "dequantize: qtype must be one of");
  refuses(dequantize(context, out, {out, QuantType::kQ8_0}), "weight must be uint8, got float32");
  refuses(quantize(context, bytes, out, QuantType::kQ6_K), "whole Q6_K blocks (256 values each), got rows of 32");
  refuses(quantize(context, bytes, out, QuantType::kQ4_0), "out must have shape [2, 18], got [2, 34]");
  refuses(quantize(context, bytes, out, QuantType::kIQ2_XXS), "got IQ2_XXS");
  refuses(quantize(context, bytes, out, QuantType::kQ8_0, out), "importance must have shape [32], got [2, 32]");
  refuses(quantized_embedding(context, out, out, {bytes, QuantType::kQ8_0}), "ids must be int32 or int64");
});

}  // namespace
}  // namespace ferrule::conformance
