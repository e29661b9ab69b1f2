#include "ferrule/sample.h"

#include <algorithm>
#include <stdexcept>

#include "bindings/torch/define.h"
#include "bindings/torch/scope.h"

namespace ferrule::pytorch {
namespace {

void sample_into(const Tensor& out, const Tensor& logits, const MaybeTensor& seeds, const MaybeTensor& seen,
                 double repetition_penalty, double temperature, int64_t top_k, double top_p, double min_p) {
  const SampleOptions options{view(seen),
                              static_cast<float>(repetition_penalty),
                              static_cast<float>(temperature),
                              top_k,
                              static_cast<float>(top_p),
                              static_cast<float>(min_p)};
  const Scope scope("sample", logits);
  scope.finish(ferrule::sample(scope.context(), view(out), view(logits), view(seeds), options), out, logits, seeds,
               seen, repetition_penalty, temperature, top_k, top_p, min_p);
}

Tensor sample(const Tensor& logits, const MaybeTensor& seeds, const MaybeTensor& seen, double repetition_penalty,
              double temperature, int64_t top_k, double top_p, double min_p) {
  const Dims shape = shape_of(logits);
  Tensor out = allocate(logits, Dims(std::span(shape.begin(), std::max(shape.size() - 1, 0))), ScalarType::Long);
  sample_into(out, logits, seeds, seen, repetition_penalty, temperature, top_k, top_p, min_p);
  return out;
}

void append_tokens(const Tensor& input_ids, const Tensor& history, const Tensor& step, const Tensor& unfinished,
                   const Tensor& goes_on, const MaybeTensor& seeds, const MaybeTensor& seen,
                   const MaybeTensor& counters, const Tensor& tokens, const Tensor& stop_tokens, int64_t pad) {
  const LoopState state{view(input_ids), view(history), view(step), view(unfinished),
                        view(goes_on),   view(seeds),   view(seen), view(counters)};
  const Scope scope("append_tokens", tokens, false);
  const Status status = ferrule::append_tokens(scope.context(), state, view(tokens), view(stop_tokens), pad);
  if (!status) throw std::runtime_error(status.message());
}

[[maybe_unused]] const bool kIsDefined = [] {
  define_both<sample, sample_into>("sample", "Tensor(a!) out",
                                   "Tensor logits, Tensor? seeds, Tensor? seen, float repetition_penalty, float "
                                   "temperature, int top_k, float top_p, float min_p");
  // Apart from the ops, since it serves the loop of `generate` alone.
  define<append_tokens>(
      "append_tokens(Tensor(a!) input_ids, Tensor(b!) history, Tensor(c!) step, Tensor(d!) unfinished, Tensor(e!) "
      "goes_on, Tensor(f!)? seeds, Tensor(g!)? seen, Tensor(h!)? counters, Tensor tokens, Tensor stop_tokens, int pad) "
      "-> ()",
      "ferrule_loop");
  return true;
}();

}  // namespace
}  // namespace ferrule::pytorch
