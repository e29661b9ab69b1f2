// A norm, or the choice of experts, moves down into the first product that reads its result.
#include <algorithm>
#include <array>

#include "graph/fused_product.h"
#include "graph/passes.h"

namespace ferrule::graph {
namespace {

/// On a GPU, every block reads the prologue's inputs while one block writes its outputs. So the prologue cannot work in
/// place, and the product can use none of those outputs but in the way that `fuse` is told of.
bool is_out_of_place(const Op& prologue) {
  return std::ranges::none_of(prologue.writes,
                              [&](const MemoryRange& range) { return any_overlaps(prologue.reads, range); });
}

bool reads_no_other_result(const FusedMatmulArgs& args, const Op& prologue, bool takes_x) {
  std::vector<Rows> others{args.gate.addend, args.gate.factor, args.rope.cos, args.rope.sin};
  if (!takes_x) others.insert(others.end(), {args.first().x, args.norm.x, args.norm.residual, args.norm.weight});
  for (const auto& part : args.parts) others.insert(others.end(), {part.product.weight.bytes, part.sum.addend});
  return std::ranges::none_of(others, [&](const Rows& rows) { return any_overlaps(prologue.writes, memory_of(rows)); });
}

void fuse(Ops& ops, size_t from, size_t position, const FusedMatmulArgs& args, bool takes_x, const Context& context) {
  const Op& prologue = ops[from];
  if (prologue.choice != ops[position].choice || !is_out_of_place(prologue)) return;
  if (!only_reads_results(prologue, ops[position]) || !reads_no_other_result(args, prologue, takes_x)) return;
  if (!can_pass(prologue, std::span(ops).subspan(from + 1, position - from - 1))) return;
  if (std::optional<Op> fused = with_args(context, merged(prologue, ops[position]), args)) {
    ops[position] = std::move(*fused);
    ops[from] = {};
  }
}

void fuse_norm(Ops& ops, size_t position, const Context& context) {
  std::optional<FusedMatmulArgs> args = product_of(ops[position]);
  const auto writer = args ? last_writer(ops, position, memory_of(args->first().x)) : std::nullopt;
  const NormArgs* norm = writer ? only_args<NormArgs>(ops[*writer]) : nullptr;
  if (!args || !writer || norm == nullptr || args->norm.out.exists() || norm->gate.exists()) return;
  const bool is_flat = std::ranges::all_of(std::array{norm->x, norm->weight, norm->residual, norm->total, norm->out},
                                           [](const Rows& rows) { return rows.levels == 1; });
  const Rows& x = args->first().x;
  if (!is_flat || norm->weight.pitches[0] != 0 || norm->out.count != x.count || !is_same_memory(norm->out, x)) return;
  args->norm = *norm;
  fuse(ops, *writer, position, *args, true, context);
}

void fuse_route(Ops& ops, size_t position, const Context& context) {
  std::optional<FusedMatmulArgs> args = product_of(ops[position]);
  if (!args || !args->first().has_experts || args->route.ids.exists()) return;
  const MatmulArgs& product = args->first();
  const Indices& ids = product.expert_ids;
  const Rows wanted = Rows::dense(const_cast<void*>(ids.data), ids.dtype, 1, product.out.count);
  const std::optional<size_t> writer = last_writer(ops, position, memory_of(wanted));
  const TopExpertsArgs* route = writer ? only_args<TopExpertsArgs>(ops[*writer]) : nullptr;
  if (!writer || route == nullptr || !is_same_memory(route->ids, wanted)) return;
  args->route = *route;
  fuse(ops, *writer, position, *args, false, context);
}

}  // namespace

void fuse_prologues(Ops& ops, const Context& context) {
  for (size_t position = 0; position < ops.size(); ++position) {
    fuse_route(ops, position, context);
    fuse_norm(ops, position, context);
  }
  erase_replaced(ops);
}

}  // namespace ferrule::graph
