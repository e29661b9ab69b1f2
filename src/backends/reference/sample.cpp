#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "backends/reference/kernels.h"
#include "kernel/host.h"
#include "kernel/sampling.h"

namespace ferrule::reference {
namespace {

/// By a sort, as Transformers filters.
double least_kept(const SampleArgs& args, std::vector<double> exponents) {
  std::ranges::sort(exponents, std::greater{});
  if (args.top_k > 0) {
    const double last = exponents[static_cast<size_t>(args.top_k) - 1];
    std::erase_if(exponents, [&](double exponent) { return exponent < last; });
  }
  double total = 0;
  for (const double exponent : exponents) total += std::exp2(exponent);
  size_t kept = args.top_p < 1 ? 1 : exponents.size();
  for (double above = 1; kept < exponents.size() && above < args.top_p * total;) above += std::exp2(exponents[kept++]);
  return max_of<double>(exponents[kept - 1], args.min_exponent);
}

int64_t token_of(const SampleArgs& args, int64_t row) {
  std::vector<double> scores(args.logits.width);
  for (int64_t i = 0; i < args.logits.width; ++i) {
    const auto logit = static_cast<float>(element(args.logits, row, i));
    scores[i] = args.seen.exists() && args.seen.row(row)[i] != 0 ? args.penalized(logit) : logit;
    if (std::isnan(scores[i])) return kNoToken;
  }
  const double best = std::ranges::max(scores);
  if (std::isinf(best)) return kNoToken;
  if (args.is_random) {
    for (double& score : scores) score = (score - best) * args.scale;
    const double floor = least_kept(args, scores);
    const Noise noise(args.seeds[row]);
    for (uint32_t i = 0; i < scores.size(); ++i)
      scores[i] = scores[i] < floor ? -1 : std::exp2(scores[i]) / -std::log1p(-(noise.bits(i) * double{Noise::kUnit}));
  }
  return std::ranges::max_element(scores) - scores.begin();
}

}  // namespace

void run(const SampleArgs& args, const Queue& /*queue*/) {
  for (int64_t row = 0; row < args.logits.count; ++row) *args.tokens.row<int64_t>(row) = token_of(args, row);
}

void run(const AppendTokensArgs& args, const Queue& queue) { append_on_host(args, queue); }

}  // namespace ferrule::reference
