#include "backends/reference/kernels.h"

namespace ferrule::reference {

void run(const CopyArgs& args, const Queue& /*queue*/) {
  for (int64_t i = 0; i < args.count; ++i) {
    uint8_t* dense = args.dense + i * args.element_bytes;
    uint8_t* strided = args.strided_element(i);
    memcpy(args.to_dense ? dense : strided, args.to_dense ? strided : dense, args.element_bytes);
  }
}

void run(const FillArgs& args, const Queue& /*queue*/) {
  for (int64_t row = 0; row < args.out.count; ++row) {
    for (int64_t i = 0; i < args.out.width; ++i) args.out.row(row)[i] = args.word >> (8 * (i % 4));
  }
}

void run(const ReadProbeArgs& args, const Queue& /*queue*/) {
  for (int64_t at = 0; at < args.bytes; at += 4) *args.checksum ^= load_unaligned<uint32_t>(args.data + at);
}

}  // namespace ferrule::reference
