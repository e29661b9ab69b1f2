// The launches of the fused product: sort the pairs, arrange the tokens, multiply, and add up the splits.
#include "backends/cuda/fused_matmul.h"

#include "backends/cuda/fused_layout.h"
#include "backends/cuda/simt_layer.cuh"
#include "backends/simt/memory.h"
#include "kernel/define.h"

namespace ferrule::cuda {
using simt::Routes;
int tune(const char* name, int usual) { const char* v = getenv(name); return v && *v ? atoi(v) : usual; }

/// A warp for 8 tokens of a step. A thread moves a quarter of each of a token's four slices.
struct Arrange {
  static constexpr int kMaxThreads = 128;
  static constexpr bool kStartsEarly = true;
  static constexpr int kWarps = kMaxThreads / Simt::kLanes;
  Rows x;
  int64_t pairs_per_token;
  Routes routes;
  int first_tile;
  int steps;
  Divisor step_groups;
  Divisor octets;
  uint8_t* arranged;

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const auto group = static_cast<uint32_t>(simt.group());
    const uint32_t octet_index = step_groups.divide(group);
    const uint32_t tile_index = octets.divide(octet_index);
    const auto octet = static_cast<int>(octet_index - tile_index * octets.value);
    const int step = static_cast<int>(group - octet_index * step_groups.value) * kWarps + Simt::sub_group();
    const int token = Simt::lane() / 4;
    const int quarter = Simt::lane() % 4;
    Simt::await_earlier_kernels();
    const simt::PairTile tile = routes.tile(first_tile + static_cast<int>(tile_index));
    if (8 * octet >= tile.count || step >= steps) return;

    const bool has_token = 8 * octet + token < tile.count;
    const uint8_t* row = x.row(has_token ? divide(routes.pair(tile.first + 8 * octet + token), pairs_per_token) : 0);
    const int first = step * kStepValues + 8 * quarter;
    const auto has_slice = [&](int slice) { return has_token && first + 32 * slice < x.width; };
    simt::Bytes16 slices[4] = {};
    if (x.dtype == DType::kBFloat16 && simt::is_aligned(row)) {
      FERRULE_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (has_slice(i)) slices[i] = Simt::load16(row + 2 * (first + 32 * i));
      }
    } else {
      FERRULE_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (has_slice(i)) slices[i] = simt::as_operand(simt::load_floats<8>(simt, row, x.dtype, first + 32 * i)).pieces[0];
      }
    }
    uint8_t* to = arranged + ((int64_t{tile_index} * steps + step) * octets.value + octet) * kOctetBytes + 16 * token;
    FERRULE_UNROLL
    for (int i = 0; i < 4; ++i) Simt::store16(to + (4 * quarter + i) * kMatrixBytes, {slices[0][i], slices[1][i], slices[2][i], slices[3][i]});
  }
};

struct AddSplits {
  static constexpr int kMaxThreads = 64;
  static constexpr bool kStartsEarly = true;
  static constexpr int kRun = 8;
  static constexpr int kAtOnce = 8;
  Rows sums;
  int splits;
  Rows out;

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const simt::RowRun run = simt::row_run<kRun>(simt, out.width);
    uint8_t* to = out.row(run.row);
    const float* from = sums.row<float>(run.row) + run.first;
    Simt::await_earlier_kernels();
    if (run.row >= out.count) return;
    Array<float, kRun> total{};
    for (int first = 0; first < splits; first += kAtOnce) {
      simt::Stored<float, kRun> parts[kAtOnce] = {};
      FERRULE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < splits) parts[i] = parts[i].load(simt, from + (first + i) * out.count * sums.width);
      }
      FERRULE_UNROLL
      for (const auto& part : parts) total = simt::operator+(total, part.values());
    }
    simt::store_floats(simt, to, out.dtype, run.first, total, run.count);
  }
};

namespace {

struct Plan {
  int tile_size;
  FusedKernel kernel;
  int header_bytes;
  int warps;
  int token_stages = 0;
  int steps;
  int64_t row_tiles;
  int splits = 1;
  int split_steps;
  int64_t routed_pairs;  // At a time.
  int64_t launch_tiles;
  size_t routes_bytes;
  size_t sums_bytes = 0;

  Plan(const MatmulArgs& args, const Queue& queue) {
    const DeviceFacts& device = facts(queue.device);
    choose_tile(args);
    steps = static_cast<int>(round_up(args.x.width, kSplitValues) / kStepValues);
    routed_pairs = min_of(args.out.count, Routes::kMaxPairs);
    const Routes routes = Routes::of(args, 0, routed_pairs, tile_size, nullptr);
    routes_bytes = routes.bytes(args);

    // Large work-groups halve the traffic in tokens. Two small ones share a core, and overlap their starts and ends.
    warps = tune("FT_WARPS", tile_size == 128 && args.out.width > 8 * kWarpRows ? 16 : 8);
    if (local_bytes() > device.limits.local_bytes) warps = 8;
    const int core_groups = warps == 8 && tile_size < 128 ? 2 : 1;
    if (device.has_wgmma) {
      const int room = (device.limits.local_bytes - kReservedBytes * (core_groups - 1)) / core_groups - local_bytes();
      token_stages = min_of(room / stage_bytes(), kMaxTokenStages);
    }
    row_tiles = ceil_div(args.out.width, warps * kWarpRows);
    if (!args.has_experts) choose_splits(row_tiles * routes.tile_count, int64_t{device.limits.cores} * core_groups);
    splits = args.has_experts ? 1 : tune("FT_SPLITS", splits);
    constexpr int kUnit = kSplitValues / kStepValues;
    split_steps = round_up(ceil_div(steps, splits), kUnit);
    splits = ceil_div(steps, split_steps);
    if (splits > 1) sums_bytes = splits * args.out.count * round_up(args.out.width, 64) * sizeof(float);

    constexpr int64_t kArrangedBytes = 160 << 20;
    const int64_t fitting = min_of(kArrangedBytes / tile_bytes(), (Divisor::kLimit - 1) / (row_tiles * splits));
    launch_tiles = ceil_div<int64_t>(routes.tile_count, ceil_div<int64_t>(routes.tile_count, max_of<int64_t>(fitting, 1)));
  }

  int stage_bytes() const { return tile_size / 8 * kOctetBytes; }
  int64_t tile_bytes() const { return int64_t{steps} * stage_bytes(); }
  /// `LocalBlock` reads a little before and after a block.
  int local_bytes() const { return header_bytes + token_stages * stage_bytes() + warps * kernel.warp_ring_bytes + 16; }
  size_t scratch_bytes() const { return routes_bytes + sums_bytes + launch_tiles * tile_bytes(); }

 private:
  static constexpr int kReservedBytes = 1024;  // By the driver, for each work-group.

  template <int kTokens>
  void use_tile(QuantType type) {
    tile_size = kTokens;
    kernel = fused_kernel<kTokens>(type);
    header_bytes = sizeof(FusedHeader<kTokens>);
  }

  void choose_tile(const MatmulArgs& args) {
    // An expert's share varies, and one that spills into a second tile costs double.
    const int64_t usual = tune("FT_TILE", args.has_experts ? 2 * args.out.count / max_of<int64_t>(args.experts, 1) : args.out.count);
    if (usual <= 16) return use_tile<16>(args.weight.type);
    if (usual <= 64) return use_tile<64>(args.weight.type);
    use_tile<128>(args.weight.type);
  }

  /// Splits rows where that fills the chip better. Each costs about two steps, for its start and its sums.
  void choose_splits(int64_t groups, int64_t places) {
    constexpr int kMaxSplits = 16;
    constexpr int kMaxWaves = 3;  // Bounds the memory for sums too.
    const int overhead = 2 + tile_size / 32;
    const auto cost = [&](int count) {
      const int64_t each = round_up(ceil_div(steps, count), kSplitValues / kStepValues) + overhead;
      return ceil_div(groups * count, places) * each + (count > 1 ? overhead : 0);
    };
    for (int count = 2; count <= kMaxSplits && groups * count <= kMaxWaves * places; ++count) {
      if (cost(count) < cost(splits)) splits = count;
    }
  }
};

void multiply(const MatmulArgs& args, const Queue& queue) {
  const Plan plan(args, queue);
  const Rows sums = Rows::dense(queue.scratch + plan.routes_bytes, DType::kFloat32, plan.splits * args.out.count, round_up(args.out.width, 64));
  uint8_t* arranged = sums.data + plan.sums_bytes;
  const Rows& out = plan.splits > 1 ? sums : args.out;
  FusedArgs fused{args.weight.bytes, args.out.width, static_cast<int>(args.x.width), plan.steps, args.weight.bytes.in_whole_pieces(), {}, 0, arranged,
                  Divisor::of(plan.row_tiles), Divisor::of(plan.splits), plan.split_steps, plan.token_stages, tune("FT_PREF", 1024), out,
                  out.width % 2 == 0 && out.aligned_to(2 * size_of(out.dtype))};
  const Divisor step_groups = Divisor::of(ceil_div(plan.steps, Arrange::kWarps));
  const Divisor octets = Divisor::of(plan.tile_size / 8);

  for (int64_t first_pair = 0; first_pair < args.out.count; first_pair += plan.routed_pairs) {
    fused.routes = Routes::of(args, first_pair, min_of(plan.routed_pairs, args.out.count - first_pair), plan.tile_size, queue.scratch);
    simt::Route<Simt>::launch(args, fused.routes, queue);
    for (fused.first_tile = 0; fused.first_tile < fused.routes.tile_count; fused.first_tile += static_cast<int>(plan.launch_tiles)) {
      const int64_t tiles = min_of<int64_t>(plan.launch_tiles, fused.routes.tile_count - fused.first_tile);
      Simt::launch(queue, {tiles * octets.value * step_groups.value, Arrange::kMaxThreads},
                   Arrange{args.x, args.pairs_per_token, fused.routes, fused.first_tile, plan.steps, step_groups, octets, arranged});
      plan.kernel.launch(fused, {tiles * plan.splits * plan.row_tiles, plan.warps * Simt::kLanes, plan.local_bytes()}, queue);
    }
  }
  if (plan.splits == 1) return;
  const int64_t runs = args.out.count * ceil_div(args.out.width, AddSplits::kRun);
  Simt::launch(queue, {ceil_div(runs, AddSplits::kMaxThreads), AddSplits::kMaxThreads}, AddSplits{sums, plan.splits, args.out});
}

}  // namespace

Kernel fused_matmul(const MatmulArgs& args, const Queue& queue) {
  return make_kernel<multiply>("fused_matmul", Plan(args, queue).scratch_bytes());
}

}  // namespace ferrule::cuda
