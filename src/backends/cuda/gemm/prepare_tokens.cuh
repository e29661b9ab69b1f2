// The kernel that runs before either GEMM of token_tiles.h, and writes the tokens in that GEMM's layout. It has
// `kStepWarps` warps for each step of 8 tokens, and four threads for each token.
#pragma once

#include "backends/cuda/gemm/token_tiles.h"
#include "backends/cuda/simt_layer.cuh"

namespace ferrule::cuda {

/// `form.write(simt, to, row, dtype, first, width)` fills `form.octet_bytes()`. `row` is null for a thread with no
/// token.
template <class Form>
struct PrepareTokens {
  static constexpr int kMaxThreads = 128;
  static constexpr bool kDependentLaunch = true;
  static constexpr int kSteps = kMaxThreads / Simt::kLanes / Form::kStepWarps;
  Form form;
  TileWork work;
  Rows x;
  int64_t pairs_per_token;
  Divisor step_groups;
  Divisor octets;

  static void launch(const Form& form, const MatmulArgs& args, const TileWork& work, const Queue& queue) {
    const PrepareTokens kernel{form,
                               work,
                               args.x,
                               args.pairs_per_token,
                               Divisor::of(ceil_div(work.steps, kSteps)),
                               Divisor::of(work.routes.tile_size / 8)};
    Simt::launch(queue, {int64_t{work.tiles} * kernel.octets.value * kernel.step_groups.value, kMaxThreads}, kernel);
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const auto group = static_cast<uint32_t>(simt.group());
    const uint32_t octet_index = step_groups.divide(group);
    const uint32_t tile_index = octets.divide(octet_index);
    const auto octet = static_cast<int>(octet_index - tile_index * octets.value);
    const int step =
        static_cast<int>(group - octet_index * step_groups.value) * kSteps + Simt::sub_group() / Form::kStepWarps;
    if (work.routes.tiles != nullptr) Simt::await_earlier_kernels();
    const simt::PairTile tile = work.tile(tile_index);
    const int place = 8 * octet + Simt::lane() / 4;
    const uint8_t* row =
        place < tile.count ? x.row(divide(work.routes.pair(tile.first + place), pairs_per_token)) : nullptr;
    uint8_t* to =
        work.prepared + ((int64_t{tile_index} * work.steps + step) * octets.value + octet) * form.octet_bytes();
    Simt::await_earlier_kernels();
    if (step < work.steps && 8 * octet < round_up(tile.count, Form::kLeastTokens))
      form.write(simt, to, row, x.dtype, step * kStepValues, work.width);
  }
};

}  // namespace ferrule::cuda
