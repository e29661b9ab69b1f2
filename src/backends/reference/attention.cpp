#include <algorithm>
#include <cmath>
#include <vector>

#include "backends/reference/kernels.h"
#include "kernel/attention_host.h"

namespace ferrule::reference {
namespace {

void attend(const HostAttention& args) {
  for (int64_t row = 0; row < args.q.count; ++row) {
    const int64_t key_head = row / args.group % args.key_heads;
    const int64_t token = row / args.group / args.key_heads;
    const CacheHead cache(args, token, key_head);
    std::vector<std::pair<int, double>> scores;
    double largest = -INFINITY;
    for (int key = args.visible(token).begin; key < args.visible(token).end; ++key) {
      if (args.mask.exists() && args.mask.row(token)[key] == 0) continue;
      double score = 0;
      for (int64_t i = 0; i < args.q.width; ++i)
        score += element(args.q, row, i) * load_value(cache[key].key, args.keys.dtype, i);
      score *= args.scale;
      if (args.softcap > 0) score = args.softcap * std::tanh(score / args.softcap);
      scores.emplace_back(key, score);
      largest = std::max(largest, score);
    }
    double total = args.sinks.exists() ? std::exp(args.sink(row) - largest) : 0;
    for (auto& [slot, score] : scores) total += score = std::exp(score - largest);
    for (int64_t i = 0; i < args.q.width; ++i) {
      double sum = 0;
      for (const auto& [slot, weight] : scores)
        sum += weight / total * args.value_scale * load_value(cache[slot].value, args.values.dtype, i);
      set_element(args.out, row, i, sum);
    }
  }
}

}  // namespace

void run(const RopeArgs& args, const Queue& /*queue*/) {
  check_slots(args);
  for (int64_t token = 0; token < args.cos.count; ++token) {
    for (int64_t index = 0; index < args.token_heads(); ++index) {
      const RopeArgs::Head head = args.head(token, index);
      if (head.to == nullptr) continue;
      std::vector<double> x(args.q.width);
      for (int64_t i = 0; i < args.q.width; ++i) x[i] = load_float(head.from, args.q.dtype, i);
      const int64_t half = head.rotated / 2;
      const auto place = [&](int64_t i, bool is_adjacent) { return is_adjacent ? i % half * 2 + i / half : i; };
      const auto at = [&](int64_t i) { return x[place(i, args.reads_adjacent)]; };
      for (int64_t i = 0; i < head.rotated; ++i) {
        const double value = at(i) * element(args.cos, token, i) +
                             (i < half ? -at(i + half) : at(i - half)) * element(args.sin, token, i);
        store_float(head.to, args.q.dtype, place(i, args.writes_adjacent), static_cast<float>(value));
      }
      for (int64_t i = head.rotated; i < args.q.width; ++i)
        store_float(head.to, args.q.dtype, i, static_cast<float>(x[i]));
    }
  }
}

void run(const CosSinArgs& args, const Queue& /*queue*/) {
  const int64_t half = args.inv_freq.width;
  check_ids(args.axes, half, args.axis_count, "axes");
  for (int64_t token = 0; token < args.cos.count; ++token) {
    for (int64_t i = 0; i < args.cos.width; ++i) {
      const double angle = args.position(token, i % half) * static_cast<float>(element(args.inv_freq, 0, i % half));
      set_element(args.cos, token, i, std::cos(angle) * args.scale);
      set_element(args.sin, token, i, std::sin(angle) * args.scale);
    }
  }
}

void run(const AttentionArgs& args, const Queue& /*queue*/) { attend(HostAttention::checked(args)); }

void run(const PagedAttentionArgs& args, const Queue& /*queue*/) { attend(HostAttention::checked(args)); }

}  // namespace ferrule::reference
