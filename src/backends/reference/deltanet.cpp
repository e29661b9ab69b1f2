#include <cmath>
#include <vector>

#include "backends/reference/kernels.h"
#include "kernel/deltanet_host.h"

namespace ferrule::reference {
namespace {

using Vector = std::vector<double>;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

void convolve(const ConvArgs& args, const Sequence& sequence, const ConvArgs::Run& run) {
  const auto at = [&](int tap) { return args.state.index(sequence.slot, run.channel, tap); };
  Vector history;
  for (int tap = 0; tap < args.width - 1; ++tap)
    history.push_back(
        sequence.has_state ? load_float(args.state.data, args.state.dtype, at(sequence.accepted - 1 + tap)) : 0);
  for (int token = sequence.begin; token < sequence.end; ++token) {
    history.push_back(load_float(run.x(token), args.out.dtype, 0));
    double sum = args.bias.exists() ? element(args.bias, 0, run.channel) : 0;
    for (int tap = 0; tap < args.width; ++tap)
      sum += history[token - sequence.begin + tap] *
             load_float(args.weight.data, args.weight.dtype, args.weight.index(0, run.channel, tap));
    if (args.activation != ActivationFn::kNone) sum = sigmoid(sum) * (args.activation == ActivationFn::kSilu ? sum : 1);
    set_element(args.out, token, run.channel, sum);
  }
  const int kept = args.kept(sequence);
  for (int tap = 0; tap < kept; ++tap)
    store_float(args.state.data, args.state.dtype, at(tap), static_cast<float>(history[history.size() - kept + tap]));
}

Vector key_of(const DeltaRuleArgs& args, const Rows& rows, int token, int head) {
  Vector key(args.key_size());
  double squares = 1e-6;
  for (int i = 0; i < args.key_size(); ++i) {
    key[i] = element(rows, args.key_row(token, head), i);
    squares += key[i] * key[i];
  }
  for (double& value : key) value /= args.l2norm ? std::sqrt(squares) : 1;
  return key;
}

/// For each key channel.
Vector decays_of(const DeltaRuleArgs& args, int token, int head) {
  Vector decays(args.key_size());
  for (int i = 0; i < args.key_size(); ++i) {
    double g = element(args.g, args.value_row(token, head), args.gates_channels() ? i : 0);
    if (args.a_log.exists()) {
      const double x = g + (args.gates_channels() ? element(args.dt_bias, head, i) : element(args.dt_bias, 0, head));
      g = -std::exp(element(args.a_log, 0, head)) * (x > 40 ? x : std::log1p(std::exp(x)));
    }
    decays[i] = std::exp(g);
  }
  return decays;
}

double dot(const Vector& a, const Vector& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

void recur(const DeltaRuleArgs& args, int64_t index, const Sequence& sequence, int head) {
  std::vector<Vector> state(args.value_size(), Vector(args.key_size()));
  for (int row = 0; sequence.has_state && row < args.value_size(); ++row) {
    for (int i = 0; i < args.key_size(); ++i)
      state[row][i] = load_float(args.state_row(sequence.slot, head, row), args.state.dtype, i);
  }
  for (int token = sequence.begin; token < sequence.end; ++token) {
    const Vector q = key_of(args, args.q, token, head);
    const Vector k = key_of(args, args.k, token, head);
    const Vector decays = decays_of(args, token, head);
    const double raw_beta = element(args.beta, args.value_row(token, head), 0);
    const double beta = args.a_log.exists() ? sigmoid(raw_beta) : raw_beta;
    const int64_t slot = args.slot_after(index, sequence, token);
    for (int row = 0; row < args.value_size(); ++row) {
      for (int i = 0; i < args.key_size(); ++i) state[row][i] *= decays[i];
      const double delta = beta * (element(args.v, args.value_row(token, head), row) - dot(state[row], k));
      for (int i = 0; i < args.key_size(); ++i) state[row][i] += delta * k[i];
      set_element(args.out, args.value_row(token, head), row, dot(state[row], q) * args.scale);
      for (int i = 0; slot >= 0 && i < args.key_size(); ++i)
        store_float(args.state_row(slot, head, row), args.state.dtype, i, static_cast<float>(state[row][i]));
    }
  }
}

template <class Compute>
void for_each_sequence(const StatePool& pool, const Rows& out, const Compute& compute) {
  check_indices(pool);
  for (int64_t row = 0; row < out.count; ++row) memset(out.row(row), 0, out.row_bytes());
  for (int64_t index = 0; index < pool.runs.count; ++index) {
    if (const Sequence sequence = pool.sequence(index); sequence.skip == Skip::kNone) compute(index, sequence);
  }
}

}  // namespace

void run(const ConvArgs& args, const Queue& /*queue*/) {
  for_each_sequence(args.pool, args.out, [&](int64_t /*index*/, const Sequence& sequence) {
    for (int channel = 0; channel < args.out.width; ++channel) convolve(args, sequence, args.run(channel, 1));
  });
}

void run(const DeltaRuleArgs& args, const Queue& /*queue*/) {
  for_each_sequence(args.pool, args.out, [&](int64_t index, const Sequence& sequence) {
    for (int head = 0; head < args.heads; ++head) recur(args, index, sequence, head);
  });
}

}  // namespace ferrule::reference
