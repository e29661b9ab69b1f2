// Multi-head latent attention (MLA), as flash attention with a query in each SIMD lane. Prefill fills the lanes with
// tokens. Decode fills them with heads, which all share one key.
#pragma once

#include "backends/cpu/attention/merge.h"
#include "backends/cpu/mla/query_block.h"

namespace ferrule::cpu {

/// Split-KV: a long sequence's keys are cut into parts, whose results are merged. The number of parts depends on the
/// lengths and not on the threads, so the bits do not depend on the threads either.
template <class Simd>
class MlaDecode {
 public:
  explicit MlaDecode(const MlaDecodeArgs& args)
      : args_(args), rows_(Block::most_rows(args)), blocks_(ceil_div(args.sequence_rows(), rows_)) {}

  /// Sequences that are cut have at most twice kPieces parts in all.
  size_t scratch_bytes() const {
    return size_t{2} * kPieces * args_.sequence_rows() * (args_.out.width + 1) * sizeof(float);
  }

  static void run(const MlaDecodeArgs& args, const Queue& queue) {
    check_indices(args.keys);
    MlaDecode(args).run_parts(queue);
  }

 private:
  using Block = BlockAttention<Simd, MlaDecodeArgs>;
  static constexpr int kPieces = 32;
  static constexpr int kLeastKeys = 6 * QueryLanes<Simd>::kTileKeys;

  struct Part {
    int64_t sequence;
    KeyRange keys;
  };

  void run_parts(const Queue& queue) const {
    int64_t total = 0;
    for (int64_t sequence = 0; sequence < args_.keys.sequences; ++sequence) total += args_.keys.length(sequence);
    const int64_t most_keys = max_of<int64_t>(ceil_div(total, kPieces), kLeastKeys);
    Part parts[2 * kPieces];
    int part_count = 0;
    for (int64_t sequence = 0; sequence < args_.keys.sequences; ++sequence) {
      const int64_t length = args_.keys.length(sequence);
      for (int64_t i = 0, count = ceil_div(length, most_keys); count > 1 && i < count; ++i)
        parts[part_count++] = {sequence,
                               {static_cast<int>(length * i / count), static_cast<int>(length * (i + 1) / count)}};
    }
    const int64_t part_rows = int64_t{part_count} * args_.sequence_rows();
    const Rows outs = Rows::dense(queue.scratch, DType::kFloat32, part_rows, args_.out.width);
    const Rows lses = Rows::dense(outs.row(part_rows), DType::kFloat32, part_rows, 1);

    const int64_t pieces = part_count + args_.keys.sequences;
    parallel_for(queue, pieces * blocks_, (total / pieces + 8) * args_.q.width * 16, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const int64_t piece = index / blocks_;
        const auto first = static_cast<int>(index % blocks_) * rows_;
        QueryBlock block = args_.block(piece < part_count ? parts[piece].sequence : piece - part_count, first, rows_);
        if (piece < part_count) {
          block.keys = parts[piece].keys;
          Block(args_, block).store(outs, lses, piece * args_.sequence_rows() + first);
        } else if (block.keys.end <= most_keys) {
          Block(args_, block).store(args_.out, args_.lse, block.first_row);
        }
      }
    });
    for (int first = 0, count = 0; first < part_count; first += count) {
      count = static_cast<int>(ceil_div<int64_t>(args_.keys.length(parts[first].sequence), most_keys));
      merge_parts(queue, parts[first].sequence, outs, lses, first, count);
    }
  }

  void merge_parts(const Queue& queue, int64_t sequence, const Rows& outs, const Rows& lses, int first,
                   int count) const {
    const int64_t rows = args_.sequence_rows();
    parallel_for(queue, rows, count * outs.row_bytes(), [&](int64_t begin, int64_t end) {
      on_float_type(args_.out.dtype, [&]<class T>(T) {
        for (int64_t row = begin; row < end; ++row) {
          *args_.lse.row<float>(sequence * rows + row) = merge_row<Simd, T, float>(
              args_.out.row<T>(sequence * rows + row), outs.width, count,
              [&](int part) { return outs.row<float>((first + part) * rows + row); },
              [&](int part) { return *lses.row<float>((first + part) * rows + row); });
        }
      });
    });
  }

  const MlaDecodeArgs& args_;
  int rows_;
  int blocks_;
};

template <class Simd>
void mla_prefill(const MlaPrefillArgs& args, const Queue& queue) {
  using Block = BlockAttention<Simd, MlaPrefillArgs>;
  check_indices(args);
  const int rows = Block::most_rows(args);
  const int64_t blocks = args.queries.block_count(rows);
  const int64_t cost =
      (args.keys.tokens / (args.keys.count + 1) + 8) * args.q.width * min_of(rows, args.queries.tokens);
  parallel_for(queue, args.heads * blocks, cost, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      // The last query blocks see the most keys. They go first, so that the short ones even out the threads.
      const int64_t number = blocks - 1 - index % blocks;
      const int64_t sequence = sequence_of_block(args.queries, number, rows);
      const auto first = static_cast<int>(number - args.queries.first_block(sequence, rows)) * rows;
      const QueryBlock block = args.block(sequence, static_cast<int>(index / blocks), first, rows);
      if (block.rows > 0) Block(args, block).store(args.out, args.lse, block.first_row);
    }
  });
}

}  // namespace ferrule::cpu
