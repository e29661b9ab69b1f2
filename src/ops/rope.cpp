#include <cmath>

#include "ops/key_values.h"
#include "ops/views.h"
#include "runtime/call.h"

namespace ferrule {
namespace {

Check check_rope(const char* op, const TensorView& q, const TensorView& k, const Angles& angles) {
  Check check(op);
  check.floats("q", q, 4);
  check.floats("k", k, 4);
  check.floats("cos", angles.cos).has_rows("cos", angles.cos);
  check.tensor("sin", angles.sin).like("sin", angles.sin, angles.cos);
  if (!check) return check;
  check.dtype("k", k, {q.dtype()}).shape("k", k, {q.size(0), q.size(1), k.size(2), q.size(3)});
  const int64_t rotated = angles.cos.size(-1);
  check.that(rotated > 0 && rotated % 2 == 0 && rotated <= q.size(3), "cos must have rows of an even size from 2 to ",
             q.size(3), ", got ", rotated);
  check.that(angles.pairs <= RopePairs::kAdjacentToHalves, "pairs must be one of RopePairs, got ",
             static_cast<int>(angles.pairs));
  check.broadcasts("cos", angles.cos, {q.size(0), q.size(1), rotated});
  return check;
}

Rows rope_input(Call& call, const TensorView& x, const TensorView& out, const Angles& angles) {
  return call.input(x, {.copied = angles.pairs == RopePairs::kAdjacentToHalves && x.data() == out.data()});
}

RopeArgs rope_args(Call& call, const TensorView& q_out, const TensorView& k_out, const TensorView& q,
                   const TensorView& k, const Angles& angles) {
  const Dims shape{q.size(0), q.size(1), angles.cos.size(-1)};
  return {call.output(q_out),
          rope_input(call, q, q_out, angles),
          {},
          rope_input(call, k, k_out, angles),
          call.input(broadcast(angles.cos, shape)),
          call.input(broadcast(angles.sin, shape)),
          q.size(2),
          k.size(2),
          q.size(1),
          angles.pairs != RopePairs::kHalves,
          angles.pairs == RopePairs::kAdjacent};
}

}  // namespace

Status rope(const Context& context, const TensorView& q_out, const TensorView& k_out, const TensorView& q,
            const TensorView& k, const Angles& angles) {
  Check check = check_rope("rope", q, k, angles);
  check.output("out[0]", q_out).like("out[0]", q_out, q).output("out[1]", k_out).like("out[1]", k_out, k);
  if (!check) return check.error();

  Call call(context, "rope", q.device());
  if (q.element_count() + k.element_count() == 0) return call.run_nothing();
  RopeArgs args = rope_args(call, q_out, k_out, q, k, angles);
  args.k_out = call.output(k_out);
  return call.run(args);
}

Status rope_write_cache(const Context& context, const TensorView& q_out, const TensorView& q, const TensorView& k,
                        const TensorView& v, const Angles& angles, const KeyValues& cache, const TensorView& slots) {
  Check check = check_rope("rope_write_cache", q, k, angles);
  check.tensor("v", v).like("v", v, k).output("out", q_out).like("out", q_out, q);
  check_cache(check, cache, q);
  if (!check) return check.error();
  check.output("key_cache", cache.keys).output("value_cache", cache.values);
  check.shape("key_cache", cache.keys, {k.size(0), k.size(2), cache.keys.size(2), k.size(3)});
  check.indices("slots", slots).shape("slots", slots, {q.size(0), q.size(1)});
  if (!check) return check.error();

  Call call(context, "rope_write_cache", q.device());
  if (q.element_count() + k.element_count() == 0) return call.run_nothing();
  RopeArgs args = rope_args(call, q_out, cache.keys, q, k, angles);
  args.v = call.input(v);
  args.slots = call.indices(slots);
  args.capacity = cache.keys.size(2);
  if (cache.keys.element_count() > 0) {
    args.k_out = call.updated(cache.keys);
    args.v_out = call.updated(cache.values);
  }
  return call.run(args);
}

Status rope_cos_sin(const Context& context, const TensorView& cos, const TensorView& sin, const TensorView& positions,
                    const TensorView& inv_freq, const CosSinOptions& options) {
  const auto& axes = options.axes;
  Check check("rope_cos_sin");
  check.indices("positions", positions).rank("positions", positions, axes ? 3 : 2).floats("inv_freq", inv_freq, 1);
  if (axes) check.indices("axes", *axes).shape("axes", *axes, inv_freq.shape());
  check.that(std::isfinite(options.scale), "scale must be finite, got ", options.scale);
  if (!check) return check.error();
  check.output("out[0]", cos).floating("out[0]", cos);
  check.shape("out[0]", cos, {positions.size(-2), positions.size(-1), 2 * inv_freq.size(0)});
  check.output("out[1]", sin).like("out[1]", sin, cos);
  if (!check) return check.error();

  Call call(context, "rope_cos_sin", positions.device());
  if (cos.element_count() == 0) return call.run_nothing();
  return call.run(CosSinArgs{call.output(cos), call.output(sin), call.input(inv_freq), call.indices(positions),
                             axes ? call.indices(*axes) : Indices{}, axes ? positions.size(0) : 1, options.scale});
}

}  // namespace ferrule
