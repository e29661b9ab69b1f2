#include "ferrule/moe.h"

#include <cmath>

#include "ops/check.h"
#include "ops/views.h"
#include "runtime/call.h"

namespace ferrule {
namespace {

void check_options(Check& check, const RouteOptions& options, int64_t experts, int64_t chosen) {
  if (const auto& bias = options.bias) {
    check.floats("bias", *bias).shape("bias", *bias, {experts});
    check.that(options.sigmoid, "bias must come with sigmoid scores, got softmax");
  }
  check.that(std::isfinite(options.scale), "scale must be finite, got ", options.scale);
  check.divides("groups", options.groups, experts);
  check.that(options.groups <= ExpertScoresArgs::kMaxGroups, "groups must be at most ", ExpertScoresArgs::kMaxGroups,
             ", got ", options.groups);
  if (!check) return;
  const int64_t least = ceil_div(chosen, experts / options.groups);
  check.that(options.top_groups >= least && options.top_groups <= options.groups, "top_groups must be from ", least,
             " to ", options.groups, ", got ", options.top_groups);
}

}  // namespace

Status moe_route(const Context& context, const TensorView& weights, const TensorView& ids, const TensorView& logits,
                 const RouteOptions& options) {
  Check check("moe_route");
  check.floats("logits", logits).has_rows("logits", logits);
  check.output("out[0]", weights).floating("out[0]", weights).has_rows("out[0]", weights);
  if (!check) return check.error();
  const int64_t experts = logits.size(-1);
  const int64_t chosen = weights.size(-1);
  check.that(experts <= INT32_MAX / 2, "logits must have at most ", INT32_MAX / 2, " experts, got ", experts);
  check.that(chosen >= 1 && chosen <= experts, "top_k must be from 1 to the ", experts, " experts, got ", chosen);
  check.shape("out[0]", weights, with_width(logits.shape(), chosen));
  check.output("out[1]", ids).indices("out[1]", ids).shape("out[1]", ids, weights.shape());
  check_options(check, options, experts, chosen);
  if (!check) return check.error();

  Call call(context, "moe_route", logits.device());
  if (logits.element_count() == 0) return call.run_nothing();
  const Rows rows = call.input(logits);
  TopExpertsArgs args{call.output(weights), call.output(ids), rows,         rows,
                      options.normalize,    options.sigmoid,  options.scale};
  if (options.bias || options.top_groups < options.groups) {
    const Rows bias = call.optional_input(options.bias);
    args.ranked = call.temporary(DType::kFloat32, rows.count, experts);
    call.run_first(ExpertScoresArgs{args.ranked, rows, bias, static_cast<int>(options.groups),
                                    static_cast<int>(options.top_groups)});
  }
  return call.run(args);
}

Status moe_combine(const Context& context, const TensorView& out, const TensorView& results,
                   const TensorView& weights) {
  Check check("moe_combine");
  check.floats("results", results).floats("weights", weights);
  check.that(results.rank() >= 2, "results must have at least 2 dimensions, got shape ", results.shape());
  if (!check) return check.error();
  const Dims pairs = without_width(results.shape());
  check.shape("weights", weights, pairs);
  check.output("out", out).dtype("out", out, {results.dtype()}).shape("out", out, with_width(pairs, results.size(-1)));
  if (!check) return check.error();

  Call call(context, "moe_combine", results.device());
  if (out.element_count() == 0) return call.run_nothing();
  if (results.element_count() == 0) return call.run(FillArgs{call.output(out).as_bytes(), 0});
  return call.run(CombineArgs{call.output(out), call.input(results), call.input(weights)});
}

}  // namespace ferrule
