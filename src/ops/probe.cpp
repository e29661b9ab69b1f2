#include "ferrule/probe.h"

#include "ops/check.h"
#include "runtime/call.h"
#include "runtime/layout.h"

namespace ferrule {

Status read_probe(const Context& context, const TensorView& checksum, const TensorView& bytes) {
  Check check("read_probe");
  check.tensor("bytes", bytes).dtype("bytes", bytes, {DType::kUInt8});
  check.output("checksum", checksum).dtype("checksum", checksum, {DType::kInt32}).shape("checksum", checksum, {1});
  if (!check) return check.error();
  const int64_t count = bytes.element_count();
  check.that(is_contiguous(bytes) && (reinterpret_cast<uintptr_t>(bytes.data()) | count) % 16 == 0,
             "bytes must be contiguous, with an address and a size that are multiples of 16, got shape ", bytes.shape(),
             " and strides ", bytes.strides());
  if (!check) return check.error();

  Call call(context, "read_probe", bytes.device());
  if (count == 0) return call.run_nothing();
  call.reads(bytes);
  call.reads(checksum);
  call.writes(checksum);
  return call.run(
      ReadProbeArgs{static_cast<uint32_t*>(checksum.data()), static_cast<const uint8_t*>(bytes.data()), count});
}

}  // namespace ferrule
