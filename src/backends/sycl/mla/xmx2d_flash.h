// MLA and paged attention on XMX: flash attention (Dao, "FlashAttention-2"), transposed. It computes S^T = K Q^T and
// O^T = V^T P^T, so that each lane has one query. The softmax then needs no sum across lanes, and the scores become the
// second product's operand where they are.
//
// Tile: a sub-group (warp) has 16 queries by 128 channels of the results, and takes 32 keys at a step. A work-group
// (block) has up to 128 queries. Wider results are split among sub-groups. Each of those then multiplies a part of the
// keys' channels, and they add their scores through local (shared) memory.
//
// Pipeline: keys and values go from global memory straight into registers, by 2D block loads of up to 16 keys from one
// page. The sub-groups take turns to prefetch the next step's.
#pragma once

#include "backends/sycl/mla/xmx2d_layout.h"

namespace ferrule::intel {

template <class Xmx, class T, class Args>
struct Xmx2dFlash {
  using Layout = Xmx2dFlashLayout;
  static constexpr bool kNeedsRegisters = true;
  static constexpr int kRuns = 2;
  static constexpr int kCoreSubGroups = 32;  // With 256 registers each.
  static constexpr int kScoreFragments = kRuns * kFragmentSide / kFragmentRows;
  using Scores = Array<Sums, kScoreFragments>;
  using Results = Array<Sums, Layout::kChannels / kFragmentRows>;

  simt::FlashWork<Args> work;
  Layout layout;

  static simt::FlashWork<Args> work_for(const Args& args, const Queue& queue) {
    const Layout layout = Layout::of(args);
    const int resident = Xmx::limits(queue).cores * (kCoreSubGroups / (layout.tiles * layout.splits));
    return simt::FlashWork<Args>::of(args, layout.tiles * kFragmentSide, resident, queue);
  }

  static void launch(const simt::FlashWork<Args>& work, const Queue& queue) {
    const Layout layout = Layout::of(work.args);
    const int threads = layout.tiles * layout.splits * Xmx::kLanes;
    Xmx::launch(queue, {work.groups(), threads, layout.splits > 1 ? threads * int{sizeof(Scores)} : 0},
                Xmx2dFlash{work, layout});
  }

  FERRULE_INLINE void operator()(const Xmx& xmx) const {
    work.for_each_block(xmx, [&](const QueryBlock& block) FERRULE_INLINE_LAMBDA { attend(xmx, block); });
  }

 private:
  /// Up to 16 keys of one page. Their surfaces end with them, so the slots after them, which may hold NaN, read as 0.
  struct Run {
    const uint8_t* keys;
    const uint8_t* values;
    int first;
    int count;

    /// A surface cannot be empty, so an empty run is read from below one.
    FERRULE_INLINE int top() const { return count > 0 ? 0 : 1; }
  };
  using Step = Array<Run, kRuns>;

  struct Softmax {
    float largest = no_score();
    float total = 0;
  };

  FERRULE_INLINE int depth() const { return static_cast<int>(work.args.q.width); }
  FERRULE_INLINE int width() const { return static_cast<int>(work.args.out.width); }
  FERRULE_INLINE Surface keys_of(const Run& run) const {
    return {run.keys, 2 * depth(), max_of(run.count, 1), layout.key_pitch};
  }
  FERRULE_INLINE Surface values_of(const Run& run) const {
    return {run.values, 2 * width(), max_of(run.count, 1), layout.value_pitch};
  }

  FERRULE_INLINE Step step_at(const QueryBlock& block, int first, int end) const {
    Step step;
    FERRULE_UNROLL_FRAGMENTS
    for (Run& run : step.items) {
      int count = min_of(end - first, int{kFragmentSide});
      if constexpr (!std::is_same_v<Args, MlaPrefillArgs>) {
        const PagedKeys& keys = work.args.keys;
        count = min_of<int64_t>(count, int64_t{keys.column(first) + 1} * keys.cache.page_size.value - first);
      }
      const int key = min_of(first, end - 1);
      run = {work.args.key(block, key), work.args.value(block, key), first, count};
      first += count;
    }
    return step;
  }

  FERRULE_INLINE void attend(const Xmx& xmx, const QueryBlock& block) const {
    const int tile = xmx.sub_group() / layout.splits;
    const int split = xmx.sub_group() - tile * layout.splits;
    const int top = tile * kFragmentSide;
    // Without barriers, a sub-group can stop at the last key that its own queries see.
    const bool is_alone = layout.splits == 1;
    if (is_alone && top >= block.rows) return;
    const int end = is_alone ? block.end_of(min_of(top + kFragmentSide, block.rows) - 1) : block.keys.end;
    const int row = min_of(top + xmx.lane(), block.rows - 1);

    Results results{};
    Softmax softmax;
    Step step{};
    if (block.keys.begin < end) step = step_at(block, block.keys.begin, end);
    FERRULE_NO_UNROLL
    for (int turn = 0; step[0].count > 0; turn = (turn + 1) * kFragmentSide < block.rows ? turn + 1 : 0) {
      const Step next = step_at(block, step[kRuns - 1].first + step[kRuns - 1].count, end);
      if (turn == tile) prefetch(xmx, next, split);
      Scores scores = multiply_keys(xmx, block, step, top, row, split);
      if (!is_alone) add_splits(xmx, scores, tile);
      const float factor = to_probabilities(xmx, block, step, row, scores, softmax);
      // After the first steps, the largest scores seldom change.
      if (sycl::any_of_group(xmx.item.get_sub_group(), factor != 1)) {
        FERRULE_UNROLL_FRAGMENTS
        for (Sums& sums : results.items) sums *= factor;
      }
      add_values(xmx, step, scores, split * Layout::kChannels, results);
      step = next;
    }
    finish(xmx, block, top + xmx.lane(), split * Layout::kChannels, softmax, results);
  }

  FERRULE_INLINE void prefetch(const Xmx& xmx, const Step& step, int split) const {
    FERRULE_UNROLL_FRAGMENTS
    for (const Run& run : step.items) {
      FERRULE_NO_UNROLL
      for (int at = split * kLineValues; at < depth(); at += layout.splits * kLineValues)
        xmx.template prefetch_block<kFragmentSide>(keys_of(run), run.top(), at);
      FERRULE_NO_UNROLL
      for (int at = split * kLineValues; !Args::kKeysHoldValues && at < width(); at += layout.splits * kLineValues)
        xmx.template prefetch_block<kFragmentSide>(values_of(run), run.top(), at);
    }
  }

  /// The queries do not fit beside the results, so each step loads them again from the L1 cache.
  FERRULE_INLINE Scores multiply_keys(const Xmx& xmx, const QueryBlock& block, const Step& step, int top, int row,
                                      int split) const {
    const Rows& q = work.args.q;
    const Surface queries{q.row(block.first_row), 2 * depth(), block.rows, layout.query_pitch};
    const T* own_query = q.row<T>(block.row(row));
    Scores scores{};
    FERRULE_NO_UNROLL
    for (int at = split * kLineValues; at < depth(); at += layout.splits * kLineValues) {
      Array<Right, 2> right;
      if (layout.query_pitch > 0) {
        right = {xmx.load_transposed(queries, top, at), xmx.load_transposed(queries, top, at + kFragmentSide)};
      } else {
        right = {gather_right(xmx, own_query + at), gather_right(xmx, own_query + at + kFragmentSide)};
      }
      FERRULE_UNROLL_FRAGMENTS
      for (int run = 0; run < kRuns; ++run) {
        const auto left = xmx.template load<kFragmentSide, 2>(keys_of(step[run]), step[run].top(), at);
        FERRULE_UNROLL_FRAGMENTS
        for (int i = 0; i < 4; ++i)
          scores[2 * run + i % 2] = xmx.template mad<T>(left[i], right[i / 2], scores[2 * run + i % 2]);
      }
    }
    return scores;
  }

  /// All the splits add in the same order, and so get the same softmax.
  FERRULE_INLINE void add_splits(const Xmx& xmx, Scores& scores, int tile) const {
    const auto place = [&](int sub_group, int i) FERRULE_INLINE_LAMBDA {
      return reinterpret_cast<float*>(xmx.local()) +
             ((sub_group * kScoreFragments + i) * Xmx::kLanes + xmx.lane()) * kFragmentRows;
    };
    xmx.barrier();
    FERRULE_UNROLL_FRAGMENTS
    for (int i = 0; i < kScoreFragments; ++i) store_column(xmx, place(xmx.sub_group(), i), scores[i]);
    xmx.barrier();
    scores = {};
    FERRULE_NO_UNROLL
    for (int other = tile * layout.splits; other < (tile + 1) * layout.splits; ++other) {
      FERRULE_UNROLL_FRAGMENTS
      for (int i = 0; i < kScoreFragments; ++i) scores[i] += load_column(xmx, place(other, i));
    }
  }

  template <class Change>
  static FERRULE_INLINE void update(Scores& scores, const Change& change) {
    FERRULE_UNROLL_FRAGMENTS
    for (int key = 0; key < kRuns * kFragmentSide; ++key) {
      Sums& sums = scores[key / kFragmentRows];
      sums[key % kFragmentRows] = change(key, sums[key % kFragmentRows]);
    }
  }

  /// Returns the factor for the results so far.
  FERRULE_INLINE float to_probabilities(const Xmx& xmx, const QueryBlock& block, const Step& step, int row,
                                        Scores& scores, Softmax& softmax) const {
    const float before = softmax.largest;
    const float scale = work.args.score_scale();
    FERRULE_UNROLL_FRAGMENTS
    for (Sums& sums : scores.items) sums *= scale;
    KeyRange sight{0, block.end_of(row)};
    if constexpr (Args::kHasOptions) {
      sight.begin = work.args.begin_of(block, row);
      if (work.args.softcap != 0)
        update(scores, [&](int /*key*/, float score) FERRULE_INLINE_LAMBDA { return work.args.capped(xmx, score); });
    }
    update(scores, [&](int key, float score) FERRULE_INLINE_LAMBDA {
      const Run& run = step[key / kFragmentSide];
      const int place = key % kFragmentSide;
      const bool is_too_old = Args::kHasOptions && place < sight.begin - run.first;
      const float seen = !is_too_old && place < min_of(run.count, sight.end - run.first) ? score : no_score();
      softmax.largest = xmx.max(softmax.largest, seen);
      return seen;
    });
    const float base = score_base(softmax.largest);
    float total = 0;
    update(scores, [&](int /*key*/, float score) FERRULE_INLINE_LAMBDA {
      const float probability = xmx.exp2(score - base);
      total += probability;
      return probability;
    });
    const float factor = xmx.exp2(before - base);
    softmax.total = xmx.fma(softmax.total, factor, total);
    return factor;
  }

  FERRULE_INLINE void add_values(const Xmx& xmx, const Step& step, const Scores& probabilities, int first_channel,
                                 Results& results) const {
    Array<Right, kRuns> right;
    FERRULE_UNROLL_FRAGMENTS
    for (int run = 0; run < kRuns; ++run)
      right[run] = as_right<T>(xmx, probabilities[2 * run], probabilities[2 * run + 1]);
    FERRULE_UNROLL_FRAGMENTS
    for (int line = 0; line < Layout::kChannels; line += kLineValues) {
      if (first_channel + line >= width()) continue;
      FERRULE_UNROLL_FRAGMENTS
      for (int i = 0; i < 2 * kRuns; ++i) {
        const Run& run = step[i / 2];
        const int channel = line + i % 2 * kFragmentSide;
        const auto left = load_transposed_left(xmx, values_of(run), run.top(), first_channel + channel);
        FERRULE_UNROLL_FRAGMENTS
        for (int half = 0; half < 2; ++half) {
          Sums& sums = results[channel / kFragmentRows + half];
          sums = xmx.template mad<T>(left[half], right[i / 2], sums);
        }
      }
    }
  }

  FERRULE_INLINE void finish(const Xmx& xmx, const QueryBlock& block, int row, int first_channel,
                             const Softmax& softmax, const Results& results) const {
    const auto end = SoftmaxEnd::of(softmax.largest, softmax.total, xmx.log2(softmax.total), work.is_bad(xmx, block));
    if (row >= block.rows) return;
    const float factor = work.result_factor(xmx, block, row, end);
    if (first_channel == 0) work.lse(block, row) = end.lse;
    uint8_t* out = work.out(block, row);
    FERRULE_UNROLL_FRAGMENTS
    for (int i = 0; i < Layout::kChannels / kFragmentRows; ++i) {
      const int channel = first_channel + i * kFragmentRows;
      if (channel >= width()) continue;
      block.slot < 0 ? store_column(xmx, reinterpret_cast<T*>(out) + channel, results[i] * factor)
                     : store_column(xmx, reinterpret_cast<float*>(out) + channel, results[i] * factor);
    }
  }
};

}  // namespace ferrule::intel
