// The kernels around latent attention: the cache's rows, the plan, and the merge.
#pragma once

#include "backends/simt/flash_work.h"

namespace ferrule::simt {

/// `load_floats`, for FP8 codes too.
template <class Simt>
FERRULE_INLINE Pack load_values(const Simt& simt, const uint8_t* row, DType dtype, int64_t first,
                                int64_t count = kPack) {
  if (dtype != DType::kFloat8E4M3) return load_floats<kPack>(simt, row, dtype, first, count);
  uint64_t codes = 0;
  if (count >= kPack && reinterpret_cast<uintptr_t>(row + first) % kPack == 0) {
    codes = *reinterpret_cast<const uint64_t*>(row + first);
  } else {
    FERRULE_NO_UNROLL
    for (int i = 0; i < kPack && i < count; ++i) codes |= uint64_t{row[first + i]} << (8 * i);
  }
  Pack values;
  FERRULE_UNROLL
  for (int i = 0; i < kPack; ++i) values[i] = fp8_value(static_cast<uint32_t>(codes >> (8 * i)));
  return values;
}

/// A thread for each pack of either half of a row.
template <class Simt>
struct WriteCache {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kStartsEarly = true;
  WriteCacheArgs args;
  int64_t latent_span;

  static void run(const WriteCacheArgs& args, const Queue& queue) {
    const int64_t span = round_up(args.latent.width, kPack);
    Simt::launch(queue, thread_per_run(args.tokens, span + args.k_rope.width, kPack), WriteCache{args, span});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const RowRun run = row_run<kPack>(simt, latent_span + args.k_rope.width);
    simt.await_earlier_kernels();
    if (run.row >= args.tokens) return;
    const int64_t slot = args.slots[run.row];
    const bool is_latent = run.first < latent_span;
    const int64_t first = is_latent ? run.first : run.first - latent_span;
    const int64_t count = is_latent ? args.latent.width - first : run.count;
    const Pack values = load_floats<kPack>(simt, is_latent ? args.latent.row(run.row) : args.k_rope.row(run.row),
                                           is_latent ? args.latent.dtype : args.k_rope.dtype, first, count);
    if (slot < 0 || slot >= args.cache.slots()) return;
    uint8_t* row = args.cache.slot(slot);
    const int64_t at = is_latent ? first : args.latent.width + first;
    if (args.cache.scale == nullptr) return store_floats(simt, row, args.cache.dtype, at, values, count);
    const float scale = *args.cache.scale;
    FERRULE_UNROLL
    for (int i = 0; i < kPack; ++i) {
      if (i < count) row[at + i] = static_cast<uint8_t>(fp8_code(values[i] / scale));
    }
  }
};

/// A sub-group for each row.
template <class Simt>
struct GatherCache {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kStartsEarly = true;
  GatherCacheArgs args;

  static void run(const GatherCacheArgs& args, const Queue& queue) {
    Simt::launch(queue, thread_per_item(args.out.count * Simt::kLanes), GatherCache{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const PagedKeys& keys = args.keys;
    const int64_t row = global_thread(simt) / Simt::kLanes;
    simt.await_earlier_kernels();
    const int64_t sequence = last_at_most(simt, keys.sequences + 1, row,
                                          [&](int64_t each) FERRULE_INLINE_LAMBDA { return args.starts[each]; });
    if (row >= args.out.count) return;
    const bool is_padding = sequence == keys.sequences;
    const auto key = static_cast<int>(row - args.starts[sequence]);
    const int64_t page = !is_padding && keys.fits(sequence) ? keys.page(sequence, keys.column(key)) : -1;
    const Pack scale = filled<kPack>(scale_or_one(keys.cache.scale));
    FERRULE_NO_UNROLL
    for (int64_t at = simt.lane() * kPack; at < args.out.width; at += Simt::kLanes * kPack) {
      const int64_t count = args.out.width - at;
      Pack values = filled<kPack>(is_padding ? 0.0F : quiet_nan());
      if (keys.exists(page)) values = load_values(simt, keys.row_in(page, key), keys.cache.dtype, at, count) * scale;
      store_floats(simt, args.out.row(row), args.out.dtype, at, values, count);
    }
  }
};

/// One work-group, in which each thread has a run of the sequences.
template <class Simt>
struct Plan {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kStartsEarly = true;
  static constexpr int kSubGroups = kMaxThreads / Simt::kLanes;
  PlanArgs args;

  struct Local {
    int64_t sums[kSubGroups];
    uint32_t largest[kSubGroups];
  };

  static void run(const PlanArgs& args, const Queue& queue) {
    Simt::launch(queue, {1, kMaxThreads, sizeof(Local)}, Plan{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    Local& local = *reinterpret_cast<Local*>(simt.local());
    const int64_t each = ceil_div(args.sequences, kMaxThreads);
    const int64_t first = simt.thread() * each;
    const int64_t end = min_of(first + each, args.sequences);
    simt.await_earlier_kernels();
    int64_t sum = 0;
    uint32_t largest = 0;
    for (int64_t i = first; i < end; ++i) {
      sum += args.cost(i);
      largest = max_of<uint32_t>(largest, args.cost(i));
    }
    int64_t before = 0;
    FERRULE_UNROLL
    for (int distance = 1; distance < Simt::kLanes; distance *= 2) {
      const int64_t other = simt.shuffle_xor(sum, distance);
      before += (simt.lane() & distance) != 0 ? other : 0;
      sum += other;
    }
    largest = simt.max_over_lanes(largest);
    if (simt.lane() == 0) {
      local.sums[simt.sub_group()] = sum;
      local.largest[simt.sub_group()] = largest;
    }
    simt.barrier();
    for (int other = 0; other < simt.sub_group(); ++other) {
      before += local.sums[other];
      largest = max_of(largest, local.largest[other]);
    }
    for (int64_t i = first; i < end; ++i) {
      args.out[i] = before;
      before += args.cost(i);
    }
    if (simt.thread() < kMaxThreads - 1) return;
    args.out[args.sequences] = before;
    args.out[args.sequences + 1] = largest;
  }
};

/// A team of lanes for each row, so that all have read an lse before one of them may overwrite it.
template <class Simt>
struct Merge {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kStartsEarly = true;
  static constexpr bool kWantsRegisters = true;
  MergeArgs args;
  int team_lanes;

  static void run(const MergeArgs& args, const Queue& queue) {
    const auto lanes = static_cast<int>(
        std::bit_ceil<uint64_t>(min_of<int64_t>(ceil_div(args.result.out.width, kPack), Simt::kLanes)));
    Simt::launch(queue, thread_per_item(args.result.lse.count * lanes), Merge{args, lanes});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const Rows& out = args.result.out;
    const int64_t row = divide(global_thread(simt), team_lanes);
    const int member = simt.lane() & (team_lanes - 1);
    const bool exists = row < args.result.lse.count;
    simt.await_earlier_kernels();
    const float lses[] = {exists ? args.parts[0].lse_of(row) : 0, exists ? args.parts[1].lse_of(row) : 0};
    simt.sub_group_barrier();
    if (!exists) return;
    const float base = score_base(simt.max(lses[0], lses[1]));
    const float weights[] = {simt.exp2((lses[0] - base) * kLog2E), simt.exp2((lses[1] - base) * kLog2E)};
    const float total = weights[0] + weights[1];
    if (member == 0) *args.result.lse.row<float>(row) = base + simt.log2(total) / kLog2E;
    FERRULE_NO_UNROLL
    for (int64_t at = member * kPack; at < out.width; at += team_lanes * kPack) {
      Pack sums{};
      FERRULE_UNROLL
      for (int i = 0; i < 2; ++i) {
        if (lses[i] == no_score()) continue;
        sums = sums + load_floats<kPack>(simt, args.parts[i].out.row(row), out.dtype, at, out.width - at) *
                          filled<kPack>(weights[i] / total);
      }
      store_floats(simt, out.row(row), out.dtype, at, sums, out.width - at);
    }
  }
};

}  // namespace ferrule::simt
