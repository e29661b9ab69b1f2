#include <algorithm>
#include <map>
#include <vector>

#include "backends/reference/kernels.h"
#include "formats/all.h"
#include "formats/scalar_block.h"
#include "kernel/host.h"

namespace ferrule::reference {
namespace {

using formats::kSliceSize;

std::vector<float> float_row(const void* data, DType dtype, int64_t width) {
  std::vector<float> values(width);
  for (int64_t i = 0; i < width; ++i) values[i] = load_float(data, dtype, i);
  return values;
}

std::vector<float> weight_row(const WeightRows& weight, int64_t row) {
  const uint8_t* bytes = weight.bytes.row(row);
  if (formats::is_float_type(weight.type)) return float_row(bytes, formats::float_dtype(weight.type), weight.width);
  return formats::visit_format(weight.type, [&]<class Format>(Format) {
    std::vector<float> values(weight.width);
    for (int64_t slice = 0; slice < weight.width / kSliceSize; ++slice) {
      const formats::ScalarBlock block{{}, bytes + slice / Format::kSlices * Format::kBlockBytes};
      const auto dequantized = formats::dequantize_slice<Format>(block, static_cast<int>(slice % Format::kSlices));
      std::ranges::copy(dequantized.items, &values[slice * kSliceSize]);
    }
    return values;
  });
}

}  // namespace

void run(const DequantizeArgs& args, const Queue& /*queue*/) {
  check_ids(args.ids, args.out.count, args.weight.bytes.count);
  for (int64_t row = 0; row < args.out.count; ++row) {
    const std::vector<float> values = weight_row(args.weight, args.ids[row]);
    for (int64_t i = 0; i < args.out.width; ++i) store_float(args.out.row(row), args.out.dtype, i, values[i]);
  }
}

void run(const QuantizeArgs& args, const Queue& /*queue*/) {
  for (int64_t row = 0; row < args.values.count; ++row) {
    const std::vector<float> values = float_row(args.values.row(row), args.values.dtype, args.values.width);
    formats::visit_format(args.type, [&]<class Format>(Format) {
      if constexpr (Format::kCanQuantize) {
        for (int64_t block = 0; block < args.values.width / Format::kBlockSize; ++block) {
          const int64_t first = block * Format::kBlockSize;
          Format::quantize_block(&values[first], formats::importance_from(args.importance, first),
                                 args.out.row(row) + block * Format::kBlockBytes);
        }
      }
      return true;
    });
  }
}

void run(const MatmulArgs& args, const Queue& /*queue*/) {
  check_expert_ids(args);
  std::map<int64_t, std::vector<int64_t>> pairs_of;
  for (int64_t pair = 0; pair < args.out.count; ++pair)
    pairs_of[args.has_experts ? args.expert_ids[pair] : 0].push_back(pair);
  for (const auto& [expert, pairs] : pairs_of) {
    for (int64_t row = 0; row < args.out.width; ++row) {
      const std::vector<float> weights = expert < 0 ? std::vector<float>{} : weight_row(args.matrix(expert), row);
      for (const int64_t pair : pairs) {
        const uint8_t* x = args.x.row(pair / args.pairs_per_token);
        double sum = 0;
        for (size_t i = 0; i < weights.size(); ++i) sum += double{weights[i]} * load_float(x, args.x.dtype, i);
        store_float(args.out.row(pair), args.out.dtype, row, static_cast<float>(sum));
      }
    }
  }
}

void run(const RepackArgs& args, const Queue& /*queue*/) {
  for (int64_t row = 0; row < args.out.count; ++row) {
    memmove(args.out.row(row), args.weight.bytes.row(row), args.out.width);
  }
}

}  // namespace ferrule::reference
