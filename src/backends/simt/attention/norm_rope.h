// The RMS norms of the heads of q, k and v, and then RoPE, as one launch.
//
// A head has the team of the norm's own kernel, so it gets the same bits. It passes from the norm to the rotation
// through local (shared) memory.
#pragma once

#include "backends/simt/attention/rope.h"
#include "backends/simt/norm/row_sources.h"

namespace ferrule::simt {

template <class Simt, class T>
struct NormRope : Rope<Simt, T> {
  using Rope<Simt, T>::args;
  static constexpr int kMaxThreads = Teams::kLeastThreads;
  static constexpr int kThreadBytes = kHeldPacks * kPack * sizeof(float);

  struct Norm {
    Rows x;  // If it does not exist, those heads have no norm.
    const uint8_t* weight;
    DType weight_dtype;
    float weight_offset;
    float eps;
  };

  Norm norms[NormRopeArgs::kParts];
  Teams teams;
  float inverse_width;

  static Teams teams_of(const RopeArgs& rope, const Queue& queue) {
    return Teams::of<Simt>(Rows::dense(nullptr, rope.q.dtype, rope.cos.count * rope.token_heads(), rope.q.width),
                           queue);
  }

  static void run(const NormRopeArgs& args, const Queue& queue) {
    NormRope kernel{{args.rope}, {}, teams_of(args.rope, queue), 1.0F / static_cast<float>(args.rope.q.width)};
    for (int part = 0; part < NormRopeArgs::kParts; ++part) {
      const NormArgs& norm = args.norms[part];
      kernel.norms[part] = {norm.x, norm.weight.data, norm.weight.dtype, norm.weight_offset, norm.eps};
    }
    Simt::launch(queue, {kernel.teams.grid().groups, kMaxThreads, kMaxThreads * kThreadBytes}, kernel);
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const Member member = teams.member(simt);
    const int64_t row = min_of(member.row, teams.rows - 1);
    const int64_t token = divide(row, args.token_heads());
    const int64_t index = row - token * args.token_heads();
    const int part = (index >= args.heads ? 1 : 0) + (index >= args.heads + args.key_heads ? 1 : 0);
    const Norm& norm = norms[part];
    const uint8_t* x =
        norm.x.row(part == 0 ? token * args.heads + index : (token + 1 - part) * args.key_heads + index - args.heads);
    uint8_t* local = simt.local() + (simt.thread() - member.number) * kThreadBytes;
    const DType dtype = args.q.dtype;
    simt.await_earlier_kernels();

    RopeArgs::Head head = args.head(token, index);
    Pack values[kHeldPacks] = {};
    Pack gains[kHeldPacks];
    float squares = 0;
    FERRULE_UNROLL
    for (int slot = 0; slot < kHeldPacks; ++slot) {
      gains[slot] = filled<kPack>(1);
      if (!norm.x.exists() || !member.holds(slot)) continue;
      values[slot] = load_pack<T>(simt, x, dtype, member.at(slot), kPack);
      if (norm.weight != nullptr)
        gains[slot] = load_floats<kPack>(simt, norm.weight, norm.weight_dtype, member.at(slot)) +
                      filled<kPack>(norm.weight_offset);
    }
    FERRULE_UNROLL
    for (const Pack& pack : values) squares = add_squares(simt, squares, pack);
    const float scale = simt.rsqrt(simt.fma(sum_over_team(simt, squares, member), inverse_width, norm.eps));
    FERRULE_UNROLL
    for (int slot = 0; slot < kHeldPacks; ++slot) {
      if (!norm.x.exists() || !member.holds(slot)) continue;
      const Pack results = values[slot] * filled<kPack>(scale) * gains[slot];
      store_pack<T>(simt, local, dtype, member.at(slot), results, kPack);
      store_pack<T>(simt, const_cast<uint8_t*>(head.from), dtype, member.at(slot), results, kPack);
    }
    simt.sub_group_barrier();
    if (norm.x.exists()) head.from = local;
    const RowRun run{row, member.number * kPack, args.cos.width / 2 - member.number * kPack};
    if (member.row == row && run.count > 0) this->rotate(simt, token, head, run);
  }
};

template <class Simt>
Kernel norm_rope_kernel(const NormRopeArgs& args, const Queue& queue) {
  bool suits =
      args.rope.q.width % kPack == 0 && NormRope<Simt, void>::teams_of(args.rope, queue).team_threads() <= Simt::kLanes;
  for (const NormArgs& norm : args.norms) suits &= norm.x.aligned_to(16);
  if (!suits) return {};
  return visit_rope_type(args.rope, [&]<class T> { return make_kernel<NormRope<Simt, T>::run>("norm_rope"); });
}

}  // namespace ferrule::simt
