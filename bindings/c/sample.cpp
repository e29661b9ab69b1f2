#include "ferrule/sample.h"

#include "boundary.h"

using namespace ferrule;
using namespace ferrule::c;

namespace {

SampleOptions sample_options(const ferrule_sample_options* options) {
  if (options == nullptr) return {};
  const auto& [seen, repetition_penalty, temperature, top_k, top_p, min_p] = *options;
  return {FERRULE_OPTIONAL(seen),
          unless_zero(repetition_penalty).value_or(1),
          unless_zero(temperature).value_or(1),
          top_k,
          unless_zero(top_p).value_or(1),
          min_p};
}

}  // namespace

ferrule_status ferrule_sample(const ferrule_context* context, const ferrule_tensor* tokens,
                              const ferrule_tensor* logits, const ferrule_tensor* seeds,
                              const ferrule_sample_options* options) {
  return run_op("sample", context, [&](const Context& in) {
    return sample(in, FERRULE_VIEW(tokens), FERRULE_VIEW(logits), FERRULE_OPTIONAL(seeds), sample_options(options));
  });
}
