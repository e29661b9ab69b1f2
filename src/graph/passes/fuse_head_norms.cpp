// The norms of the heads of q, k and v move down into the RoPE that reads them.
#include <algorithm>
#include <array>

#include "graph/fused_product.h"
#include "graph/passes.h"

namespace ferrule::graph {
namespace {

bool is_norm_of(const NormArgs& norm, const Rows& heads) {
  const bool has_one_weight = std::ranges::all_of(norm.weight.pitches, [](int64_t pitch) { return pitch == 0; });
  return has_one_weight && !norm.gate.exists() && !norm.residual.exists() && norm.out.count == heads.count &&
         is_same_memory(norm.out, heads);
}

void fuse_norm(Ops& ops, size_t position, int part, const Context& context) {
  const auto* rope = only_args<RopeArgs>(ops[position]);
  const auto* grown = only_args<NormRopeArgs>(ops[position]);
  if (rope == nullptr && grown == nullptr) return;
  NormRopeArgs args = grown != nullptr ? *grown : NormRopeArgs{{}, *rope};
  const std::array inputs{args.rope.q, args.rope.k, args.rope.v};
  const std::optional<size_t> writer = last_writer(ops, position, memory_of(inputs[part]));
  const NormArgs* norm = writer ? only_args<NormArgs>(ops[*writer]) : nullptr;
  if (!writer || norm == nullptr || !is_norm_of(*norm, inputs[part])) return;
  const Op& op = ops[*writer];
  // Heads run at the same time, so nothing else may read the norm's result.
  const auto readers = std::ranges::count_if(ops[position].reads,
                                             [&](const MemoryRange& range) { return any_overlaps(op.writes, range); });
  if (readers != 1 || op.choice != ops[position].choice || !only_reads_results(op, ops[position])) return;
  if (!can_pass(op, std::span(ops).subspan(*writer + 1, position - *writer - 1))) return;
  args.norms[part] = *norm;
  if (std::optional<Op> fused = with_args(context, merged(op, ops[position]), args)) {
    ops[position] = std::move(*fused);
    ops[*writer] = {};
  }
}

}  // namespace

void fuse_head_norms(Ops& ops, const Context& context) {
  for (size_t position = 0; position < ops.size(); ++position) {
    for (int part = NormRopeArgs::kParts - 1; part >= 0; --part) fuse_norm(ops, position, part, context);
  }
  erase_replaced(ops);
}

}  // namespace ferrule::graph
