// The second kernel of split-KV, and the launch of a flash kernel together with it.
#pragma once

#include "backends/simt/mla/tile_scheduler.h"
#include "kernel/define.h"

namespace ferrule::simt {

/// Merges the partial results of split-KV, with a team of threads for each pack of a result. With fewer sequences, each
/// has more parts, and the team is larger. A team's threads lie apart, so that neighbouring threads read neighbouring
/// packs.
template <class Simt, class Args>
struct MergeShares {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kDependentLaunch = true;
  static constexpr bool kWantsRegisters = true;
  static constexpr int kPartsAtOnce = Simt::AttentionTuning::kKeys;
  static constexpr int kMaxTeam = 16;

  FlashWork<Args> work;
  int team_size;
  int64_t batches;  // Of packs.
  int64_t groups;

  /// With more sequences than workers, only the sequence that each worker ends in can have parts.
  static FERRULE_HOST_INLINE bool goes_by_worker(const FlashWork<Args>& work) {
    return work.own_slots == 0 && work.args.keys.sequences > work.workers;
  }
  static FERRULE_HOST_INLINE int64_t rows(const FlashWork<Args>& work) {
    return goes_by_worker(work) ? int64_t{work.workers} * work.args.sequence_rows() : work.args.out.count;
  }

  FERRULE_INLINE int64_t sequence_at(int64_t tile) const {
    int64_t first = 0;
    for (int64_t end = work.args.keys.sequences; end - first > 1;) {
      const int64_t middle = (first + end) / 2;
      (work.args.plan[middle] <= tile ? first : end) = middle;
    }
    return first;
  }

  static void launch(const FlashWork<Args>& work, const Queue& queue) {
    const auto wanted = static_cast<uint64_t>(ceil_div<int64_t>(work.workers, 2 * work.args.keys.sequences));
    // The team sets the order of the sums.
    const int size = work.own_slots > 0 ? 2 : min_of(static_cast<int>(std::bit_ceil(wanted)), int{kMaxTeam});
    const int64_t batches = ceil_div(rows(work) * ceil_div(work.args.out.width, kPack) * size, kMaxThreads);
    // With this many sequences, perhaps none has parts. Idle work-groups would then outlast the decode.
    const bool may_be_whole = 2 * work.args.keys.sequences > work.workers;
    const int64_t groups = may_be_whole ? min_of<int64_t>(batches, 4 * Simt::limits(queue).cores) : batches;
    Simt::launch(queue, {groups, kMaxThreads, size > 1 ? int{sizeof(Sum)} * kMaxThreads : 0},
                 MergeShares{work, size, batches, groups});
  }

  struct Sum {
    Pack values{};
    float largest = no_score();
    float total = 0;

    FERRULE_INLINE void raise(const Simt& simt, float other) {
      const float before = largest;
      largest = simt.max(largest, other);
      const float factor = simt.exp2((before - score_base(largest)) * kLog2E);
      total *= factor;
      values = values * filled<kPack>(factor);
    }
  };

  FERRULE_INLINE void operator()(const Simt& simt) const {
    // The plan is read before the wait. That is safe: the previous kernel has read the plan too, and must not let this
    // one start before the plan is ready.
    const auto shares = work.shares();
    if (work.own_slots == 0 && shares.whole > 0) return simt.group() == 0 ? simt.await_earlier_kernels() : void();
    FERRULE_NO_UNROLL
    for (int64_t batch = simt.group(); batch < batches; batch += groups) {
      merge(simt, shares, batch);
      if (team_size > 1) simt.barrier();
    }
  }

  FERRULE_INLINE void merge(const Simt& simt, const typename FlashWork<Args>::Shares& shares, int64_t batch) const {
    const Args& args = work.args;
    const int64_t packs = ceil_div(args.out.width, kPack);
    const int teams = kMaxThreads / team_size;
    const int64_t item = batch * teams + (simt.thread() & (teams - 1));
    const int64_t own_row = min_of(divide(item, packs), rows(work) - 1);
    const int64_t channel = (item - own_row * packs) * kPack;
    const int64_t index = divide(own_row, args.sequence_rows());
    const int member = simt.thread() / teams;
    const bool is_own = work.own_slots > 0;
    const int64_t sequence = goes_by_worker(work) ? sequence_at((index + 1) * shares.tiles) : index;
    const int64_t row = own_row + (sequence - index) * args.sequence_rows();
    const auto worker_of = [&](int64_t tile) FERRULE_INLINE_LAMBDA {
      return static_cast<int>(min_of<int64_t>(divide(max_of<int64_t>(tile, 0), shares.tiles), work.workers - 1));
    };
    const KeyRange seen = is_own ? args.seen_keys(sequence) : KeyRange{};
    const int length = seen.end - seen.begin;
    const int first =
        is_own ? static_cast<int>(sequence) * work.own_slots : worker_of(work.tiles_of(sequence, shares).begin);
    const int last =
        is_own ? first + (length - 1) / work.own_part_keys(length) : worker_of(work.tiles_of(sequence, shares).end - 1);
    const bool merges = last > first && channel < args.out.width && (!goes_by_worker(work) || first == index);

    Sum sum;
    simt.await_earlier_kernels();
    FERRULE_NO_UNROLL
    for (int worker = first + member; merges && worker <= last; worker += kPartsAtOnce * team_size) {
      Pack values[kPartsAtOnce];
      float lses[kPartsAtOnce];
      FERRULE_UNROLL
      for (int i = 0; i < kPartsAtOnce; ++i) {
        const int other = min_of(worker + i * team_size, last);
        const float* partial =
            work.partial(is_own ? other : 2 * other + (other == first ? 1 : 0), row - sequence * args.sequence_rows());
        values[i] = Stored<float, kPack>::load(simt, partial + channel).values();
        lses[i] = partial[work.pitch() - 1];
      }
      // This has no branch, since the compiler would move the loads behind one.
      float largest = no_score();
      FERRULE_UNROLL
      for (int i = 0; i < kPartsAtOnce; ++i) {
        lses[i] = worker + i * team_size > last ? no_score() : lses[i];
        largest = simt.max(largest, lses[i]);
      }
      sum.raise(simt, largest);
      FERRULE_UNROLL
      for (int i = 0; i < kPartsAtOnce; ++i) {
        const float weight = simt.exp2((lses[i] - score_base(sum.largest)) * kLog2E);
        sum.total += weight;
        sum.values = sum.values + values[i] * filled<kPack>(weight);
      }
    }
    if (team_size > 1) add_team(simt, sum, merges && member == 0);
    if (!merges || member != 0) return;
    const float lse = sum.largest + simt.log2(sum.total) / kLog2E;
    float factor = sum.total == 0 ? 0 : 1 / sum.total;
    if constexpr (Args::kHasOptions) factor *= args.share_beside_sink(simt, row, lse);
    store_floats(simt, args.out.row(row), args.out.dtype, channel, sum.values * filled<kPack>(factor),
                 args.out.width - channel);
    if (channel == 0) *args.lse.template row<float>(row) = lse;
  }

  FERRULE_INLINE void add_team(const Simt& simt, Sum& sum, bool leads) const {
    const int teams = kMaxThreads / team_size;
    auto* sums = reinterpret_cast<Sum*>(simt.local());
    sums[simt.thread()] = sum;
    simt.barrier();
    if (!leads) return;
    float largest = no_score();
    for (int member = 1; member < team_size; ++member)
      largest = simt.max(largest, sums[simt.thread() + member * teams].largest);
    sum.raise(simt, largest);
    for (int member = 1; member < team_size; ++member) {
      const Sum& other = sums[simt.thread() + member * teams];
      const float weight = simt.exp2((other.largest - score_base(sum.largest)) * kLog2E);
      sum.total += other.total * weight;
      sum.values = sum.values + other.values * filled<kPack>(weight);
    }
  }
};

template <class Args>
template <class Simt>
void FlashWork<Args>::finish(const Queue& queue) const {
  if (has_parts()) MergeShares<Simt, Args>::launch(*this, queue);
}

/// `Body` has `work_for(args, queue)`, and `launch(work, queue)`.
template <class Simt, class Body, class Args>
void run_flash(const Args& args, const Queue& queue) {
  const auto work = Body::work_for(flash_view(args), queue);
  Body::launch(work, queue);
  work.template finish<Simt>(queue);
}

template <class Simt, class Body, class Args>
Kernel flash_kernel(const char* name, const Args& args, const Queue& queue) {
  return make_kernel<run_flash<Simt, Body, Args>>(name, Body::work_for(flash_view(args), queue).scratch_bytes());
}

}  // namespace ferrule::simt
