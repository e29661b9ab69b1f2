// Kernels that reduce over a row give it to a team of threads, each of which takes two packs of it at a time.
//
// The team's size depends on the width alone, and all kernels add in the same order. So a row's bits depend neither on
// the other rows, nor on its alignment, nor on what is fused with it.
#pragma once

#include <bit>

#include "backends/simt/primitives/floats.h"

namespace ferrule::simt {

/// The packs that a thread holds in registers.
inline constexpr int kHeldPacks = 2;
/// This many threads take adjacent packs, a cache line of 16-bit values, and then the packs that follow. So all of a
/// thread's values lie in one FP8 group of 128.
inline constexpr int kLineThreads = 8;

/// A thread's place in its team.
struct Member {
  int64_t row;
  int64_t width;  // Zero in a team that has no row.
  int number;
  int team_threads;

  /// The first element of the thread's held pack number `slot`.
  FERRULE_INLINE int at(int slot) const {
    const int line = min_of(team_threads, kLineThreads);
    return (number + (number & -kLineThreads) * (kHeldPacks - 1) + slot * line) * kPack;
  }
  FERRULE_INLINE bool holds(int slot) const { return at(slot) < static_cast<int>(width); }

  /// Calls `visit(at)` for each of the thread's packs, in a row of any width.
  template <class Visit>
  FERRULE_INLINE void for_each_pack(const Visit& visit) const {
    FERRULE_NO_UNROLL
    for (int64_t index = 0; true; ++index) {  // g++ wants a condition after the pragma.
      const int64_t first =
          index / kHeldPacks * team_threads * kHeldPacks * kPack + at(static_cast<int>(index % kHeldPacks));
      if (first >= width) return;
      visit(first);
    }
  }
};

/// How a work-group (block) is divided into teams.
struct Teams {
  static constexpr int kMaxSubGroups = 32;
  /// Small work-groups finish sooner, which keeps a core's occupancy higher.
  static constexpr int kLeastThreads = 128;
  static constexpr int kAheadThreads = 512;
  Divisor threads;  // In a team: a power of two up to a sub-group, or else whole sub-groups.
  int count;
  int64_t rows;
  int64_t width;
  int64_t ahead;  // How many rows on to prefetch.

  template <class Simt>
  static Teams of(const Rows& rows, const Queue& queue) {
    const Limits limits = Simt::limits(queue);
    const int64_t useful = ceil_div(rows.width, kPack * kHeldPacks);
    const auto wanted = static_cast<unsigned>(min_of<int64_t>(useful, limits.max_threads));
    const auto threads =
        static_cast<int>(wanted <= Simt::kLanes ? std::bit_ceil(wanted) : round_up(wanted, Simt::kLanes));
    // Prefetch ahead by half of the rows that the device works on at once. Short rows would need too many prefetches.
    const int64_t ahead = threads >= Simt::kLanes ? limits.cores * kAheadThreads / threads : rows.count;
    return {Divisor::of(threads), max_of(kLeastThreads / threads, 1), rows.count, rows.width, ahead};
  }

  int team_threads() const { return static_cast<int>(threads.value); }

  Grid grid() const {
    return {ceil_div(rows, count), count * team_threads(), static_cast<int>(2 * kMaxSubGroups * sizeof(float))};
  }

  template <class Simt>
  FERRULE_INLINE Member member(const Simt& simt) const {
    const auto team = static_cast<int>(threads.divide(simt.thread()));
    const int64_t row = simt.group() * count + team;
    const auto size = static_cast<int>(threads.value);
    return {row, row < rows ? width : 0, simt.thread() - team * size, size};
  }
};

/// Combines values over `threads` adjacent threads, among which the caller is `number`. Combining with 0 must change
/// nothing. The whole work-group must call it. Beyond a sub-group it uses local memory, so calls must alternate between
/// `kSlot` 0 and 1: one call's barrier frees the other slot.
template <int kSlot, class Simt, class Combine, class OverSubGroup>
FERRULE_INLINE float combine_over(const Simt& simt, float value, int number, int threads, const Combine& combine,
                                  const OverSubGroup& over_sub_group) {
  const auto exchange = [&](int distance)
                            FERRULE_INLINE_LAMBDA { value = combine(value, simt.shuffle_xor(value, distance)); };
  if (threads < Simt::kLanes) {
    if (threads == kLineThreads) [[likely]] {
      FERRULE_UNROLL
      for (int distance = kLineThreads / 2; distance > 0; distance /= 2) exchange(distance);
    } else {
      FERRULE_NO_UNROLL
      for (int distance = threads / 2; distance > 0; distance /= 2) exchange(distance);
    }
    return value;
  }
  value = over_sub_group(value);
  if (threads == Simt::kLanes) return value;
  float* partial = reinterpret_cast<float*>(simt.local()) + kSlot * Teams::kMaxSubGroups;
  if (simt.lane() == 0) partial[simt.sub_group()] = value;
  simt.barrier();
  const unsigned sub_groups = static_cast<unsigned>(threads) / Simt::kLanes;
  partial += static_cast<unsigned>(simt.thread() - number) / Simt::kLanes;
  const auto lane = static_cast<unsigned>(simt.lane());
  value = lane < sub_groups ? partial[lane] : 0.0F;
  if (Simt::kLanes < Teams::kMaxSubGroups && lane + Simt::kLanes < sub_groups)
    value = combine(value, partial[lane + Simt::kLanes]);
  return over_sub_group(value);
}

template <int kSlot = 0, class Simt>
FERRULE_INLINE float sum_over_team(const Simt& simt, float value, const Member& member) {
  return combine_over<kSlot>(
      simt, value, member.number, member.team_threads, [](float a, float b) FERRULE_INLINE_LAMBDA { return a + b; },
      [&](float own) FERRULE_INLINE_LAMBDA { return sum_over_lanes(simt, own); });
}

template <class Simt>
FERRULE_INLINE float largest_over(const Simt& simt, float value, int number, int threads) {
  // Positive floats order as their bits do.
  return combine_over<1>(
      simt, value, number, threads, [&](float a, float b) FERRULE_INLINE_LAMBDA { return simt.max(a, b); },
      [&](float own) FERRULE_INLINE_LAMBDA { return bit_cast<float>(simt.max_over_lanes(bit_cast<uint32_t>(own))); });
}

}  // namespace ferrule::simt
