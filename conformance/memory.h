#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "ferrule/tensor.h"

namespace ferrule::conformance {

using Bytes = std::vector<std::uint8_t>;

/// A NaN in every float type, and an absurd index.
inline constexpr std::uint8_t kCanary = 0xff;

/// Memory with nothing usable after its last byte, or before its first. On the host that is an unmapped page; on a
/// GPU it is the edge of the allocation, which the device's sanitizer watches.
class Memory {
 public:
  enum class Edge : std::uint8_t { kStart, kEnd };

  Memory(Device device, std::size_t size, Edge guarded = Edge::kEnd);

  std::byte* address() const { return address_; }
  std::size_t size() const { return size_; }
  void write(std::size_t offset, std::span<const std::uint8_t> bytes) const;
  Bytes read(std::size_t offset, std::size_t count) const;

 private:
  void copy(void* to, const void* from, std::size_t count) const;

  Device device_;
  std::size_t size_;
  std::shared_ptr<std::byte> allocation_;
  std::byte* address_;
};

}  // namespace ferrule::conformance
