#pragma once

#include <string_view>

#include "kernel/backend.h"

namespace ferrule::ascend {

/// The ops that the back end has. It must be asked for no other's kernels.
inline constexpr std::string_view kOps[] = {"rms_norm", "add_rms_norm", "add_rms_norm_", "gated_rms_norm",
                                            "layer_norm"};

const Module& module();

}  // namespace ferrule::ascend
