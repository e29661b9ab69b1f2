#include "backends/reference/kernels.h"

namespace ferrule::reference {

void run(const FusedMatmulArgs& args, const Queue& queue) {
  if (args.norm.out.exists()) run(args.norm, queue);
  if (args.route.ids.exists()) run(args.route, queue);
  for (int part = 0; part < args.part_count; ++part) {
    run(args.parts[part].product, queue);
    if (args.parts[part].sum.out.exists()) run(args.parts[part].sum, queue);
  }
  if (args.gate.out.exists()) run(args.gate, queue);
  if (args.has_rope()) run(args.rope, queue);
}

void run(const NormRopeArgs& args, const Queue& queue) {
  for (const NormArgs& norm : args.norms) {
    if (norm.out.exists()) run(norm, queue);
  }
  run(args.rope, queue);
}

}  // namespace ferrule::reference
