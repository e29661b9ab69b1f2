// A fused product writes what the calls that it replaces write, with the same bits for block-quantised weights.
#include <deque>

#include "conformance/cases/weights.h"
#include "ferrule/attention.h"
#include "ferrule/elementwise.h"
#include "ferrule/moe.h"
#include "ferrule/norm.h"

namespace ferrule::conformance {
namespace {

using enum DType;

/// Some calls, each of which reads results of those before.
class Program {
 public:
  Program(Fixture& fixture, DType dtype) : fixture_(fixture), dtype_(dtype) {}

  const Tensor& input(const Dims& shape, DType dtype) {
    return inputs_.emplace_back(fixture_.input(dtype, shape, fixture_.normal(count_of(shape), dtype)));
  }
  const Tensor& input(const Dims& shape) { return input(shape, dtype_); }
  const Tensor& result(const Dims& shape, DType dtype) { return results_.emplace_back(fixture_.output(dtype, shape)); }
  const Tensor& result(const Dims& shape) { return result(shape, dtype_); }

  /// [experts, rows, width], or a matrix for 0 experts. Float weights have the activations' dtype.
  Weight weight(const QuantTypeInfo& type, int64_t rows, int64_t width, int64_t experts = 0) {
    const Dims shape = experts == 0 ? Dims{rows, width} : Dims{experts, rows, width};
    if (type.block_size == 1) {
      is_exact_ &= fixture_.context().backend.starts_with("cpu");
      const Tensor& values = inputs_.emplace_back(fixture_.input(
          dtype_, shape, fixture_.normal(count_of(shape), dtype_, 1 / std::sqrt(static_cast<double>(width)))));
      return {values, std::ranges::find(quant_types(), dtype_, &QuantTypeInfo::dtype)->type};
    }
    const Matrix matrix = random_blocks(fixture_, type, count_of(shape) / width, width);
    Dims byte_shape = shape;
    byte_shape[-1] = matrix.byte_shape()[-1];
    const Tensor& bytes = inputs_.emplace_back(fixture_.input(kUInt8, byte_shape, matrix.bytes));
    Weight plain{bytes, type.type};
    if (fixture_.below(4) == 0) return plain;
    const Weight packed{inputs_.emplace_back(fixture_.output(kUInt8, byte_shape)), type.type,
                        packed_layout(fixture_.context(), plain)};
    fixture_.run([&](const Context& context) { return pack(context, packed.data, packed.layout, plain); });
    return packed;
  }

  void add(Fixture::Op op) { ops_.push_back(std::move(op)); }

  /// Returns the names of the optimised ops.
  std::string check() {
    const Tensor workspace = fixture_.output(kUInt8, {1 << 20});
    Context context = fixture_.context();
    context.workspace = {static_cast<std::byte*>(workspace.view().data()), 1 << 20};
    clear();
    for (const Fixture::Op& op : ops_) expect_ok(op(context));
    std::vector<Values> expected;
    expected.reserve(results_.size());
    for (const Tensor& each : results_) expected.push_back(each.values());

    Recording recording;
    context.recording = &recording;
    for (const Fixture::Op& op : ops_) expect_ok(op(context));
    recording.optimize(context, {});
    for (int replay = 0; replay < 2; ++replay) {
      clear();
      expect_ok(recording.replay(fixture_.context()));
      for (size_t i = 0; i < expected.size(); ++i) {
        if (is_exact_) expect_equal(results_[i].values(), expected[i]);
        const double error = relative_error(results_[i].values(), expected[i]);
        expect(is_exact_ || error <= 2 * ulp(1, dtype_) + 1e-5, "result ", i, " is off by ", error);
      }
    }
    std::string names;
    for (size_t i = 0; i < recording.size(); ++i) names += text(i == 0 ? "" : " ", recording[i].name);
    return names;
  }

 private:
  void clear() const {
    for (const Tensor& each : results_) each.set(Values(each.view().element_count(), 0));
  }

  Fixture& fixture_;
  DType dtype_;
  bool is_exact_ = true;
  std::deque<Tensor> inputs_;
  std::deque<Tensor> results_;
  std::vector<Fixture::Op> ops_;
};

/// Of [tokens, N], from column `first` on.
TensorView columns(const TensorView& rows, int64_t first, const Dims& shape, const Dims& strides) {
  return {static_cast<uint8_t*>(rows.data()) + first * size_of(rows.dtype()), rows.dtype(), shape, strides,
          rows.device()};
}

void expect_names(const std::string& got, std::string_view expected) { expect(got == expected, "the ops are ", got); }

const Case kMlp("fused product: a norm, a gated activation and a residual, in every type", [](Fixture& fixture) {
  for (const QuantTypeInfo& type : weight_types()) {
    const int64_t unit = std::max<int64_t>(type.block_size, 32);
    const int64_t tokens = type.block_size == 1 ? 1 : fixture.pick(std::array{1, 1, 3});
    const int64_t width = unit * fixture.pick(std::array{1, 3, 5, 9});
    const int64_t inner = unit * 2;
    // Random scales would overflow fp16 in two products.
    const DType dtype = type.block_size == 1 ? type.dtype : fixture.pick(std::array{kFloat32, kBFloat16});
    const bool is_joined = fixture.below(2) == 0;
    const GluOptions options =
        fixture.pick(std::array<GluOptions, 3>{{{}, {Activation::kGeluTanh}, {Activation::kSilu, 1.7F, 2, 1}}});
    fixture.trying(type.name, " ", dtype, ", ", tokens, " by ", width, is_joined ? ", joined" : "");

    Program program(fixture, dtype);
    const TensorView x = program.input({tokens, width});
    const TensorView other = program.input({tokens, width});
    const TensorView gain = program.input({width}, fixture.pick(kFloatTypes));
    const TensorView total = program.result({tokens, width});
    const TensorView normed = program.result({tokens, width});
    program.add([=](const Context& in) { return add_rms_norm(in, normed, total, x, other, gain, {1e-5F, 1}); });
    const TensorView both = is_joined ? program.result({tokens, 2 * inner}) : x;
    const TensorView gate =
        is_joined ? columns(both, 0, {tokens, inner}, {2 * inner, 1}) : program.result({tokens, inner});
    const TensorView up =
        is_joined ? columns(both, inner, {tokens, inner}, {2 * inner, 1}) : program.result({tokens, inner});
    for (const TensorView& out : is_joined ? std::vector{both} : std::vector{up, gate}) {
      const Weight weight = program.weight(type, out.size(1), width);
      program.add([=](const Context& in) { return quantized_matmul(in, out, normed, weight); });
    }

    const TensorView gated = program.result({tokens, inner});
    program.add([=](const Context& in) { return glu(in, gated, gate, up, options); });
    const Weight down = program.weight(type, width, inner);
    const TensorView product = program.result({tokens, width});
    const TensorView out = program.result({tokens, width});
    program.add([=](const Context& in) { return quantized_matmul(in, product, gated, down); });
    program.add([=](const Context& in) { return multiply_add(in, out, total, {}, product); });
    expect_names(program.check(),
                 is_joined ? "add_rms_norm+quantized_matmul+glu quantized_matmul+multiply_add"
                           : "add_rms_norm+quantized_matmul+quantized_matmul+glu quantized_matmul+multiply_add");
  }
});

const Case kHeadNorms("fused RoPE: the norms of the heads of q, k and v", [](Fixture& fixture) {
  for (const auto& [size, rotated] : {std::pair<int64_t, int64_t>{128, 128}, {256, 64}, {64, 64}, {40, 20}}) {
    for (const DType dtype : kFloatTypes) {
      const int64_t tokens = 1 + fixture.below(5);
      const int64_t normed = 1 + fixture.below(3);
      fixture.trying(dtype, ", ", tokens, " tokens, ", rotated, " of ", size, ", ", normed, " norms");
      Program program(fixture, dtype);
      const TensorView joined = program.input({tokens, 9 * size});
      std::vector<TensorView> heads;
      std::string names;
      for (const auto& [first, count] : {std::pair<int64_t, int64_t>{0, 5}, {5, 2}, {7, 2}}) {
        const TensorView x = columns(joined, first * size, {1, tokens, count, size}, {0, 9 * size, size, 1});
        if (std::ssize(heads) >= normed) {
          heads.push_back(x);
          continue;
        }
        const TensorView out = heads.emplace_back(program.result(x.shape()));
        std::optional<TensorView> weight;
        if (first < 7) weight = program.input({size}, fixture.pick(kFloatTypes));
        program.add([=](const Context& in) { return rms_norm(in, out, x, weight, {1e-5F, weight ? 1.0F : 0.0F}); });
        names += "rms_norm+";
      }
      const Angles angles{program.input({1, tokens, rotated}), program.input({1, tokens, rotated})};
      const KeyValues cache{program.result({1, 2, 5, size}), program.result({1, 2, 5, size})};
      const Tensor slots = fixture.input(kInt32, {1, 5}, {3, -1, 0, 4, 1});
      const TensorView q = program.result(heads[0].shape());
      program.add([&](const Context& in) {
        return rope_write_cache(in, q, heads[0], heads[1], heads[2], angles, cache,
                                columns(slots, 0, {1, tokens}, {5, 1}));
      });
      const std::string fused = program.check();
      expect(fused == names + "rope_write_cache", "the ops became ", fused);
    }
  }
});

const Case kAttention(
    "fused product: q, k and v of two types, with biases, RoPE and the cache's write", [](Fixture& fixture) {
      using enum QuantType;
      for (const auto& [first, second] : {std::pair{kQ4_K, kQ6_K}, {kQ5_0, kQ8_0}, {kIQ2_XS, kQ4_K}, {kBF16, kBF16}}) {
        for (const auto& [size, rotated] : {std::pair<int64_t, int64_t>{64, 64}, {48, 48}, {128, 32}}) {
          const int64_t sequences = first == kBF16 ? 1 : 1 + fixture.below(2);
          const int64_t each = first == kBF16 ? 1 : 1 + fixture.below(2);
          const int64_t tokens = sequences * each;
          const int64_t width = first == kQ5_0 ? 1120 : 1280;
          const DType dtype = first == kBF16 ? kBFloat16 : fixture.pick(std::array{kFloat32, kBFloat16});
          fixture.trying(info_of(first)->name, " ", dtype, ", ", tokens, " tokens, ", rotated, " of ", size);

          Program program(fixture, dtype);
          const TensorView x = program.input({tokens, width});
          const TensorView normed = program.result({tokens, width});
          program.add([=](const Context& in) { return rms_norm(in, normed, x, std::nullopt); });
          const TensorView joined = program.result({tokens, 8 * size});
          const TensorView v = program.result({tokens, 2 * size});
          for (const auto& [out, type] : {std::pair{joined, first}, {v, second}}) {
            const Weight weight = program.weight(*info_of(type), out.size(1), width);
            program.add([=, out = out](const Context& in) { return quantized_matmul(in, out, normed, weight); });
          }
          const TensorView bias = program.input({2 * size});
          const TensorView k = program.result({tokens, 2 * size});
          program.add([=](const Context& in) {
            return multiply_add(in, k, columns(joined, joined.size(1) / 4 * 3, k.shape(), joined.strides()), {}, bias);
          });
          const auto heads = [=, size = size](const TensorView& rows, int64_t count) {
            return columns(rows, 0, {sequences, each, count, size}, {each * rows.size(1), rows.size(1), size, 1});
          };
          const Angles angles{program.input({sequences, each, rotated}, kFloat32),
                              program.input({sequences, each, rotated}, kFloat32)};
          const KeyValues cache{program.result({sequences, 2, 5, size}), program.result({sequences, 2, 5, size})};
          const TensorView q = program.result({sequences, each, 6, size});
          Values places{3, -1, 4, 0};
          places.resize(tokens);
          const Tensor slots = fixture.input(index_type(fixture), {sequences, each}, places);
          program.add([&](const Context& in) {
            return rope_write_cache(in, q, heads(joined, 6), heads(k, 2), heads(v, 2), angles, cache, slots);
          });
          expect_names(program.check(), "rms_norm+quantized_matmul+multiply_add+quantized_matmul+rope_write_cache");
        }
      }
    });

const Case kExperts("fused product: routing, and experts with biases", [](Fixture& fixture) {
  for (const QuantType type : {QuantType::kMXFP4, QuantType::kQ4_K, QuantType::kBF16}) {
    for (const bool routes : {true, false}) {
      fixture.trying(info_of(type)->name, routes ? ", routed" : ", with a negative id");
      constexpr int64_t kCount = 40;
      Program program(fixture, kBFloat16);
      const TensorView x = program.input({2, 256});
      const TensorView logits = program.input({2, kCount}, kFloat32);
      const Tensor given = fixture.input(kInt32, {2, 3}, {7, -1, 39, 0, 7, 1});
      const TensorView ids = routes ? program.result({2, 3}, index_type(fixture)) : given;
      if (routes) {
        const TensorView weights = program.result({2, 3});
        program.add([=](const Context& in) { return moe_route(in, weights, ids, logits); });
      }
      const std::array<TensorView, 3> outs{program.result({2, 3, 37}), program.result({2, 3, 37}),
                                           program.result({2, 3, 37})};
      for (const TensorView& out : {outs[0], outs[1]}) {
        const Weight weight = program.weight(*info_of(type), 37, 256, kCount);
        const TensorView bias = program.input({kCount, 37}, kFloat32);
        program.add([=](const Context& in) { return quantized_moe(in, out, x, weight, ids, bias); });
      }
      program.add([=](const Context& in) { return sigmoid_glu(in, outs[2], outs[0], outs[1]); });
      expect_names(program.check(), text(routes ? "moe_route+" : "", "quantized_moe+quantized_moe+sigmoid_glu"));
    }
  }
});

const Case kSiblings("fused product: parts of odd sizes, and wide tokens", [](Fixture& fixture) {
  for (const int64_t width : {32, 2080, 8192}) {
    fixture.trying("width ", width);
    Program program(fixture, fixture.pick(kFloatTypes));
    const TensorView x = program.input({1, width});
    const TensorView gain = program.input({width});
    const TensorView normed = program.result({1, width});
    program.add([=](const Context& in) { return rms_norm(in, normed, x, gain); });
    for (const auto& [type, rows] : {std::pair{QuantType::kQ8_0, 1}, {QuantType::kQ4_0, 301}, {QuantType::kQ5_1, 18}}) {
      const Weight weight = program.weight(*info_of(type), rows, width);
      const TensorView out = program.result({1, rows});
      program.add([=](const Context& in) { return quantized_matmul(in, out, normed, weight); });
    }
    const Weight last = program.weight(*info_of(QuantType::kQ8_0), 33, width);
    const TensorView product = program.result({1, 33});
    const TensorView out = program.result({1, 33});
    program.add([=](const Context& in) { return quantized_matmul(in, product, x, last); });
    program.add([=](const Context& in) { return activation(in, out, product, Activation::kTanh); });
    expect_names(program.check(),
                 "rms_norm+quantized_matmul+quantized_matmul+quantized_matmul quantized_matmul+activation");
  }
});

}  // namespace
}  // namespace ferrule::conformance
