// Kernels that only move bytes.
#pragma once

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/vectors.h"

namespace ferrule::cpu {

void copy(const CopyArgs& args, const Queue& queue);
void copy_rows(const RepackArgs& args, const Queue& queue);
void fill(const FillArgs& args, const Queue& queue);

template <class Simd>
void read_probe(const ReadProbeArgs& args, const Queue& queue) {
  using Words = typename Simd::Words;
  // Several streams per thread keep more reads in flight than one.
  constexpr int kStreams = 4;
  constexpr int kPrefetchBytes = 1024;
  const int64_t lines = args.bytes / kCacheLine / kStreams;
  parallel_for(queue, lines, kStreams * kCacheLine, [&](int64_t begin, int64_t end) {
    Words bits{};
    for (int64_t line = begin; line < end; ++line) {
      FERRULE_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) {
        const uint8_t* bytes = args.data + (stream * lines + line) * kCacheLine;
        prefetch(bytes, kPrefetchBytes);
        for (size_t at = 0; at < kCacheLine; at += sizeof(Words)) bits ^= load_unaligned<Words>(bytes + at);
      }
    }
    const uint32_t folded = Simd::reduce(bits, [](Words a, Words b) FERRULE_INLINE_LAMBDA { return a ^ b; });
    __atomic_fetch_xor(args.checksum, folded, __ATOMIC_RELAXED);
  });
  for (int64_t at = lines * kStreams * kCacheLine; at < args.bytes; at += 4) {
    *args.checksum ^= load_unaligned<uint32_t>(args.data + at);
  }
}

}  // namespace ferrule::cpu
