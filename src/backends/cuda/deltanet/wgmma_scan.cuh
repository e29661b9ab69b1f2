// `ScanChunks` of delta_chunks.h on Hopper, with `wgmma`, over chunks that were solved into the workspace.
//
// Tile: one or two strips of strip.cuh, by a chunk of 32 tokens, through one segment of segments.cuh.
//
// Pipeline: five stages of shared memory. In a producer warp group, two warps fetch the chunks with TMA, since one
// could not issue the copies fast enough. One warp for each strip writes the results.
#pragma once

#include "backends/cuda/deltanet/segments.cuh"

namespace ferrule::cuda {

template <class T, bool kGatesChannels>
struct WgmmaScan : simt::DeltaChunks {
  static constexpr int kStages = 5;
  static constexpr int kMaxThreads = (kMaxStrips + 1) * kWarpGroup;
  static constexpr int kCoreThreads = kMaxThreads;
  static constexpr bool kDependentLaunch = true;
  static constexpr bool kReadsCopies = kGatesChannels || std::is_same_v<T, Half>;

  struct SharedStorage {
    ChunkStage stages[kStages];
    Mbarrier full[kStages];
    Mbarrier done[kStages];
    Mbarrier empty[kStages];
  };

  struct Place {
    Sequence sequence;  // Only the segment's tokens.
    int any_head;       // It counts through all sequences.
    int head;
    int segment;
    int first_block;
    int first_strip;  // Those of P follow those of the state.
    bool is_last;
    bool has_values;
    bool has_results;
  };

  TensorMap keys;
  TensorMap queries;
  TensorMap values;
  TensorMap solved_rows;
  Segments segments;
  int64_t out_pitch;  // From token to token.
  bool is_second_pass;
  int strips;  // In a block. Two share their keys, but one alone ends a long sequence sooner.

  static void launch(const DeltaChunks& chunks, const Segments& segments, const Queue& queue) {
    const DeltaRuleArgs& args = chunks.args;
    const auto map = [&](const Rows& rows) {
      return kReadsCopies ? map_copies(chunks, queue) : map_chunks(rows, args.heads / args.heads_a_key, queue);
    };
    WgmmaScan kernel{chunks,
                     map(args.k),
                     map(args.q),
                     map_chunks(args.v, args.heads, queue),
                     map_solved(chunks, queue),
                     segments,
                     args.out.row(args.heads) - args.out.data,
                     false,
                     1};
    kernel.launch_pass(queue);
    if (segments.count == 1) return;
    JoinSegments::launch(args, segments, queue);
    kernel.is_second_pass = true;
    kernel.launch_pass(queue);
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    if (const int stage = Simt::thread(); stage < kStages) {
      shared().full[stage].reset(2);
      shared().done[stage].reset(strips * kWarpGroup);
      shared().empty[stage].reset(strips * Simt::kLanes);
    }
    Simt::barrier();
    Simt::await_earlier_kernels();
    Place place;
    if (!find_place(simt, place)) return;
    if (const int role = warp_group(); role < strips) {
      set_registers<224>();
      scan(place, role);
    } else {
      set_registers<56>();
      if (warp() < strips) {
        write(place);
      } else if (Simt::thread() % kWarpGroup == 2 * Simt::kLanes) {
        feed_keys(place);
      } else if (Simt::thread() % kWarpGroup == 3 * Simt::kLanes) {
        feed_values(place);
      }
    }
  }

 private:
  static FERRULE_INLINE SharedStorage& shared() { return *reinterpret_cast<SharedStorage*>(aligned_shared()); }
  static FERRULE_INLINE int warp() { return Simt::sub_group() % 4; }

  FERRULE_HOST_INLINE int pass_segments() const { return max_of(segments.count - 1, 1); }
  FERRULE_HOST_INLINE int head_strips() const {
    return (segments.count > 1 && !is_second_pass ? segments.rows : args.value_size()) / cuda::kStripRows;
  }

  void launch_pass(const Queue& queue) {
    const int64_t all_strips = args.pool.runs.count * args.heads * pass_segments() * head_strips();
    strips = all_strips > Simt::limits(queue).cores && head_strips() % kMaxStrips == 0 ? kMaxStrips : 1;
    // It asks for all shared memory. An SM keeps its split of L1 until it is idle, so the next kernel would have less.
    Simt::launch(queue, {all_strips / strips, (strips + 1) * kWarpGroup, Simt::limits(queue).local_bytes}, *this);
  }

  /// False if the block has no work.
  FERRULE_INLINE bool find_place(const Simt& simt, Place& place) const {
    const int head_blocks = head_strips() / strips;
    const int64_t number = divide(simt.group(), head_blocks);
    place.first_strip = static_cast<int>(simt.group() - number * head_blocks) * strips;
    place.any_head = static_cast<int>(divide(number, pass_segments()));
    place.segment = static_cast<int>(number - int64_t{place.any_head} * pass_segments()) + (is_second_pass ? 1 : 0);
    const int index = place.any_head / args.heads;
    place.head = place.any_head - index * args.heads;
    Sequence& sequence = place.sequence = args.pool.sequence(index);
    if (!takes(sequence) || place.segment >= segments.used(sequence)) return false;
    const int each = segments.tokens_each(sequence);
    place.is_last = place.segment + 1 == segments.used(sequence);
    place.has_values = place.first_strip * cuda::kStripRows < args.value_size();
    place.has_results = is_second_pass || place.segment == 0;
    place.first_block = static_cast<int>(args.pool.runs.first_block(index, kTokens)) + place.segment * (each / kTokens);
    sequence.begin += place.segment * each;
    sequence.end = sequence.begin + min_of(sequence.length(), each);
    return place.has_results ? place.has_values : !place.is_last;
  }

  /// Calls `fetch(stage, its barrier, first token, row in the workspace)` for each chunk, once its stage is free.
  template <class Fetch>
  FERRULE_INLINE void feed(const Place& place, int atoms, const Fetch& fetch) const {
    int row = (place.first_block * args.heads + place.head) * kTokens;
    RingPlace ring;
    FERRULE_NO_UNROLL
    for (int first = place.sequence.begin; first < place.sequence.end; first += kTokens, ring.advance(kStages)) {
      shared().empty[ring.stage].await(ring.parity ^ 1);
      shared().full[ring.stage].expect(atoms * ChunkTile::kAtomBytes);
      fetch(shared().stages[ring.stage], shared().full[ring.stage], first, row);
      row += args.heads * kTokens;
    }
  }

  FERRULE_INLINE void feed_keys(const Place& place) const {
    const int key_head = kReadsCopies ? 0 : place.head / args.heads_a_key;
    // In fp16, the first value head of a key head has the copies.
    const int back = kGatesChannels ? 0 : place.head % args.heads_a_key * kTokens;
    feed(place, place.has_results ? 4 : 2, [&](ChunkStage& stage, Mbarrier& full, int first, int row) {
      const int from = kReadsCopies ? 2 * (row - back) : first;
      fetch_atoms(full, stage.keys, 2, keys, 0, from, key_head);
      if (place.has_results)
        fetch_atoms(full, stage.queries, 2, queries, 0, from + (kReadsCopies ? kTokens : 0), key_head);
    });
  }

  FERRULE_INLINE void feed_values(const Place& place) const {
    const int atoms = place.has_values ? strips : 0;
    feed(place, 3 + atoms, [&](ChunkStage& stage, Mbarrier& full, int first, int row) {
      fetch_atoms(full, stage.solved, 3, solved_rows, 0, row, 0);
      fetch_atoms(full, stage.values, atoms, values, place.first_strip, first, place.head);
    });
  }

  FERRULE_INLINE void write(const Place& place) const {
    constexpr int kRowLanes = kAtomRowBytes / 16;
    constexpr int kPassTokens = Simt::kLanes / kRowLanes;
    const int token = Simt::lane() / kRowLanes;
    const int piece = Simt::lane() % kRowLanes;
    uint8_t* out = args.out.row(args.value_row(place.sequence.begin + token, place.head)) +
                   (place.first_strip + warp()) * kAtomRowBytes + 16 * piece;
    RingPlace ring;
    FERRULE_NO_UNROLL
    for (int left = place.sequence.length(); left > 0; left -= kTokens) {
      shared().done[ring.stage].await(ring.parity);
      if (place.has_results) {
        const uint8_t* results = shared().stages[ring.stage].values[warp()];
        simt::Bytes16 pieces[kTokens / kPassTokens];
        FERRULE_UNROLL
        for (int at = 0; at < kTokens; at += kPassTokens)
          pieces[at / kPassTokens] = Simt::load16(results + swizzled(token + at, piece));
        FERRULE_UNROLL
        for (int at = 0; at < kTokens; at += kPassTokens, out += kPassTokens * out_pitch) {
          if (token + at < left) Simt::store16(out, pieces[at / kPassTokens]);
        }
      }
      publish_writes();
      shared().empty[ring.stage].arrive();
      ring.advance(kStages);
    }
  }

  template <bool kResults>
  static FERRULE_INLINE void scan_chunks(Strip<T, kGatesChannels>& state, const Place& place, int strip) {
    Mbarrier* ready = shared().full;
    RingPlace ring;
    ready[0].await(0);
    FERRULE_NO_UNROLL
    for (int left = place.sequence.length(); left > 0; left -= kTokens) {
      const int stage = ring.stage;
      ring.advance(kStages);
      state.template advance<kResults>(shared().stages[stage], strip, left, place.has_values,
                                       [&]() FERRULE_INLINE_LAMBDA {
                                         if (left > kTokens) ready[ring.stage].await(ring.parity);
                                       });
      shared().done[stage].arrive();
    }
  }

  FERRULE_INLINE void scan(const Place& place, int role) const {
    const int strip = place.first_strip + role;
    const auto pooled = [&] { return StripRows::in_pool(args, place.sequence.slot, place.head, strip); };
    Strip<T, kGatesChannels> state;
    if (is_second_pass || (place.segment == 0 && place.sequence.has_state))
      state.load(is_second_pass ? segments.strip(place.any_head, place.segment - 1, strip) : pooled());
    if (!place.has_values) state.set_identity(strip - args.value_size() / cuda::kStripRows);
    place.has_results ? scan_chunks<true>(state, place, role) : scan_chunks<false>(state, place, role);
    if (place.is_last || !is_second_pass)
      state.store(place.is_last ? pooled() : segments.strip(place.any_head, place.segment, strip));
  }
};

}  // namespace ferrule::cuda
