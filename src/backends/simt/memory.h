// Kernels that only move bytes.
#pragma once

#include "backends/simt/primitives/floats.h"

namespace ferrule::simt {

template <class Simt>
struct Copy {
  static constexpr int kMaxThreads = kUsualThreads;
  CopyArgs args;

  static void run(const CopyArgs& args, const Queue& queue) {
    Simt::launch(queue, thread_per_item(args.count), Copy{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int64_t index = global_thread(simt);
    if (index >= args.count) return;
    if (args.element_bytes == 1) move<uint8_t>(index);
    if (args.element_bytes == 2) move<uint16_t>(index);
    if (args.element_bytes == 4) move<uint32_t>(index);
    if (args.element_bytes == 8) move<uint64_t>(index);
  }

  template <class T>
  FERRULE_INLINE void move(int64_t index) const {
    T* dense = reinterpret_cast<T*>(args.dense) + index;
    T* strided = reinterpret_cast<T*>(args.strided_element(index));
    *(args.to_dense ? dense : strided) = *(args.to_dense ? strided : dense);
  }
};

/// Copies rows of bytes, or repeats a word if there is no source.
template <class Simt>
struct FillRows {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kDependentLaunch = true;
  Rows out;
  Rows source;
  uint32_t word;

  static void copy(const RepackArgs& args, const Queue& queue) { launch({args.out, args.weight.bytes, 0}, queue); }
  static void fill(const FillArgs& args, const Queue& queue) { launch({args.out, {}, args.word}, queue); }
  static void launch(const FillRows& kernel, const Queue& queue) {
    Simt::launch(queue, thread_per_run(kernel.out.count, kernel.out.width, 16), kernel);
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const RowRun run = row_run<16>(simt, out.width);
    simt.await_earlier_kernels();
    if (run.row >= out.count) return;
    uint8_t* to = out.row(run.row) + run.first;
    const uint8_t* from = source.data == nullptr ? nullptr : source.row(run.row) + run.first;
    if (run.count >= 16 && is_aligned(to) && is_aligned(from)) {
      simt.store16(to, from == nullptr ? Bytes16{word, word, word, word} : simt.load16(from));
    } else {
      for (int i = 0; i < min_of<int64_t>(run.count, 16); ++i)
        to[i] = from == nullptr ? word >> (8 * (i % 4)) : from[i];
    }
  }
};

template <class Simt>
struct ReadProbe {
  static constexpr int kMaxThreads = 512;
  static constexpr int kLoadsInFlight = 4;
  ReadProbeArgs args;
  int64_t stride;

  static void run(const ReadProbeArgs& args, const Queue& queue) {
    const Limits limits = Simt::limits(queue);
    const Grid grid{4 * int64_t{limits.cores}, min_of(kMaxThreads, limits.max_threads), kMaxThreads};
    Simt::launch(queue, grid, ReadProbe{args, 16 * grid.groups * grid.threads});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    uint32_t bits = 0;
    for (int64_t first = 16 * global_thread(simt); first < args.bytes; first += kLoadsInFlight * stride) {
      Bytes16 loaded[kLoadsInFlight];
      FERRULE_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        loaded[i] = first + i * stride < args.bytes ? simt.load16(args.data + first + i * stride) : Bytes16{};
      }
      FERRULE_UNROLL
      for (const Bytes16& words : loaded) bits ^= words[0] ^ words[1] ^ words[2] ^ words[3];
    }
    // One atomic for each work-group (block). More would queue up on the one address, and show in the measured time.
    auto* partial = reinterpret_cast<uint32_t*>(simt.local());
    for (int distance = Simt::kLanes / 2; distance > 0; distance /= 2) bits ^= simt.shuffle_xor(bits, distance);
    if (simt.lane() == 0) partial[simt.sub_group()] = bits;
    simt.barrier();
    if (simt.thread() != 0) return;
    for (int other = 1; other < simt.threads() / Simt::kLanes; ++other) bits ^= partial[other];
    simt.atomic_xor(args.checksum, bits);
  }
};

}  // namespace ferrule::simt
