#include "backends/sycl/primitives/xmx_tile.h"

namespace ferrule::intel {

template void xmx_gemm<16>(const simt::TiledGemmArgs& args, const Queue& queue);
template void xmx_flash<16>(const simt::FlashWork<MlaDecodeArgs>& work, const Queue& queue);
template void xmx_flash<16>(const simt::FlashWork<MlaPrefillArgs>& work, const Queue& queue);
template void xmx_flash<16>(const simt::FlashWork<simt::PagedFlashArgs>& work, const Queue& queue);
template void xmx_index<16>(const simt::IndexBatch& batch, const Queue& queue);
template void xmx_chunks<16>(const simt::DeltaChunks& chunks, const Queue& queue);

}  // namespace ferrule::intel
