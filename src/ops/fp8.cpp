#include "ferrule/fp8.h"

#include "ops/norm_call.h"
#include "ops/views.h"

namespace ferrule {
namespace {

void check_given_scale(Check& check, const TensorView& scale, const Dims& shape) {
  check.tensor("scale", scale).dtype("scale", scale, {DType::kFloat32});
  if (!check || scale.element_count() == 1) return;
  const int64_t spans = scale.rank() > 0 ? scale.size(-1) : 1;
  const bool divides = spans > 0 ? shape[-1] % spans == 0 : shape[-1] == 0;
  check.that(scale.shape() == with_width(shape, spans) && divides, "scale must have shape [1], or ",
             with_width(shape, 1), " with a last size that divides ", shape[-1], ", got ", scale.shape());
}

void check_bound(Check& check, const Fp8Options& options) {
  if (const auto* stored = std::get_if<TensorView>(&options.scale_ub)) {
    check.floats("scale_ub", *stored);
    check.that(stored->element_count() == 1, "scale_ub must have one element, got shape ", stored->shape());
  } else {
    check.that(std::get<float>(options.scale_ub) >= 0, "scale_ub must be at least 0, got ",
               std::get<float>(options.scale_ub));
  }
}

/// For values of that shape.
void check_fp8(Check& check, const TensorView& q, const TensorView& scale, const Dims& shape,
               const Fp8Options& options) {
  if (!check) return;
  check.that(options.per <= ScalePer::kGiven, "per must be tensor (0), token (1), group (2) or given (3), got ",
             static_cast<int>(options.per));
  if (options.per == ScalePer::kGroup) check.divides("group_size", options.group_size, shape[-1]);
  check_bound(check, options);
  check.output("out[0]", q).dtype("out[0]", q, {DType::kFloat8E4M3}).shape("out[0]", q, shape);
  if (!check) return;
  if (options.per == ScalePer::kGiven) return check_given_scale(check, scale, shape);
  const int64_t spans = options.per == ScalePer::kGroup ? shape[-1] / options.group_size : 1;
  check.output("out[1]", scale).dtype("out[1]", scale, {DType::kFloat32});
  check.shape("out[1]", scale, options.per == ScalePer::kTensor ? Dims{1} : with_width(shape, spans));
}

Fp8Scales scales_of(Call& call, const TensorView& scale, const Rows& codes, const Fp8Options& options) {
  const bool given = options.per == ScalePer::kGiven;
  Fp8Scales scales{};
  if (scale.element_count() == 1) {
    given ? call.reads(scale) : call.writes(scale);
    scales.values = Rows::repeated(scale.data(), DType::kFloat32, codes.count, 1);
  } else {
    scales.values = given ? call.input(scale) : call.output(scale);
  }
  scales.span = codes.width / scales.values.width;
  const bool is_shared = options.per == ScalePer::kTensor && codes.count > 1;
  scales.step = given ? ScaleStep::kRead : (is_shared ? ScaleStep::kRaise : ScaleStep::kWrite);
  if (const auto* stored = std::get_if<TensorView>(&options.scale_ub)) {
    scales.stored_bound = call.contiguous_input(*stored);
    scales.bound_dtype = stored->dtype();
  } else {
    scales.bound = std::get<float>(options.scale_ub);
  }
  return scales;
}

FillArgs least_scales(const Rows& scales) { return {scales.as_bytes(), __builtin_bit_cast(uint32_t, kLeastFp8Scale)}; }

Status run_without_values(Call& call, const TensorView& scale, const Fp8Options& options) {
  if (options.per == ScalePer::kGiven || scale.element_count() == 0) return call.run_nothing();
  return call.run(least_scales(call.output(scale)));
}

/// One scale for several rows takes a pass of its own. `args` is left as the pass that makes the codes.
template <class Args>
bool measure_first(Call& call, Args& args) {
  if (args.scales.step != ScaleStep::kRaise) return false;
  call.run_first(least_scales(Rows::dense(args.scales.values.data, DType::kFloat32, 1, 1)));
  call.run_first(args);
  args.scales.step = ScaleStep::kRead;
  return true;
}

Status run_norm(Call& call, const NormArgs& norm, const TensorView& scale, const Fp8Options& options) {
  NormFp8Args args{norm, scales_of(call, scale, norm.out, options)};
  if (measure_first(call, args) && norm.residual.exists()) {
    args.norm.x = norm.total;
    args.norm.residual = args.norm.total = {};
  }
  return call.run(args);
}

}  // namespace

Status quantize_fp8(const Context& context, const TensorView& q, const TensorView& scale, const TensorView& x,
                    const Fp8Options& options) {
  Check check("quantize_fp8");
  check.floats("x", x).has_rows("x", x);
  check_fp8(check, q, scale, x.shape(), options);
  if (!check) return check.error();

  Call call(context, "quantize_fp8", x.device());
  if (x.element_count() == 0) return run_without_values(call, scale, options);
  // Groups have nothing to do with each other, so each is a row.
  const int64_t groups = scale.element_count() == 1 ? 1 : scale.size(-1);
  const Rows codes = call.output(in_groups(q, groups));
  Fp8Args args{codes, call.input(in_groups(x, groups)), scales_of(call, in_groups(scale, groups), codes, options)};
  measure_first(call, args);
  return call.run(args);
}

Status rms_norm_fp8(const Context& context, const TensorView& q, const TensorView& scale, const TensorView& x,
                    const std::optional<TensorView>& gate, const std::optional<TensorView>& weight,
                    const NormOptions& norm_options, const Fp8Options& options) {
  Check check = check_norm("rms_norm_fp8", x, weight, norm_options);
  check_gate(check, gate, x);
  check_fp8(check, q, scale, x.shape(), options);
  if (!check) return check.error();

  Call call(context, "rms_norm_fp8", x.device());
  if (x.element_count() == 0) return run_without_values(call, scale, options);
  NormArgs norm = norm_args(call, q, x, weight, norm_options);
  if (gate) norm.gate = call.input(*gate);
  return run_norm(call, norm, scale, options);
}

Status add_rms_norm_fp8_(const Context& context, const TensorView& q, const TensorView& scale, const TensorView& x,
                         const TensorView& residual, const std::optional<TensorView>& weight,
                         const NormOptions& norm_options, const Fp8Options& options) {
  Check check = check_norm("add_rms_norm_fp8_", x, weight, norm_options);
  check.output("residual", residual).like("residual", residual, x);
  check_fp8(check, q, scale, x.shape(), options);
  if (!check) return check.error();

  Call call(context, "add_rms_norm_fp8_", x.device());
  if (x.element_count() == 0) return run_without_values(call, scale, options);
  NormArgs norm = norm_args(call, q, x, weight, norm_options);
  norm.residual = call.input(residual);
  norm.total = call.output(residual);
  return run_norm(call, norm, scale, options);
}

Status concat_quantize_fp8(const Context& context, const TensorView& q, const TensorView& q_nope,
                           const TensorView& q_rope, const TensorView& scale) {
  Check check("concat_quantize_fp8");
  check.floats("q_nope", q_nope).has_rows("q_nope", q_nope);
  check.tensor("q_rope", q_rope).dtype("q_rope", q_rope, {q_nope.dtype()}).has_rows("q_rope", q_rope);
  if (!check) return check.error();
  const Dims shape = with_width(q_nope.shape(), q_nope.size(-1) + q_rope.size(-1));
  check.shape("q_rope", q_rope, with_width(shape, q_rope.size(-1)));
  check.output("out", q).dtype("out", q, {DType::kFloat8E4M3}).shape("out", q, shape);
  check_given_scale(check, scale, shape);
  if (!check) return check.error();

  Call call(context, "concat_quantize_fp8", q.device());
  if (q.element_count() == 0) return call.run_nothing();
  const Rows codes = call.output(q);
  Fp8Args args{codes, call.input(q_nope.size(-1) > 0 ? q_nope : q_rope),
               scales_of(call, scale, codes, {.per = ScalePer::kGiven})};
  if (args.x.width < codes.width) args.tail = call.input(q_rope);
  return call.run(args);
}

}  // namespace ferrule
