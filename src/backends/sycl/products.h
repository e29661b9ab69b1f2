// The tile products, each built in a file of its own, since each compiles only for some GPUs.
#pragma once

#include "backends/simt/tile_product.h"

namespace ferrule::intel {

using Product = void (*)(const simt::TileProductArgs& args, const Queue& queue);

template <int kLanes>
void sub_group_product(const simt::TileProductArgs& args, const Queue& queue);

template <int kColumns>
void xmx_product(const simt::TileProductArgs& args, const Queue& queue);

}  // namespace ferrule::intel
