#include "conformance/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "base/scalar.h"
#include "conformance/expect.h"
#include "ferrule/device_memory.h"

namespace ferrule::conformance {

Memory::Memory(Device device, size_t size, Edge guarded) : device_(device), size_(size) {
  if (device.type != DeviceType::kCpu) {
    expect_ok(allocate_on_device(device, max_of<size_t>(size, 1), allocation_));
    address_ = allocation_.get();
    return;
  }
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t usable = round_up(size, page);
  const size_t mapped = usable + 2 * page;
  void* pages = mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  expect(pages != MAP_FAILED, "cannot map ", mapped, " bytes");
  allocation_.reset(static_cast<std::byte*>(pages), [mapped](std::byte* start) { munmap(start, mapped); });
  expect(mprotect(allocation_.get() + page, usable, PROT_READ | PROT_WRITE) == 0, "cannot use ", usable, " bytes");
  address_ = allocation_.get() + page + (guarded == Edge::kEnd ? usable - size : 0);
}

void Memory::write(size_t offset, std::span<const uint8_t> bytes) const {
  copy(address_ + offset, bytes.data(), bytes.size());
}

Bytes Memory::read(size_t offset, size_t count) const {
  Bytes bytes(count);
  copy(bytes.data(), address_ + offset, count);
  return bytes;
}

void Memory::copy(void* to, const void* from, size_t count) const {
  if (count == 0) return;
  if (device_.type == DeviceType::kCpu) {
    memcpy(to, from, count);
  } else {
    expect_ok(copy_with_device(device_, to, from, count));
  }
}

}  // namespace ferrule::conformance
