// Grouped-query attention (GQA) for few queries, bound by memory bandwidth, after Flash-Decoding: split-KV across
// work-groups (blocks), and a second kernel to merge the parts.
//
// A work-group takes a token, a few heads that share their keys, and one part of those keys. Within it, a team of lanes
// takes one key at a time, straight into registers, and keeps an online softmax of its own until the end.
#pragma once

#include "backends/simt/attention/tanh.h"
#include "backends/simt/norm/teams.h"
#include "kernel/define.h"

namespace ferrule::simt {

/// What does not depend on the dtype.
struct AttentionWork {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kDependentLaunch = true;
  static constexpr bool kWantsRegisters = true;
  static constexpr int kMaxParts = 32;

  AttentionArgs args;
  KeySplit split;

  /// Splits the keys so that there are about `core_groups` work-groups for each core (SM), if each takes `heads` heads.
  template <class Simt>
  static KeySplit split_of(const AttentionArgs& args, int heads, int core_groups, const Queue& queue) {
    const int64_t groups = args.planned_tokens(queue.is_batch_invariant) * args.key_heads * ceil_div(args.group, heads);
    const int64_t wanted = int64_t{core_groups} * Simt::limits(queue).cores / groups;
    // A large batch then has parts too, and short ones would cost it much.
    const int least_keys = (queue.is_batch_invariant ? 4 : 1) * KeySplit::kStep;
    return {static_cast<int>(min_of<int64_t>(max_of<int64_t>(wanted, 1), kMaxParts)), static_cast<int>(args.q.width),
            least_keys};
  }

  /// What a work-group takes.
  struct Share {
    int64_t token;
    int64_t first_row;
    int heads;
    int part;
    const uint8_t* keys;
    const uint8_t* values;
    const uint8_t* mask;
  };

  FERRULE_INLINE Share share_of(int64_t group, int heads) const {
    const int64_t head_groups = ceil_div(args.group, heads);
    const int64_t unit = divide(group, split.parts);
    const int64_t cache_head = divide(unit, head_groups);
    const int64_t token = divide(cache_head, args.key_heads);
    const int64_t key_head = cache_head - token * args.key_heads;
    const int64_t first_head = (unit - cache_head * head_groups) * heads;
    return {token,
            args.first_row(token, key_head) + first_head,
            static_cast<int>(min_of<int64_t>(args.group - first_head, heads)),
            static_cast<int>(group - unit * split.parts),
            args.first_slot(args.keys, token, key_head),
            args.first_slot(args.values, token, key_head),
            args.mask.exists() ? args.mask.row(token) : nullptr};
  }

  template <class Simt>
  FERRULE_INLINE float score_of(const Simt& simt, float product) const {
    if (args.softcap == 0) return product * (args.scale * kLog2E);
    return tanh_of(simt, product * (args.scale / args.softcap)) * args.softcap * kLog2E;
  }

  /// The sink's share of the softmax's denominator. It has no value, and so can join last. If its power overflows, the
  /// result is 0, as it should be. A query with no key keeps its total of 0, which `store` goes by.
  template <class Simt>
  FERRULE_INLINE float sink_share(const Simt& simt, int64_t row, float largest) const {
    return args.sinks.exists() && largest != no_score() ? simt.exp2(args.sink(row) * kLog2E - largest) : 0.0F;
  }

  FERRULE_INLINE void store(int64_t token, int64_t row, int channel, float sum, float total) const {
    float result = sum / total;
    if (total == 0) result = args.fits(divide(token, args.sequence_tokens)) ? 0.0F : quiet_nan();
    store_float(args.out.row(row), args.out.dtype, channel, result);
  }
};

/// Merges the partial results of split-KV, with a thread for each result.
template <class Simt>
struct MergeParts : AttentionWork {
  static constexpr int kPartsAtOnce = 4 * Simt::AttentionTuning::kKeys;

  static void launch(const AttentionWork& work, const Queue& queue) {
    if (work.split.parts > 1)
      Simt::launch(queue, thread_per_item(work.args.out.count * work.split.width), MergeParts{work});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int64_t row = divide(global_thread(simt), split.width);
    const auto channel = static_cast<int>(global_thread(simt) - row * split.width);
    const int64_t token = divide(row, args.key_heads * args.group);
    simt.await_earlier_kernels();
    if (row >= args.out.count) return;
    float largest = no_score();
    float sum = 0;
    float total = 0;
    // The first loads are issued before it is known which parts are used.
    int parts = 1;
    FERRULE_NO_UNROLL
    for (int first = 0; first < parts; first += kPartsAtOnce) {
      float loaded[kPartsAtOnce][3];
      FERRULE_UNROLL
      for (int i = 0; i < kPartsAtOnce; ++i) {
        const float* partial = split.partial(row, min_of(first + i, split.parts - 1));
        loaded[i][0] = partial[channel];
        loaded[i][1] = partial[split.width];
        loaded[i][2] = partial[split.width + 1];
      }
      parts = split.used(args.visible(token));
      const float before = largest;
      FERRULE_UNROLL
      for (int i = 0; i < kPartsAtOnce; ++i) largest = first + i < parts ? simt.max(largest, loaded[i][1]) : largest;
      const float factor = simt.exp2(before - score_base(largest));
      sum *= factor;
      total *= factor;
      FERRULE_UNROLL
      for (int i = 0; i < kPartsAtOnce; ++i) {
        if (first + i >= parts) continue;
        const float weight = simt.exp2(loaded[i][1] - score_base(largest));
        sum = simt.fma(weight, loaded[i][0], sum);
        total = simt.fma(weight, loaded[i][2], total);
      }
    }
    store(token, row, channel, sum, total + sink_share(simt, row, largest));
  }
};

/// A lane holds `kPacks` packs of a head. `kWhole` means that rows are aligned, and whole packs. Other rows are
/// converted to floats.
template <class Simt, class T, int kPacks, bool kWhole>
struct Attention : AttentionWork {
  using Raw = Stored<T, kPack>;
  static constexpr int kHeads = kWhole ? max_of(Simt::AttentionTuning::kHeads / kPacks, 1) : 1;
  static constexpr int kKeys = kWhole ? max_of(Simt::AttentionTuning::kKeys / kPacks, 1) : 1;

  int team_lanes;

  static Kernel kernel(const AttentionArgs& args, const Queue& queue) {
    return make_kernel<run>("decode_attention", split_of<Simt>(args, kHeads, 1, queue).bytes(args.out.count));
  }

  static void run(const AttentionArgs& args, const Queue& queue) {
    AttentionWork work{args, split_of<Simt>(args, kHeads, 1, queue)};
    work.split.partials = reinterpret_cast<float*>(queue.scratch);
    const auto lanes = static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(args.q.width, kPacks * kPack))));
    const int local_floats = kHeads * (kMaxThreads * kPacks * kPack + 2 * kMaxThreads / lanes);
    const int64_t groups = args.tokens * args.key_heads * ceil_div(args.group, kHeads) * work.split.parts;
    Simt::launch(queue, {groups, kMaxThreads, local_floats * 4}, Attention{work, lanes});
    MergeParts<Simt>::launch(work, queue);
  }

  struct Head {
    Pack query[kWhole ? kPacks : 1];
    Pack sums[kPacks];
    float largest;
    float total;
  };

  FERRULE_INLINE int channel(const Simt& simt, int pack) const {
    return ((simt.thread() & (team_lanes - 1)) + pack * team_lanes) * kPack;
  }

  FERRULE_INLINE Raw load(const Simt& simt, const uint8_t* row, int pack, bool exists) const {
    const int at = channel(simt, pack);
    if (!exists || at >= split.width) return {};
    if constexpr (kWhole) {
      return Raw::load(simt, reinterpret_cast<const T*>(row) + at);
    } else {
      return Raw::round(load_floats<kPack>(simt, row, args.q.dtype, at, split.width - at));
    }
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const auto [token, first_row, head_count, part, keys, values, mask] = share_of(simt.group(), kHeads);
    simt.await_earlier_kernels();

    Head heads[kHeads];
    FERRULE_UNROLL
    for (int h = 0; h < kHeads; ++h) {
      heads[h] = {{}, {}, no_score(), 0.0F};
      FERRULE_UNROLL
      for (int pack = 0; kWhole && pack < kPacks; ++pack)
        heads[h].query[pack] = load(simt, args.q.row(first_row + min_of(h, head_count - 1)), pack, true).values();
    }
    const KeyRange visible = args.visible(token);
    if (part >= split.used(visible)) return;
    const KeyRange range = split.part(visible, part);
    const int teams = kMaxThreads / team_lanes;
    const int team = simt.thread() / team_lanes;
    FERRULE_NO_UNROLL
    for (int first = range.begin; first < range.end; first += teams * kKeys)
      add_keys(simt, heads, args.q.row(first_row), keys, values, mask, first + team, teams, range.end);
    finish(simt, heads, token, first_row, head_count, part);
  }

  FERRULE_INLINE void add_keys(const Simt& simt, Head* heads, const uint8_t* query, const uint8_t* keys,
                               const uint8_t* values, const uint8_t* mask, int first, int step, int end) const {
    Raw key_packs[kKeys][kPacks];
    Raw value_packs[kKeys][kPacks];
    bool sees[kKeys];
    const auto load_value = [&](int64_t key, int pack) FERRULE_INLINE_LAMBDA {
      return load(simt, values + key * args.values.pitches[0], pack, key < end);
    };
    FERRULE_UNROLL
    for (int k = 0; k < kKeys; ++k) {
      const int64_t key = first + k * step;
      sees[k] = key < end && (mask == nullptr || mask[key] != 0);
      FERRULE_UNROLL
      for (int pack = 0; kWhole && pack < kPacks; ++pack) {
        key_packs[k][pack] = load(simt, keys + key * args.keys.pitches[0], pack, key < end);
        value_packs[k][pack] = load_value(key, pack);
      }
    }
    float probabilities[kHeads][kKeys];
    FERRULE_UNROLL
    for (int h = 0; h < kHeads; ++h) {
      FERRULE_UNROLL
      for (int k = 0; k < kKeys; ++k) {
        probabilities[h][k] = 0;
        FERRULE_UNROLL
        for (int i = 0; kWhole && i < kPacks * kPack; ++i)
          probabilities[h][k] =
              simt.fma(heads[h].query[i / kPack][i % kPack], key_packs[k][i / kPack][i % kPack], probabilities[h][k]);
      }
    }
    // Converted rows would not fit the registers, so they pass through a pack at a time.
    FERRULE_NO_UNROLL
    for (int pack = 0; !kWhole && pack < kPacks; ++pack) {
      const Raw key = load(simt, keys + first * args.keys.pitches[0], pack, first < end);
      const Pack products = key.values() * load(simt, query, pack, true).values();
      FERRULE_UNROLL
      for (const float product : products.items) probabilities[0][0] += product;
    }
    // All dot products take each shuffle step together, so that their latencies overlap.
    FERRULE_NO_UNROLL
    for (int distance = team_lanes / 2; distance > 0; distance /= 2) {
      FERRULE_UNROLL
      for (int i = 0; i < kHeads * kKeys; ++i)
        probabilities[i / kKeys][i % kKeys] += simt.shuffle_xor(probabilities[i / kKeys][i % kKeys], distance);
    }
    FERRULE_UNROLL
    for (int h = 0; h < kHeads; ++h) {
      float largest = heads[h].largest;
      FERRULE_UNROLL
      for (int k = 0; k < kKeys; ++k) {
        probabilities[h][k] = sees[k] ? score_of(simt, probabilities[h][k]) : no_score();
        largest = simt.max(largest, probabilities[h][k]);
      }
      rescale(simt, heads[h], largest);
      FERRULE_UNROLL
      for (int k = 0; k < kKeys; ++k) {
        probabilities[h][k] = simt.exp2(probabilities[h][k] - score_base(largest));
        heads[h].total += probabilities[h][k];
      }
    }
    FERRULE_UNROLL
    for (int k = 0; k < kKeys; ++k) {
      if (!sees[k]) continue;
      FERRULE_UNROLL
      for (int pack = 0; pack < kPacks; ++pack) {
        if constexpr (!kWhole) value_packs[k][pack] = load_value(first, pack);
        FERRULE_UNROLL
        for (int i = 0; i < kHeads * kPack; ++i) {
          float& sum = heads[i / kPack].sums[pack][i % kPack];
          sum = simt.fma(probabilities[i / kPack][k], value_packs[k][pack][i % kPack], sum);
        }
      }
    }
  }

  static FERRULE_INLINE void rescale(const Simt& simt, Head& head, float largest) {
    const float factor = simt.exp2(head.largest - score_base(largest));
    head.largest = largest;
    head.total *= factor;
    FERRULE_UNROLL
    for (Pack& sums : head.sums) sums = sums * filled<kPack>(factor);
  }

  /// Merges the teams' softmaxes in local (shared) memory.
  FERRULE_INLINE void finish(const Simt& simt, Head* heads, int64_t token, int64_t first_row, int head_count,
                             int part) const {
    const int teams = kMaxThreads / team_lanes;
    const int team = simt.thread() / team_lanes;
    const int pitch = team_lanes * kPacks * kPack;
    const bool leads = channel(simt, 0) == 0;
    auto* sums = reinterpret_cast<float*>(simt.local());
    float* largests = sums + kHeads * teams * pitch;
    float* totals = largests + kHeads * teams;
    FERRULE_UNROLL
    for (int h = 0; h < kHeads; ++h) {
      if (leads) largests[h * teams + team] = heads[h].largest;
    }
    simt.barrier();
    FERRULE_UNROLL
    for (int h = 0; h < kHeads; ++h) {
      float largest = no_score();
      for (int other = 0; other < teams; ++other) largest = simt.max(largest, largests[h * teams + other]);
      rescale(simt, heads[h], largest);
      if (simt.thread() == 0 && split.parts == 1 && h < head_count)
        heads[h].total += sink_share(simt, first_row + h, largest);
      if (leads) totals[h * teams + team] = heads[h].total;
      if (simt.thread() == 0 && split.parts > 1 && h < head_count)
        split.partial(first_row + h, part)[split.width] = largest;
      FERRULE_UNROLL
      for (int pack = 0; pack < kPacks; ++pack)
        Stored<float, kPack>::round(heads[h].sums[pack])
            .store(simt, sums + (h * teams + team) * pitch + channel(simt, pack));
    }
    simt.barrier();
    FERRULE_NO_UNROLL
    for (int index = simt.thread(); index < head_count * split.width; index += kMaxThreads) {
      const int h = index / split.width;
      const int at = index - h * split.width;
      float sum = 0;
      float total = 0;
      for (int other = h * teams; other < (h + 1) * teams; ++other) {
        sum += sums[other * pitch + at];
        total += totals[other];
      }
      if (split.parts == 1) {
        store(token, first_row + h, at, sum, total);
      } else {
        split.partial(first_row + h, part)[at] = sum;
        if (at == 0) split.partial(first_row + h, part)[split.width + 1] = total;
      }
    }
  }
};

template <class Simt>
Kernel attention_kernel(const AttentionArgs& args, const Queue& queue) {
  constexpr int kPackSpan = Simt::kLanes * kPack;
  const bool is_whole =
      args.q.width % kPack == 0 && args.q.aligned_to(16) && args.keys.aligned_to(16) && args.values.aligned_to(16);
  if (!is_whole || args.q.width > 2 * kPackSpan)
    return Attention<Simt, float, AttentionArgs::kMaxHeadSize / kPackSpan, false>::kernel(args, queue);
  return visit_float_type(args.q.dtype, [&]<class T>(T) {
    return args.q.width <= kPackSpan ? Attention<Simt, T, 1, true>::kernel(args, queue)
                                     : Attention<Simt, T, 2, true>::kernel(args, queue);
  });
}

}  // namespace ferrule::simt
