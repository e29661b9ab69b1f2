// The choice among the delta rule's kernels. Only the device knows the sequences' lengths, so a mixed batch launches
// both the recurrent and the chunked kernels, and each skips the other's sequences.
#pragma once

#include "backends/simt/deltanet/delta_scan.h"
#include "backends/simt/deltanet/delta_steps.h"
#include "backends/simt/deltanet/kda_solve.h"
#include "kernel/define.h"

namespace ferrule::simt {

template <class Simt, class Tile>
void run_delta_chunks(const DeltaChunks& chunks, const Queue& queue) {
  chunks.args.gates_channels() ? SolveChannels<Simt, Tile>::launch(chunks, queue)
                               : SolveChunks<Simt, Tile>::launch(chunks, queue);
  ScanChunks<Simt, Tile>::launch(chunks, queue);
}

template <class Simt>
struct DeltaRule {
  using Chunks = void (*)(const DeltaChunks& chunks, const Queue& queue);

  template <Chunks kChunks>
  static Kernel kernel(const char* name, const DeltaRuleArgs& args, const Queue& queue) {
    return kernel<kChunks>(name, args, queue, DeltaChunks{args, nullptr}.scratch_bytes());
  }

  template <Chunks kChunks>
  static Kernel kernel(const char* name, const DeltaRuleArgs& args, const Queue& queue, size_t scratch_bytes) {
    const int local_bytes = args.gates_channels() ? int{sizeof(typename SolveChannels<Simt, void>::Local)}
                                                  : ScanChunks<Simt, void>::local_bytes(1);
    if (!DeltaChunks::suit(args, queue) || local_bytes > Simt::limits(queue).local_bytes)
      return make_kernel<in_steps>("delta_steps");
    return make_kernel<in_chunks<kChunks>>(name, scratch_bytes);
  }

 private:
  static void launch_steps(const DeltaRuleArgs& args, int least_chunked, const Queue& queue) {
    using Narrow = AnyVectors<1>;
    using Wide = AnyVectors<DeltaRuleArgs::kMaxKeySize / Narrow::kKeySize>;
    const auto launch = [&]<class Vectors>(Vectors) {
      if (args.gates_channels()) return DeltaSteps<Simt, Vectors, true>::launch(args, least_chunked, queue);
      DeltaSteps<Simt, Vectors, false>::launch(args, least_chunked, queue);
    };
    if (UsualVectors<BFloat16>::suit(args)) return launch(UsualVectors<BFloat16>{});
    if (UsualVectors<Half>::suit(args)) return launch(UsualVectors<Half>{});
    args.key_size() <= Narrow::kKeySize ? launch(Narrow{}) : launch(Wide{});
  }

  static void in_steps(const DeltaRuleArgs& args, const Queue& queue) { launch_steps(args, INT32_MAX, queue); }

  template <Chunks kChunks>
  static void in_chunks(const DeltaRuleArgs& args, const Queue& queue) {
    launch_steps(args, DeltaChunks::kTokens, queue);
    kChunks({args, reinterpret_cast<BFloat16*>(queue.scratch)}, queue);
  }
};

}  // namespace ferrule::simt
