// A product moves up into an earlier one of the same tokens, whatever the types of their weights.
#include "graph/fused_product.h"
#include "graph/passes.h"

namespace ferrule::graph {

void fuse_sibling_products(Ops& ops, const Context& context) {
  // Siblings are called close together, and a search of the whole list would take its length squared.
  constexpr size_t kReach = 8;
  for (size_t position = 0; position < ops.size(); ++position) {
    const std::optional<FusedMatmulArgs> sibling = product_of(ops[position]);
    for (size_t back = 1; sibling && back <= position && back <= kReach; ++back) {
      const size_t first = position - back;
      if (!are_independent(ops[first], ops[position])) break;
      std::optional<FusedMatmulArgs> args = product_of(ops[first]);
      if (!args || ops[first].choice != ops[position].choice || !join_parts(*args, *sibling)) continue;
      std::optional<Op> fused = with_args(context, merged(ops[first], ops[position]), *args);
      if (!fused) continue;
      ops[first] = std::move(*fused);
      ops[position] = {};
      break;
    }
  }
  erase_replaced(ops);
}

}  // namespace ferrule::graph
