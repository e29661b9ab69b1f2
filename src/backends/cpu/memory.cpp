#include "backends/cpu/memory.h"

namespace ferrule::cpu {
namespace {

template <int kBytes>
void copy_elements(const CopyArgs& args, int64_t begin, int64_t end) {
  const int64_t run_length = args.rank > 0 ? args.sizes[0] : 1;
  while (begin < end) {
    const int64_t count = min_of(run_length - begin % run_length, end - begin);
    uint8_t* dense = args.dense + begin * kBytes;
    uint8_t* strided = args.strided_element(begin);
    for (int64_t i = 0; i < count; ++i) {
      uint8_t* here = dense + i * kBytes;
      uint8_t* there = strided + i * args.pitches[0];
      memcpy(args.to_dense ? here : there, args.to_dense ? there : here, kBytes);
    }
    begin += count;
  }
}

}  // namespace

void copy(const CopyArgs& args, const Queue& queue) {
  constexpr int kCostPerElement = 16;
  parallel_for(queue, args.count, kCostPerElement, [&](int64_t begin, int64_t end) {
    if (args.element_bytes == 1) copy_elements<1>(args, begin, end);
    if (args.element_bytes == 2) copy_elements<2>(args, begin, end);
    if (args.element_bytes == 4) copy_elements<4>(args, begin, end);
    if (args.element_bytes == 8) copy_elements<8>(args, begin, end);
  });
}

void copy_rows(const RepackArgs& args, const Queue& queue) {
  parallel_for(queue, args.out.count, args.out.width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) memmove(args.out.row(row), args.weight.bytes.row(row), args.out.width);
  });
}

void fill(const FillArgs& args, const Queue& queue) {
  parallel_for(queue, args.out.count, args.out.width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      uint8_t* bytes = args.out.row(row);
      for (int64_t i = 0; i < args.out.width; ++i) bytes[i] = args.word >> (8 * (i % 4));
    }
  });
}

}  // namespace ferrule::cpu
