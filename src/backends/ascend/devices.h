#pragma once

#include "backends/ascend/acl.h"
#include "kernel/backend.h"

namespace ferrule::ascend {

/// Why the back end cannot run on the queue's device, or null.
ErrorText problem(const Queue& queue);

const DeviceApi& device_api();

/// Makes a device the thread's current one, on which aclnn works. A thread that had none keeps it afterwards.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  aclrtContext previous_ = nullptr;
};

}  // namespace ferrule::ascend
