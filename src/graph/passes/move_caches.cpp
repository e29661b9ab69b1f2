// The kernels that use a cache get its new address and capacity. Their results do not depend on either.
#include <algorithm>

#include "graph/passes.h"
#include "graph/rewrite.h"
#include "runtime/layout.h"

namespace ferrule::graph {
namespace {

/// Changes one op's arguments, and keeps count of the tensors that it has replaced.
class Mover {
 public:
  explicit Mover(std::span<const MovedTensor> moves) : moves_(moves) {}

  void move(RopeArgs& args) {
    const MovedTensor* keys = move_rows(args.k_out);
    is_sound_ &= keys != nullptr && move_rows(args.v_out) != nullptr;
    if (keys != nullptr) args.capacity = keys->to.size(2);
  }

  void move(FusedMatmulArgs& args) { move(args.rope); }

  void move(NormRopeArgs& args) { move(args.rope); }

  void move(AttentionArgs& args) {
    const MovedTensor* keys = move_rows(args.keys);
    is_sound_ &= keys != nullptr && move_rows(args.values) != nullptr && args.lengths.data != nullptr;
    if (keys != nullptr) args.capacity = static_cast<int>(keys->to.size(2));
    if (args.mask.exists()) move_mask(args.mask, args.capacity);
  }

  void move(WriteCacheArgs& args) { move_pages(args.cache); }

  void move(MlaDecodeArgs& args) {
    is_sound_ &= args.keys.table.width == 1;
    move_pages(args.keys.cache);
    args.keys.capacity = static_cast<int>(args.keys.cache.page_size.value);
  }

  /// False if the op also uses a moved tensor in a way that is not known here.
  bool move_ranges(Op& op) const {
    for (std::vector<MemoryRange>* ranges : {&op.reads, &op.writes}) {
      std::vector<const MovedTensor*> left = used_;
      for (MemoryRange& range : *ranges) {
        const MovedTensor* moved = find(range);
        if (moved == nullptr) continue;
        const auto known = std::ranges::find(left, moved);
        if (known == left.end()) return false;
        left.erase(known);
        range = memory_of(moved->to);
      }
    }
    return is_sound_;
  }

  const MovedTensor* find(const MemoryRange& range) const {
    const auto found =
        std::ranges::find_if(moves_, [&](const MovedTensor& each) { return memory_of(each.from).overlaps(range); });
    return found == moves_.end() ? nullptr : &*found;
  }

 private:
  const MovedTensor* take(const void* address, int rank) {
    const MovedTensor* moved = find(MemoryRange::of(address, 1));
    const bool suits = moved != nullptr && moved->from.rank() == rank;
    is_sound_ &= suits;
    return suits ? used_.emplace_back(moved) : nullptr;
  }

  const MovedTensor* move_rows(Rows& rows) {
    const MovedTensor* moved = take(rows.data, 4);
    if (moved == nullptr) return nullptr;
    const Rows old = Rows::dense(moved->from.data(), moved->from.dtype(), rows.count, moved->from.size(3));
    is_sound_ &= rows.data == old.data && rows.levels == 1 && rows.width == old.width &&
                 rows.count * rows.width == moved->from.element_count() && rows.pitches[0] == old.pitches[0];
    rows = Rows::dense(moved->to.data(), rows.dtype, moved->to.element_count() / rows.width, rows.width);
    return moved;
  }

  /// A sequence's slots are one page.
  void move_pages(PagedCache& cache) {
    const MovedTensor* moved = take(cache.data, 4);
    if (moved == nullptr) return;
    const TensorView& from = moved->from;
    is_sound_ &= cache.data == from.data() && cache.pages == from.size(0) && from.size(1) == 1 &&
                 cache.page_size.value == from.size(2) && cache.width == from.size(3);
    cache.data = static_cast<uint8_t*>(moved->to.data());
    cache.page_size = Divisor::of(moved->to.size(2));
    cache.row_pitch = int64_t{cache.width} * size_of(cache.dtype);
    cache.page_pitch = moved->to.size(2) * cache.row_pitch;
  }

  /// The rows start at some column of the mask, and each serves all tokens of its sequence.
  void move_mask(Rows& rows, int capacity) {
    const MovedTensor* moved = take(rows.data, 2);
    if (moved == nullptr) return;
    const int64_t column = rows.data - static_cast<uint8_t*>(moved->from.data());
    is_sound_ &= column < moved->from.size(1) && column + capacity <= moved->to.size(1);
    rows.data = static_cast<uint8_t*>(moved->to.data()) + column;
    rows.width = capacity;
    for (int64_t& pitch : rows.pitches) {
      is_sound_ &= rows.count == 1 || pitch == 0 || pitch == moved->from.size(1);
      if (pitch != 0) pitch = moved->to.size(1);
    }
  }

  std::span<const MovedTensor> moves_;
  std::vector<const MovedTensor*> used_;
  bool is_sound_ = true;
};

template <class Args>
std::optional<Op> moved_op(const Op& op, Mover mover, const Context& context) {
  const Args* old = only_args<Args>(op);
  if (old == nullptr) return std::nullopt;
  Args args = *old;
  mover.move(args);
  Op moved = op;
  return mover.move_ranges(moved) ? with_args(context, std::move(moved), args) : std::nullopt;
}

}  // namespace

bool move_caches(Ops& ops, std::span<const MovedTensor> moves, const Context& context) {
  const Mover mover(moves);
  const auto is_moved = [&](const MemoryRange& range) { return mover.find(range) != nullptr; };
  for (Op& op : ops) {
    if (std::ranges::none_of(op.reads, is_moved) && std::ranges::none_of(op.writes, is_moved)) continue;
    std::optional<Op> moved;
    for (const auto attempt : {moved_op<RopeArgs>, moved_op<FusedMatmulArgs>, moved_op<NormRopeArgs>,
                               moved_op<AttentionArgs>, moved_op<WriteCacheArgs>, moved_op<MlaDecodeArgs>}) {
      if (!moved) moved = attempt(op, mover, context);
    }
    if (!moved) return false;
    op = std::move(*moved);
  }
  return true;
}

}  // namespace ferrule::graph
