#include "backends/sycl/xmx_engine.h"

template void ferrule::intel::xmx_product<16>(const simt::TileProductArgs& args, const Queue& queue);
