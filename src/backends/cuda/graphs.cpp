#include "backends/cuda/graphs.h"

#include "backends/cuda/devices.h"
#include "kernel/define.h"

namespace ferrule::cuda {
namespace {

// Captures on a stream of its own and in relaxed mode, so that the caller's other threads can go on using CUDA.
void* capture(int device, GraphApi::Work work, const void* state) {
  cudaGraphExec_t runnable = nullptr;
  catch_error([&] {
    const DeviceScope scope(device);
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    if (cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed) == cudaSuccess) {
      const bool launched = work(state, stream);
      cudaGraph_t graph = nullptr;
      if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) {
        if (!launched || cudaGraphInstantiateWithFlags(&runnable, graph, 0) != cudaSuccess) runnable = nullptr;
        cudaGraphDestroy(graph);
      }
    }
    cudaStreamDestroy(stream);
    cudaGetLastError();  // Without a graph, the calls still run one by one.
  });
  return runnable;
}

bool is_capturing(const Queue& queue) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const ErrorText error = catch_error([&] {
    const DeviceScope scope(queue.device);
    check(cudaStreamIsCapturing(static_cast<cudaStream_t>(queue.stream), &status));
  });
  return error != nullptr || status != cudaStreamCaptureStatusNone;
}

ErrorText launch(void* graph, const Queue& queue) {
  return catch_error([&] {
    const DeviceScope scope(queue.device);
    check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), static_cast<cudaStream_t>(queue.stream)));
  });
}

void release(void* graph) { cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(graph)); }

}  // namespace

const GraphApi& graph_api() {
  static constexpr GraphApi kApi{capture, is_capturing, launch, release};
  return kApi;
}

}  // namespace ferrule::cuda
