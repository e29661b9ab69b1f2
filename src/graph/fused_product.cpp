#include "graph/fused_product.h"

#include <algorithm>
#include <tuple>

#include "base/text.h"

namespace ferrule::graph {
namespace {

using Part = FusedMatmulArgs::Part;

/// The first column of `rows` from which `view` takes a run of each row, whole or in equal pieces.
std::optional<int64_t> first_column(const Rows& view, const Rows& rows) {
  if (!view.exists() || !rows.exists() || view.dtype != rows.dtype || view.count % rows.count != 0) return std::nullopt;
  const int64_t pieces = view.count / rows.count;
  const auto offset = reinterpret_cast<intptr_t>(view.data) - reinterpret_cast<intptr_t>(rows.data);
  if (offset < 0 || offset + pieces * view.row_bytes() > rows.row_bytes()) return std::nullopt;
  for (int64_t i = 0; i < view.count; ++i) {
    if (view.row(i) != rows.row(i / pieces) + offset + i % pieces * view.row_bytes()) return std::nullopt;
  }
  return offset / size_of(rows.dtype);
}

void narrow(Rows& rows, int64_t first, int64_t width) {
  if (!rows.exists()) return;
  rows.data += first * size_of(rows.dtype);
  rows.width = width;
}

Part columns_of(Part part, int64_t first, int64_t width) {
  for (Rows* rows : {&part.product.out, &part.sum.out, &part.sum.gate, &part.sum.addend}) narrow(*rows, first, width);
  WeightRows& weight = part.product.weight;
  Rows& bytes = weight.bytes;
  if (part.product.experts > 1) {
    bytes.pitches[1] = bytes.row(weight.rows_per_matrix) - bytes.data;
    bytes.sizes[0] = Divisor::of(width);
    bytes.levels = 2;
  }
  bytes.data += first * bytes.pitches[0];
  bytes.count = part.product.experts * width;
  weight.rows_per_matrix = width;
  return part;
}

/// The columns from `column` on become the next part.
bool cut(FusedMatmulArgs& product, int index, int64_t column) {
  const Part whole = product.parts[index];
  if (product.part_count == FusedMatmulArgs::kMaxParts || column % FusedMatmulArgs::kRowUnit != 0) return false;
  for (int later = product.part_count++; later > index + 1; --later) product.parts[later] = product.parts[later - 1];
  product.parts[index] = columns_of(whole, 0, column);
  product.parts[index + 1] = columns_of(whole, column, whole.product.out.width - column);
  return true;
}

bool any_overlap(const std::vector<MemoryRange>& some, const std::vector<MemoryRange>& others) {
  return std::ranges::any_of(some, [&](const MemoryRange& range) { return any_overlaps(others, range); });
}

bool suits_fusion(const MatmulArgs& product) {
  const Rows& weight = product.weight.bytes;
  const bool has_even_matrices =
      weight.levels == 1 || (weight.levels == 2 && weight.sizes[0].value == product.out.width);
  return product.x.count <= FusedMatmulArgs::kMaxTokens && product.experts > 0 && product.x.levels == 1 &&
         product.out.levels == 1 && has_even_matrices;
}

}  // namespace

std::optional<FusedMatmulArgs> product_of(const Op& op) {
  if (const auto* fused = only_args<FusedMatmulArgs>(op)) return *fused;
  const MatmulArgs* product = op.steps.empty() ? nullptr : op.steps[0].args_as<MatmulArgs>();
  if (product == nullptr || op.steps.size() > 2 || !suits_fusion(*product)) return std::nullopt;
  FusedMatmulArgs fused{};
  fused.parts[0].product = *product;
  fused.part_count = 1;
  if (op.steps.size() == 1) return fused;
  const GateArgs* bias = op.steps[1].args_as<GateArgs>();
  if (bias == nullptr || bias->addend.levels != 1) return std::nullopt;
  fused.parts[0].sum = *bias;
  return fused;
}

bool is_same_memory(const Rows& view, const Rows& rows) {
  return view.count * view.width == rows.count * rows.width && first_column(view, rows) == 0;
}

std::optional<int> isolate_part(FusedMatmulArgs& product, const Rows& view) {
  for (int index = 0; index < product.part_count; ++index) {
    const Rows result = product.parts[index].result();
    const std::optional<int64_t> first = first_column(view, result);
    if (!first) continue;
    const int64_t end = *first + view.count / result.count * view.width;
    if (end < result.width && !cut(product, index, end)) return std::nullopt;
    if (*first == 0) return index;
    return cut(product, index, *first) ? std::optional(index + 1) : std::nullopt;
  }
  return std::nullopt;
}

bool has_epilogue(const FusedMatmulArgs& product) { return product.gate.out.exists() || product.has_rope(); }

bool join_parts(FusedMatmulArgs& product, const FusedMatmulArgs& other) {
  const auto is_bare = [](const FusedMatmulArgs& each) {
    return !has_epilogue(each) && !each.norm.out.exists() && !each.route.ids.exists();
  };
  const auto routing = [](const MatmulArgs& each) {
    return std::tuple(each.x.count, each.has_experts, each.expert_ids.data, each.expert_ids.dtype, each.experts,
                      each.pairs_per_token);
  };
  if (!is_bare(product) || !is_bare(other) || product.part_count + other.part_count > FusedMatmulArgs::kMaxParts ||
      routing(product.first()) != routing(other.first()) || !is_same_memory(other.first().x, product.first().x))
    return false;
  std::copy_n(other.parts, other.part_count, product.parts + product.part_count);
  product.part_count += other.part_count;
  return true;
}

bool only_reads_results(const Op& first, const Op& second) {
  return !any_overlap(second.writes, first.reads) && !any_overlap(second.writes, first.writes);
}

bool are_independent(const Op& one, const Op& other) {
  return only_reads_results(one, other) && !any_overlap(one.writes, other.reads);
}

bool can_pass(const Op& op, std::span<const Op> others) {
  return std::ranges::all_of(others, [&](const Op& other) { return are_independent(op, other); });
}

Op merged(const Op& first, const Op& second) {
  Op both = first;
  both.name = text(first.name, "+", second.name);
  both.reads.insert(both.reads.end(), second.reads.begin(), second.reads.end());
  both.writes.insert(both.writes.end(), second.writes.begin(), second.writes.end());
  both.arguments = {};
  return both;
}

}  // namespace ferrule::graph
