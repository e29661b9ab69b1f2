#include <algorithm>
#include <cmath>
#include <vector>

#include "backends/reference/kernels.h"
#include "kernel/mla_host.h"

namespace ferrule::reference {
namespace {

template <class Args>
void attend(const Args& args, const QueryBlock& block, double scale) {
  for (int index = 0; index < block.rows; ++index) {
    const int64_t row = block.row(index);
    std::vector<double> weights(std::max(block.end_of(index), 0));
    double largest = -INFINITY;
    for (int key = 0; key < block.end_of(index); ++key) {
      for (int64_t i = 0; i < args.q.width; ++i)
        weights[key] += scale * load_value(args.q.row(row), args.q.dtype, i) *
                        load_value(args.key(block, key), args.key_dtype(), i);
      largest = std::max(largest, weights[key]);
    }
    double total = 0;
    for (double& weight : weights) total += weight = std::exp(weight - largest);
    for (int64_t i = 0; i < args.out.width; ++i) {
      double sum = 0;
      for (int key = 0; key < block.end_of(index); ++key)
        sum += weights[key] / total * args.value_scale() * load_value(args.value(block, key), args.key_dtype(), i);
      set_element(args.out, row, i, sum);
    }
    set_element(args.lse, row, 0, largest + std::log(total));
  }
}

}  // namespace

void run(const WriteCacheArgs& args, const Queue& /*queue*/) {
  check_indices(args);
  for (int64_t token = 0; token < args.tokens; ++token) {
    for (int64_t i = 0; args.slots[token] >= 0 && i < args.cache.width; ++i) {
      const auto value = static_cast<float>(i < args.latent.width ? element(args.latent, token, i)
                                                                  : element(args.k_rope, token, i - args.latent.width));
      uint8_t* row = args.cache.slot(args.slots[token]);
      if (args.cache.scale != nullptr) {
        row[i] = fp8_code(value / *args.cache.scale);
      } else {
        store_float(row, args.cache.dtype, i, value);
      }
    }
  }
}

void run(const GatherCacheArgs& args, const Queue& /*queue*/) {
  check_indices(args);
  const PagedKeys& keys = args.keys;
  int64_t row = 0;
  for (int64_t sequence = 0; sequence < keys.sequences; ++sequence) {
    for (int key = 0; key < keys.length(sequence); ++key, ++row) {
      for (int64_t i = 0; i < args.out.width; ++i)
        set_element(args.out, row, i,
                    load_value(keys.row(sequence, key), keys.cache.dtype, i) * scale_or_one(keys.cache.scale));
    }
  }
  for (; row < args.out.count; ++row) memset(args.out.row(row), 0, args.out.row_bytes());
}

void run(const PlanArgs& args, const Queue& queue) { make_plan(args, queue); }

void run(const MlaDecodeArgs& args, const Queue& /*queue*/) {
  check_indices(args.keys);
  for (int64_t sequence = 0; sequence < args.keys.sequences; ++sequence)
    attend(args, args.block(sequence, 0, args.sequence_rows()),
           double{args.scale} * scale_or_one(args.q_scale) * args.value_scale());
}

void run(const MlaPrefillArgs& args, const Queue& /*queue*/) {
  check_indices(args);
  for (int64_t sequence = 0; sequence <= args.queries.count; ++sequence) {
    for (int head = 0; head < args.heads; ++head)
      attend(args, args.block(sequence, head, 0, args.queries.tokens), args.scale);
  }
}

void run(const MergeArgs& args, const Queue& /*queue*/) {
  for (int64_t row = 0; row < args.result.lse.count; ++row) {
    const double lses[] = {args.parts[0].lse_of(row), args.parts[1].lse_of(row)};
    const double base = score_base(static_cast<float>(std::fmax(lses[0], lses[1])));
    const double lse = base + std::log(std::exp(lses[0] - base) + std::exp(lses[1] - base));
    for (int64_t i = 0; i < args.result.out.width; ++i) {
      double sum = 0;
      for (int part = 0; part < 2; ++part)
        sum += std::isinf(lses[part]) ? 0 : std::exp(lses[part] - lse) * element(args.parts[part].out, row, i);
      set_element(args.result.out, row, i, sum);
    }
    set_element(args.result.lse, row, 0, lse);
  }
}

}  // namespace ferrule::reference
