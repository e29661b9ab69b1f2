#pragma once

#include "kernel/backend.h"

namespace ferrule::reference {

const Module& module();

}  // namespace ferrule::reference
