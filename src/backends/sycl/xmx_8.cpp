#include "backends/sycl/primitives/xmx_tile.h"

namespace ferrule::intel {

template void xmx_gemm<8>(const simt::TiledGemmArgs& args, const Queue& queue);
template void xmx_flash<8>(const simt::FlashWork<MlaDecodeArgs>& work, const Queue& queue);
template void xmx_flash<8>(const simt::FlashWork<MlaPrefillArgs>& work, const Queue& queue);
template void xmx_flash<8>(const simt::FlashWork<simt::PagedFlashArgs>& work, const Queue& queue);
template void xmx_index<8>(const simt::IndexBatch& batch, const Queue& queue);
template void xmx_chunks<8>(const simt::DeltaChunks& chunks, const Queue& queue);

}  // namespace ferrule::intel
