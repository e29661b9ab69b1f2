// What tests may call in the mock of CANN, beyond the functions that the back end uses.
#pragma once

#include "backends/ascend/acl.h"

#pragma GCC visibility push(default)

extern "C" {
aclError aclrtCreateContext(aclrtContext* context, int32_t device);
aclError aclrtCreateStream(aclrtStream* stream);
}

namespace ferrule::mock_cann {

struct Controls {
  /// Counts down with each handle that is made and each phase of an op. The call that finds 0 fails.
  int calls_before_fault = -1;
  /// Every op asks for this much more workspace.
  uint64_t extra_workspace = 0;
  /// A reduction's last bits depend on the number of rows, which CANN's documents allow.
  bool sums_depend_on_batch = false;
};

struct Counts {
  int handles = 0;  // Tensors, scalars, arrays and executors that are alive.
  int launches = 0;
  bool is_started = false;  // By aclInit.
};

Controls& controls();
Counts& counts();

}  // namespace ferrule::mock_cann

#pragma GCC visibility pop
