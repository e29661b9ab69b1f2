// An elementwise op or RoPE moves up into the product whose results it reads. If those come from several products of
// the same tokens, the later products move up too.
#include <algorithm>
#include <array>
#include <set>

#include "graph/fused_product.h"
#include "graph/passes.h"

namespace ferrule::graph {
namespace {

/// The products that give an op's operands, as one.
struct Producer {
  std::set<size_t> positions;
  Op op;
  FusedMatmulArgs args;
};

/// An elementwise op may write its `out` over an operand.
std::optional<Producer> find_producer(const Ops& ops, size_t position, std::initializer_list<Rows> operands,
                                      const Rows& out = {}) {
  std::set<size_t> positions;
  for (const Rows& operand : operands) {
    const std::optional<size_t> writer = last_writer(ops, position, memory_of(operand));
    if (!writer || ops[*writer].choice != ops[position].choice) return std::nullopt;
    positions.insert(*writer);
  }
  const size_t first = *positions.begin();
  std::optional<FusedMatmulArgs> args = product_of(ops[first]);
  if (!args || has_epilogue(*args)) return std::nullopt;
  Op op = ops[first];
  for (size_t later = first + 1; later <= position; ++later) {
    if (later < position && !positions.contains(later)) continue;
    for (size_t passed = first + 1; passed < later; ++passed) {
      if (!positions.contains(passed) && !are_independent(ops[later], ops[passed])) return std::nullopt;
    }
    if (later == position) break;
    const std::optional<FusedMatmulArgs> sibling = product_of(ops[later]);
    if (!sibling || !are_independent(op, ops[later]) || !join_parts(*args, *sibling)) return std::nullopt;
    op = merged(op, ops[later]);
  }
  const bool is_in_place = std::ranges::any_of(operands, [&](const Rows& each) { return is_same_memory(out, each); });
  if (!is_in_place && !only_reads_results(op, ops[position])) return std::nullopt;
  return Producer{positions, op, *args};
}

/// Makes the operands the product's parts, in this order. It must have no other columns.
bool arrange(FusedMatmulArgs& args, std::initializer_list<Rows> operands) {
  if (!std::ranges::all_of(operands, [&](const Rows& operand) { return isolate_part(args, operand).has_value(); }))
    return false;
  if (args.part_count != std::ssize(operands)) return false;
  for (int place = 0; const Rows& operand : operands) {
    const std::optional<int> index = isolate_part(args, operand);
    if (!index || *index < place) return false;
    std::swap(args.parts[place++], args.parts[*index]);
  }
  return true;
}

/// An operand that is not one of the product's parts must be whole before the product starts.
bool are_ready(const Producer& producer, std::initializer_list<Rows> operands) {
  return std::ranges::none_of(operands,
                              [&](const Rows& rows) { return any_overlaps(producer.op.writes, memory_of(rows)); });
}

bool replace(Ops& ops, size_t position, const Producer& producer, const Context& context) {
  std::optional<Op> fused = with_args(context, merged(producer.op, ops[position]), producer.args);
  if (!fused) return false;
  for (const size_t each : producer.positions) ops[each] = {};
  ops[*producer.positions.begin()] = std::move(*fused);
  ops[position] = {};
  return true;
}

bool is_addition(const GateArgs& gate) {
  return gate.activation == ActivationFn::kNone && !gate.factor.exists() && gate.addend.exists() && !gate.clamps;
}

/// `gate.gate` is a product's result, and so is the factor if `is_gated`.
bool fuse_gate(Ops& ops, size_t position, const GateArgs& gate, bool is_gated, const Context& context) {
  std::optional<Producer> producer = is_gated ? find_producer(ops, position, {gate.gate, gate.factor}, gate.out)
                                              : find_producer(ops, position, {gate.gate}, gate.out);
  if (!producer || !are_ready(*producer, {gate.addend, is_gated ? Rows{} : gate.factor})) return false;
  FusedMatmulArgs& args = producer->args;
  const std::optional<int> index = isolate_part(args, gate.gate);
  if (!index || gate.out.count != args.first().out.count || gate.out.dtype != args.first().out.dtype) return false;
  if (is_addition(gate) && !args.parts[*index].sum.out.exists()) {
    args.parts[*index].sum = gate;
  } else {
    if (!(is_gated ? arrange(args, {gate.gate, gate.factor}) : arrange(args, {gate.gate}))) return false;
    args.gate = gate;
  }
  return replace(ops, position, *producer, context);
}

void fuse_elementwise(Ops& ops, size_t position, GateArgs gate, const Context& context) {
  const bool is_flat = std::ranges::all_of(std::array{gate.out, gate.gate, gate.factor, gate.addend},
                                           [](const Rows& rows) { return rows.levels == 1; });
  if (!is_flat || gate.is_interleaved || gate.addend_ids.data != nullptr) return;
  if (gate.factor.exists() && fuse_gate(ops, position, gate, true, context)) return;
  if (fuse_gate(ops, position, gate, false, context)) return;
  // Sums and plain products commute.
  if (gate.activation != ActivationFn::kNone || gate.clamps) return;
  std::swap(gate.gate, gate.factor.exists() ? gate.factor : gate.addend);
  if (gate.gate.exists()) fuse_gate(ops, position, gate, false, context);
}

void fuse_rope(Ops& ops, size_t position, const RopeArgs& rope, const Context& context) {
  const bool is_usual = rope.v.exists() && rope.q.exists() && rope.k_out.exists() && !rope.reads_adjacent &&
                        rope.cos.levels == 1 && rope.sin.levels == 1;
  std::optional<Producer> producer = is_usual ? find_producer(ops, position, {rope.q, rope.k, rope.v}) : std::nullopt;
  if (!producer || !are_ready(*producer, {rope.cos, rope.sin})) return;
  FusedMatmulArgs& args = producer->args;
  if (args.first().has_experts || args.first().out.count != rope.cos.count) return;
  if (!arrange(args, {rope.q, rope.k, rope.v})) return;
  args.rope = rope;
  replace(ops, position, *producer, context);
}

}  // namespace

void fuse_epilogues(Ops& ops, const Context& context) {
  for (size_t position = 0; position < ops.size(); ++position) {
    if (const auto* gate = only_args<GateArgs>(ops[position])) {
      fuse_elementwise(ops, position, *gate, context);
    } else if (const auto* rope = only_args<RopeArgs>(ops[position])) {
      fuse_rope(ops, position, *rope, context);
    }
  }
  erase_replaced(ops);
}

}  // namespace ferrule::graph
