// What the GEMMs with tiles of tokens share. Where it is needed, a first kernel prepares the tiles in the workspace, in
// steps of 128 values of K. A second multiplies them with weight rows, which its warps stream from memory.
#pragma once

#include "backends/cuda/primitives/tensor_map.h"
#include "backends/simt/moe/sort_by_expert.h"

namespace ferrule::cuda {

inline constexpr int kTileRows = 16;
inline constexpr int kStepValues = 128;
/// K is padded, and split among warps or blocks, in multiples of this.
inline constexpr int kSplitValues = 256;

/// The most tokens that one matrix is likely to get. For experts it is twice the mean, since their shares vary, and a
/// second tile costs as much as the first.
inline int64_t busy_share(const MatmulArgs& args) {
  return args.has_experts ? 2 * args.out.count / args.experts : args.out.count;
}

/// What one launch works on.
struct TileWork {
  Rows weight;
  int64_t rows;  // Of a matrix.
  int width;
  int steps;
  bool whole_pieces;
  simt::Routes routes;
  int first_tile;
  int tiles;
  uint8_t* prepared;

  FERRULE_INLINE simt::PairTile tile(uint32_t index) const { return routes.tile(first_tile + static_cast<int>(index)); }
};

/// How the weight comes to shared memory.
struct WeightSource {
  TensorMap map;
  bool has_map;  // TMA copies the weight. Otherwise threads do, with `cp.async`.

  static WeightSource of(const MatmulArgs& args, int stage_pitch, int stage_rows, const Queue& queue) {
    const std::optional<TensorMap> map = map_weight(args, stage_pitch, stage_rows, queue);
    return {map.value_or(TensorMap{}), map.has_value()};
  }
};

/// Cuts a call into launches whose prepared tokens fit the workspace.
class TileLaunches {
 public:
  TileLaunches(const MatmulArgs& args, int tile_size, int step_bytes)
      : args_(args),
        tile_size_(tile_size),
        steps_(static_cast<int>(round_up(args.x.width, kSplitValues) / kStepValues)),
        tile_bytes_(int64_t{steps_} * step_bytes),
        most_(routes_from(0, nullptr)) {
    constexpr int64_t kPreparedBytes = 160 << 20;
    // No launch has more blocks than a `Divisor` can take.
    const int64_t fitting = max_of<int64_t>(
        min_of(kPreparedBytes / max_of<int64_t>(tile_bytes_, 1), Divisor::kLimit / (args.out.width + 256)), 1);
    launch_tiles_ = static_cast<int>(ceil_div(most_.tile_count, ceil_div<int64_t>(most_.tile_count, fitting)));
  }

  int steps() const { return steps_; }
  int64_t tiles() const { return most_.tile_count; }
  size_t scratch_bytes() const { return round_up(most_.bytes(args_) + launch_tiles_ * tile_bytes_, kScratchAlignment); }

  /// Sorts the pairs of a token and an expert, and calls `launch(work)` for each run of tiles.
  template <class Simt, class Launch>
  void for_each(const Queue& queue, const Launch& launch) const {
    const Rows& weight = args_.weight.bytes;
    TileWork work{weight,
                  args_.out.width,
                  static_cast<int>(args_.x.width),
                  steps_,
                  weight.in_whole_pieces(),
                  {},
                  0,
                  0,
                  queue.scratch + most_.bytes(args_)};
    for (int64_t first_pair = 0; first_pair < args_.out.count; first_pair += most_.pairs) {
      work.routes = routes_from(first_pair, queue.scratch);
      simt::Route<Simt>::launch(args_, work.routes, queue);
      for (work.first_tile = 0; work.first_tile < work.routes.tile_count; work.first_tile += launch_tiles_) {
        work.tiles = min_of(launch_tiles_, work.routes.tile_count - work.first_tile);
        launch(work);
      }
    }
  }

 private:
  simt::Routes routes_from(int64_t first_pair, uint8_t* scratch) const {
    return simt::Routes::of(args_, first_pair, min_of(args_.out.count - first_pair, simt::Routes::kMaxPairs),
                            tile_size_, scratch);
  }

  const MatmulArgs& args_;
  int tile_size_;
  int steps_;
  int64_t tile_bytes_;
  simt::Routes most_;
  int launch_tiles_;
};

}  // namespace ferrule::cuda
