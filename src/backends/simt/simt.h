// Kernels in this folder are written once, over a `Simt` class that each GPU back end supplies. They use SYCL's words.
// In CUDA's, a work-group is a block, a sub-group is a warp, local memory is shared memory, and a core is an SM.
//
// A kernel is a struct of plain data with `kMaxThreads` and `operator()(const Simt&) const`. It may also have:
//
//     kCoreThreads       the threads that a core should have registers for
//     kRegisters         or else the most that a thread may have, if that is not 0
//     kWantsRegisters    it should get more registers than usual, on a device that can give them
//     kNeedsRegisters    and the compiler is not to choose
//     kDependentLaunch   programmatic dependent launch: it can start while earlier kernels still run, so every thread
//                        calls `await_earlier_kernels()` before it touches global memory
//     kAwaitsFirst       that wait comes before the next kernel may start, which can then read earlier results at once
//
// The `Simt` class has:
//
//     kLanes                                    the width of a sub-group
//     MatvecTuning, AttentionTuning             how much those kernels keep in flight
//     FusedMatvecTuning, FusedFloatTuning       likewise, for a fused GEMV's quantised and float weights
//     kEarlyAccesses                            whether recurrences spend registers to issue loads and stores early
//     group(), thread(), threads()              the work-group's number, and the place in it
//     sub_group(), lane()
//     local()                                   the work-group's local memory, 16-byte aligned
//     barrier(), sub_group_barrier()
//     shuffle_xor(value, mask)                  every lane of the sub-group must take part
//     max_over_lanes(word)                      likewise
//     load16(address), store16(address, bytes)  aligned
//     load16_once(address)                      of bytes that should push no others out of the caches
//     copy_async(local, global)                 16 aligned bytes; `commit_copies()` closes a batch of them, and
//                                               `await_copies<n>()` waits for all but the newest n batches
//     copy_async_once(local, global)            the same, of bytes that should push no others out of the caches
//     await_earlier_kernels()
//     prefetch(bytes, size)                     a hint, which may come before that wait
//     prefetch_line(address)                    likewise, where each thread has its own
//     dot4(a, b, sum), funnel_shift(low, high, bits), fma(a, b, c), abs(x), atomic_xor(...), atomic_max(...)
//     local_atomic_add(word, value)             returns the word as it was
//     max(a, b)                                 the other, if one is NaN
//     rsqrt(x), log2(x), exp2(x), reciprocal(x) within a few ulp; the last two may flush subnormals
//     cos(x), sin(x)                            likewise, for angles of any size
//     fp8_codes(a, b, c, d)                     a word of their `fp8_code`s
//     limits(queue), launch(queue, grid, kernel)    on the host
#pragma once

#include "base/float16.h"
#include "kernel/backend.h"

namespace ferrule::simt {

using Bytes16 = Array<uint32_t, 4>;

struct Grid {
  int64_t groups;
  int threads;
  int local_bytes = 0;
};

struct Limits {
  int cores;        // SMs, or Xe cores.
  int max_threads;  // In a work-group.
  int local_bytes;  // The most local (shared) memory that a work-group can have.
};

/// Enough threads to hide a work-group's fixed costs, and few enough to fill a core evenly.
inline constexpr int kUsualThreads = 256;

/// The thread's number in the whole grid.
template <class Simt>
FERRULE_INLINE int64_t global_thread(const Simt& simt) {
  return simt.group() * simt.threads() + simt.thread();
}

inline Grid thread_per_item(int64_t items) { return {ceil_div(items, kUsualThreads), kUsualThreads}; }

/// A thread's run of adjacent elements, when a grid covers rows with such runs.
struct RowRun {
  int64_t row;
  int64_t first;
  int64_t count;  // To the row's end, so possibly more than the run's length.
};

template <int kLength, class Simt>
FERRULE_INLINE RowRun row_run(const Simt& simt, int64_t width) {
  const int64_t runs = ceil_div(width, kLength);
  const int64_t row = divide(global_thread(simt), runs);
  const int64_t first = (global_thread(simt) - row * runs) * kLength;
  return {row, first, width - first};
}

inline Grid thread_per_run(int64_t rows, int64_t width, int length) {
  return thread_per_item(rows * ceil_div(width, length));
}

/// Sums over each aligned run of `lanes` lanes, a power of two. Every lane of the run gets the sum.
template <class Simt>
FERRULE_INLINE float sum_over_lanes(const Simt& simt, float value, int lanes = Simt::kLanes) {
  FERRULE_UNROLL
  for (int distance = Simt::kLanes / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value += simt.shuffle_xor(value, distance);
  }
  return value;
}

}  // namespace ferrule::simt
