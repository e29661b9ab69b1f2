#pragma once

#include "ferrule/context.h"
#include "ferrule/tensor.h"

namespace ferrule {

/// Reads `bytes` as fast as the device can, for benchmarks to measure the read ceiling.
/// `bytes` is contiguous uint8, 16-byte aligned, and a multiple of 16 long.
/// The XOR of its 32-bit words is XORed into `checksum` (int32 [1]), so that no read can be left out.
FERRULE_API Status read_probe(const Context& context, const TensorView& checksum, const TensorView& bytes);

}  // namespace ferrule
