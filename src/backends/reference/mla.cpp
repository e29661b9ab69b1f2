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

double index_score(const IndexerArgs& args, int64_t token, int key) {
  const PagedCache& cache = args.keys.cache;
  double score = 0;
  for (int head = 0; head < args.heads(); ++head) {
    double product = 0;
    for (int i = 0; i < cache.width; ++i)
      product += element(args.q, token * args.heads() + head, i) *
                 load_value(args.keys.row(args.sequence(token), key), cache.dtype, i);
    product *= scale_or_one(cache.scale);
    score += element(args.weights, token, head) * (product < 0 ? 0 : product);
  }
  return score;
}

}  // namespace

void run(const WriteCacheArgs& args, const Queue& /*queue*/) {
  check_indices(args);
  for (int64_t from = 0; from < args.tokens * args.heads; ++from) {
    const int64_t slot = args.slots[from / args.heads];
    for (int64_t i = 0; slot >= 0 && i < args.cache.width; ++i) {
      const auto value = static_cast<float>(i < args.latent.width ? element(args.latent, from, i)
                                                                  : element(args.k_rope, from, i - args.latent.width));
      uint8_t* row = args.cache.slot(slot) + from % args.heads * args.head_pitch;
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

void run(const SlotTableArgs& args, const Queue& /*queue*/) {
  check_indices(args);
  for (int64_t token = 0; token < args.table.count; ++token) make_slot_table(args, token);
}

void run(const IndexerArgs& args, const Queue& /*queue*/) {
  check_indices(args.keys);
  for (int64_t token = 0; token < args.out.count; ++token) {
    std::vector<std::pair<int64_t, int>> order;  // Sorts from the best key down.
    order.reserve(args.visible(token));
    for (int key = 0; key < args.visible(token); ++key)
      order.emplace_back(-int64_t{rank_of(static_cast<float>(index_score(args, token, key)))}, key);
    std::ranges::sort(order);
    order.resize(std::min<size_t>(order.size(), args.out.width));
    std::ranges::sort(order, {}, [](const auto& each) { return each.second; });
    for (int64_t place = 0; place < args.out.width; ++place)
      args.out.row<int32_t>(token)[place] = place < std::ssize(order) ? args.slot(token, order[place].second) : -1;
  }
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
