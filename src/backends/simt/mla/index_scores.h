// The first kernel of DeepSeek's lightning indexer: the scores of the keys that some tokens see.
//
// Tile: all heads of one token, which stay in local (shared) memory, by 16 keys for each of 4 sub-groups (warps).
//
// Pipeline: one stage for each sub-group, so only the queries need a barrier.
#pragma once

#include "backends/simt/primitives/tile.h"
#include "backends/simt/primitives/values.h"

namespace ferrule::simt {

/// The tokens whose scores are in the workspace together.
struct IndexBatch {
  static constexpr int kSubGroups = 4;

  IndexerArgs args;
  float* scores;
  int64_t first_token;
  int64_t tokens;
  int token_groups;  // The work-groups that take turns with a token's keys.

  FERRULE_INLINE float* scores_of(int64_t token) const { return scores + (token - first_token) * args.keys.capacity; }

  /// A key on a page that does not exist ranks first, so that its bad slot is passed on.
  FERRULE_INLINE void set_score(int64_t token, int key, float score) const {
    const PagedKeys& keys = args.keys;
    scores_of(token)[key] = keys.exists(keys.page(args.sequence(token), keys.column(key))) ? score : quiet_nan();
  }

  static FERRULE_INLINE float term(float product, float weight) { return weight * (product < 0 ? 0 : product); }

  FERRULE_HOST_INLINE int pitch() const { return static_cast<int>(args.q.width) + kPack; }
  /// The weights, a tile of floats for each sub-group, the queries, and each sub-group's keys.
  static constexpr int kFloats = IndexerArgs::kMaxHeads + kSubGroups * kTileSide * kTileSide;
  int tile_bytes() const {
    return 4 * kFloats + 2 * (round_up(args.heads(), kTileSide) + kSubGroups * kTileSide) * pitch();
  }

  static bool suits_tiles(const IndexerArgs& args, const Limits& limits) {
    const PagedCache& cache = args.keys.cache;
    return args.q.dtype != DType::kFloat32 && (cache.dtype == args.q.dtype || cache.dtype == DType::kFloat8E4M3) &&
           args.q.width % kTileSide == 0 && args.q.aligned_to(16) && cache.aligned_to(16) &&
           IndexBatch{args, nullptr, 0, 0, 0}.tile_bytes() <= limits.local_bytes;
  }
};

template <class Simt, class Tile>
struct IndexTiles : IndexBatch {
  using T = typename Tile::Value;
  static constexpr int kMaxThreads = kSubGroups * Simt::kLanes;
  static constexpr bool kDependentLaunch = true;
  static constexpr bool kWantsRegisters = true;
  static constexpr int kSide = kTileSide;
  static constexpr int kRowLanes = 8;

  static void launch(const IndexBatch& batch, const Queue& queue) {
    Simt::launch(queue, {batch.tokens * batch.token_groups, kMaxThreads, batch.tile_bytes()}, IndexTiles{batch});
  }

  template <class Row>
  FERRULE_INLINE void load(const Simt& simt, T* to, DType dtype, const Row& row_of) const {
    FERRULE_UNROLL
    for (int pass = 0; pass < kSide; pass += Simt::kLanes / kRowLanes) {
      const int row = pass + simt.lane() / kRowLanes;
      const uint8_t* from = row_of(row);
      FERRULE_NO_UNROLL
      for (int at = simt.lane() % kRowLanes * kPack; at < args.q.width; at += kRowLanes * kPack)
        copy_as_operand(simt, to + row * pitch() + at, from, dtype, at);
    }
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int64_t index = divide(simt.group(), token_groups);
    const int64_t token = first_token + index;
    const auto first_key = static_cast<int>(simt.group() - index * token_groups) * kSubGroups * kSide;
    auto* weights = reinterpret_cast<float*>(simt.local());
    auto* queries = reinterpret_cast<T*>(weights + kFloats);
    T* keys = queries + (round_up(args.heads(), kSide) + simt.sub_group() * kSide) * pitch();
    float* room = weights + IndexerArgs::kMaxHeads + simt.sub_group() * kSide * kSide;
    simt.await_earlier_kernels();
    const int visible = args.visible(token);
    if (visible <= args.out.width || first_key >= visible) return;
    // Rows past the last head repeat it, with a weight of 0.
    for (int top = simt.sub_group() * kSide; top < args.heads(); top += kSubGroups * kSide)
      load(simt, queries + top * pitch(), args.q.dtype, [&](int row) FERRULE_INLINE_LAMBDA {
        return args.q.row(token * args.heads() + min_of(top + row, args.heads() - 1));
      });
    for (int head = simt.thread(); head < IndexerArgs::kMaxHeads; head += kMaxThreads)
      weights[head] = head < args.heads() ? load_float(args.weights.row(token), args.weights.dtype, head) : 0.0F;
    settle(simt);

    FERRULE_NO_UNROLL
    for (int first = first_key + simt.sub_group() * kSide; first < visible;
         first += token_groups * kSubGroups * kSide) {
      load(simt, keys, args.keys.cache.dtype, [&](int row) FERRULE_INLINE_LAMBDA {
        return args.keys.row(args.sequence(token), min_of(first + row, visible - 1));
      });
      simt.commit_copies();
      simt.template await_copies<0>();
      simt.sub_group_barrier();
      multiply(simt, queries, keys, weights, room);
      for (int key = simt.lane(); key < min_of(visible - first, int{kSide}); key += Simt::kLanes) {
        float score = 0;
        FERRULE_UNROLL
        for (int row = 0; row < kSide; ++row) score += room[row * kSide + key];
        set_score(token, first + key, score);
      }
      simt.sub_group_barrier();
    }
  }

  /// Leaves a tile in `room` whose columns sum to the keys' scores.
  FERRULE_INLINE void multiply(const Simt& simt, T* queries, T* keys, const float* weights, float* room) const {
    Array<float, kSide * kSide / Simt::kLanes> totals{};
    const float scale = scale_or_one(args.keys.cache.scale);
    FERRULE_NO_UNROLL
    for (int top = 0; top < args.heads(); top += kSide) {
      Tile tile(simt);
      tile.template add<true>(simt, {queries + top * pitch(), pitch(), kSide}, {keys, pitch(), kSide},
                              static_cast<int>(args.q.width) / kSide, {room, kSide});
      int i = 0;
      tile.for_each(simt, [&](float& sum, int row, int /*column*/)
                              FERRULE_INLINE_LAMBDA { totals[i++] += term(sum * scale, weights[top + row]); });
    }
    int i = 0;
    Tile(simt).for_each(simt, [&](float& /*sum*/, int row, int column)
                                  FERRULE_INLINE_LAMBDA { room[row * kSide + column] = totals[i++]; });
    simt.sub_group_barrier();
  }
};

/// For any dtypes, size and alignment, with a thread for each key.
template <class Simt>
struct IndexRows : IndexBatch {
  static constexpr int kMaxThreads = kSubGroups * Simt::kLanes;
  static constexpr bool kDependentLaunch = true;

  static void launch(const IndexBatch& batch, const Queue& queue) {
    Simt::launch(queue, {batch.tokens * batch.token_groups, kMaxThreads}, IndexRows{batch});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int64_t index = divide(simt.group(), token_groups);
    const int64_t token = first_token + index;
    simt.await_earlier_kernels();
    const int end = args.visible(token) > args.out.width ? args.visible(token) : 0;
    FERRULE_NO_UNROLL
    for (int key = static_cast<int>(simt.group() - index * token_groups) * kMaxThreads + simt.thread(); key < end;
         key += token_groups * kMaxThreads) {
      const uint8_t* row = args.keys.row(args.sequence(token), key);
      float score = 0;
      FERRULE_NO_UNROLL
      for (int head = 0; head < args.heads(); ++head) {
        score += term(dot_of_rows(simt, args.q.row(token * args.heads() + head), args.q.dtype, row,
                                  args.keys.cache.dtype, args.q.width) *
                          scale_or_one(args.keys.cache.scale),
                      load_float(args.weights.row(token), args.weights.dtype, head));
      }
      set_score(token, key, score);
    }
  }
};

}  // namespace ferrule::simt
