#pragma once

#include "kernel/backend.h"

namespace ferrule::cuda {

const GraphApi& graph_api();

}  // namespace ferrule::cuda
