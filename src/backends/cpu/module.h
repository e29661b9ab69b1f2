#pragma once

#include "kernel/backend.h"

namespace ferrule::cpu {

const Module& module();

}  // namespace ferrule::cpu
