#include "backends/cpu/gemm/fused_driver.h"

#include "backends/cpu/gemm/expert_shares.h"
#include "kernel/host.h"

namespace ferrule::cpu {
namespace {

static_assert(FusedMatmulArgs::kRowUnit == kPanelRows);
constexpr int kMaxParts = FusedMatmulArgs::kMaxParts;

/// An epilogue is already on one of the pool's threads.
class OneThread final : public Threads {
 public:
  int count() const override { return 1; }
  void run(int /*workers*/, Worker worker, void* state) const override { worker(state); }
};

/// Where each part's prepared tokens are in the scratch. Parts of one type share theirs.
struct Layout {
  size_t prepared_at[kMaxParts] = {};
  bool is_shared[kMaxParts] = {};
  size_t bytes;

  Layout(const FusedSteps& steps, const FusedMatmulArgs& args)
      : bytes(ExpertShares::bytes(args.first(), args.first().x.count)) {
    for (int part = 0; part < args.part_count; ++part) {
      const MatmulArgs& product = args.parts[part].product;
      is_shared[part] = part > 0 && product.weight.type == args.parts[part - 1].product.weight.type;
      prepared_at[part] = is_shared[part] ? prepared_at[part - 1] : round_up(bytes, kCacheLine);
      bytes = prepared_at[part] + steps.gemm(product)->prepared_bytes(product.x.count, product.x.width);
    }
  }
};

Rows columns(const Rows& rows, const uint8_t* row, int64_t begin, int64_t end) {
  return row == nullptr ? Rows{} : Rows::repeated(row + begin * size_of(rows.dtype), rows.dtype, 1, end - begin);
}

class FusedRun {
 public:
  FusedRun(const FusedSteps& steps, const FusedMatmulArgs& args, const Queue& queue)
      : steps_(steps), args_(args), queue_(queue), unit_rows_(args.has_rope() ? args.rope.q.width : kPanelRows) {
    for (int part = 0; part < args.part_count; ++part) {
      gemms_[part] = steps.gemm(args.parts[part].product);
      first_units_[part] = args.is_gated() ? 0 : units_;
      units_ = first_units_[part] + ceil_div(args.parts[part].product.out.width, unit_rows_);
    }
  }

  void run() {
    if (args_.norm.out.exists()) run_stage(args_.norm, queue_);
    if (args_.route.ids.exists()) run_stage(args_.route, queue_);
    const MatmulArgs& first = args_.first();
    check_expert_ids(first);
    if (args_.has_rope()) check_slots(args_.rope);
    prepare();
    const ExpertShares routed(first, 0, first.x.count, queue_.scratch);
    for (int64_t pair = 0; first.has_experts && pair < first.out.count; ++pair) {
      if (first.expert_ids[pair] < 0) finish_without_expert(pair);
    }
    if (routed.shares.empty()) return;

    const int64_t cost = (args_.is_gated() ? 2 : 1) * unit_rows_ * routed.row_cost(first);
    routed.for_each_range(queue_, units_, cost, [&](const Share& share, int64_t begin, int64_t end) {
      multiply(share, routed.pairs + share.first, begin, end);
    });
  }

 private:
  /// These stages need no scratch, and cannot fail.
  template <class Args>
  void run_stage(const Args& args, const Queue& queue) const {
    steps_.choose(kArgsKind<Args>, &args, queue).run(&args, queue);
  }

  void prepare() {
    const Layout layout(steps_, args_);
    const Rows& x = args_.first().x;
    for (int part = 0; part < args_.part_count; ++part)
      prepared_[part] = {queue_.scratch + layout.prepared_at[part], x.count, x.width};
    parallel_for(queue_, x.count, 4 * x.width, [&](int64_t begin, int64_t end) {
      for (int part = 0; part < args_.part_count; ++part) {
        for (int64_t token = begin; token < end && !layout.is_shared[part]; ++token)
          gemms_[part]->prepare(prepared_[part], token, x.row(token), x.dtype);
      }
    });
  }

  void multiply(const Share& share, const Pairing* pairs, int64_t first_unit, int64_t end_unit) const {
    for (int part = 0; part < args_.part_count; ++part) {
      const MatmulArgs& product = args_.parts[part].product;
      const int64_t begin = max_of<int64_t>(first_unit - first_units_[part], 0) * unit_rows_;
      const int64_t end = min_of((end_unit - first_units_[part]) * unit_rows_, product.out.width);
      if (begin >= end) continue;
      gemms_[part]->multiply(
          {product.matrix(share.expert), product.out, prepared_[part], pairs, share.count, queue_.is_batch_invariant},
          begin / kPanelRows, ceil_div(end, kPanelRows));
      for (int64_t i = 0; i < share.count; ++i) finish(part, pairs[i].out_row, begin, end);
    }
    if (args_.has_rope()) steps_.rotate_heads(args_.rope, first_unit, end_unit);
  }

  void finish_without_expert(int64_t pair) const {
    for (int part = 0; part < args_.part_count; ++part) {
      const Rows& out = args_.parts[part].product.out;
      memset(out.row(pair), 0, out.row_bytes());
      finish(part, pair, 0, out.width);
    }
  }

  void finish(int part, int64_t row, int64_t begin, int64_t end) const {
    run_gate(args_.parts[part].sum, row, begin, end);
    if (part + 1 == args_.part_count) run_gate(args_.gate, row, begin, end);
  }

  void run_gate(const GateArgs& whole, int64_t row, int64_t begin, int64_t end) const {
    if (!whole.out.exists()) return;
    static const OneThread one_thread;
    GateArgs some = whole;
    some.out = columns(whole.out, whole.out.row(row), begin, end);
    some.gate = columns(whole.gate, whole.gate.row(row), begin, end);
    some.factor = columns(whole.factor, whole.factor.row(row), begin, end);
    some.addend = columns(whole.addend, whole.addend_row(row), begin, end);
    some.addend_ids = {};
    run_stage(some, {.threads = &one_thread});
  }

  const FusedSteps& steps_;
  const FusedMatmulArgs& args_;
  const Queue& queue_;
  // A unit of work is a panel, the same panel of the gate and of the factor, or a head.
  int64_t unit_rows_;
  int64_t units_ = 0;
  int64_t first_units_[kMaxParts] = {};
  const GemmSteps* gemms_[kMaxParts] = {};
  Prepared prepared_[kMaxParts] = {};
};

}  // namespace

size_t fused_scratch_bytes(const FusedSteps& steps, const FusedMatmulArgs& args) { return Layout(steps, args).bytes; }

void run_fused(const FusedSteps& steps, const FusedMatmulArgs& args, const Queue& queue) {
  FusedRun(steps, args, queue).run();
}

}  // namespace ferrule::cpu
