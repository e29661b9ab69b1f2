// Latent attention. Decode has enough heads for one key to fill the lanes with queries, as prefill has tokens.
#pragma once

#include <cmath>

#include "backends/cpu/mla_cache.h"
#include "backends/cpu/query_lanes.h"

namespace ferrule::cpu {

/// A block of queries, as a few groups of lanes that share each tile of keys once it is converted.
template <class Simd, class Args>
class BlockAttention {
 public:
  static int most_rows(const Args& args) {
    return Lanes::kWidth *
           static_cast<int>(min_of<int64_t>(kMaxGroups, kLines / Lanes::lines_for(args.q.width, args.out.width)));
  }

  BlockAttention(const Args& args, const QueryBlock& block)
      : args_(args), block_(block), group_count_(ceil_div(block.rows, Lanes::kWidth)) {
    for (int group = 0; group < group_count_; ++group) {
      const int first = group * Lanes::kWidth;
      groups_[group].start(lines_ + group * Lanes::lines_for(args.q.width, args.out.width), args.q.width,
                           args.out.width, block.rows - first, buffer_, [&](int lane, float* query) {
                             read_values<Simd>(query, args.q.row(block.row(first + lane)), args.q.dtype, args.q.width,
                                               1);
                           });
    }
    for (int key = block.keys.begin; key < block.keys.end; key += Lanes::kTileKeys)
      add_tile(key, min_of(Lanes::kTileKeys, block.keys.end - key));
  }

  void store(const Rows& out, const Rows& lse, int64_t first_row) {
    for (int index = 0; index < block_.rows; ++index) {
      Lanes& group = groups_[index / Lanes::kWidth];
      const int lane = index % Lanes::kWidth;
      const auto end = SoftmaxEnd::of(group.largest(lane), group.total(lane), log2f(group.total(lane)), false);
      const int64_t row = first_row + index * block_.row_step;
      group.read_sums(buffer_, lane, end.factor);
      write_values<Simd>(out.row(row), out.dtype, reinterpret_cast<const uint8_t*>(buffer_), DType::kFloat32, out.width,
                         args_.value_scale());
      *lse.row<float>(row) = end.lse;
    }
  }

 private:
  using Lanes = QueryLanes<Simd>;
  static constexpr int kMaxGroups = 8;
  static constexpr int kLines = 2 * FlashArgs::kMaxWidth;
  static constexpr int kRowsAhead = 4;

  template <class Row>
  FloatTile convert_tile(int first, int count, int64_t width, const Row& row) {
    // The values' product walks down the rows, which a power of two would put in few sets of the cache.
    const int64_t pitch = round_up(width, 16) | 16;
    for (int i = 0; i < count; ++i) {
      const uint8_t* ahead = row(min_of(first + i + kRowsAhead, block_.keys.end - 1));
      for (int64_t line = 0; line < width * size_of(args_.key_dtype()); line += kCacheLine) prefetch(ahead, line);
      read_values<Simd>(buffer_ + i * pitch, row(first + i), args_.key_dtype(), width, 1);
    }
    return {buffer_, pitch};
  }

  void add_tile(int first, int count) {
    FloatTile tile = convert_tile(first, count, args_.q.width, [&](int key) { return args_.key(block_, key); });
    const float scale = args_.score_scale();
    int counts[kMaxGroups];
    for (int group = 0; group < group_count_; ++group) {
      const int first_row = group * Lanes::kWidth;
      const int lanes = min_of(Lanes::kWidth, block_.rows - first_row);
      counts[group] = min_of(count, block_.end_of(first_row + lanes - 1) - first);
      uint32_t seers[Lanes::kTileKeys];
      uint32_t seeing = Lanes::kAllLanes;
      for (int key = 0, lane = 0, end = block_.end_of(first_row); key < counts[group]; ++key) {
        for (; end <= first + key; end = block_.end_of(first_row + ++lane)) seeing <<= 1;
        seers[key] = seeing;
      }
      if (counts[group] > 0)
        groups_[group].weigh_keys(weights_[group], tile, counts[group], seers,
                                  [&](auto products) FERRULE_INLINE_LAMBDA { return products * scale; });
    }
    if (!Args::kKeysHoldValues)
      tile = convert_tile(first, count, args_.out.width, [&](int key) { return args_.value(block_, key); });
    for (int group = 0; group < group_count_; ++group) {
      if (counts[group] > 0) groups_[group].add_values(weights_[group], tile, counts[group]);
    }
  }

  typename Lanes::Line lines_[kLines];
  typename Lanes::Line weights_[kMaxGroups][Lanes::kTileKeys];
  Lanes groups_[kMaxGroups];
  float buffer_[Lanes::kTileKeys * (FlashArgs::kMaxWidth + 16)];
  const Args& args_;
  const QueryBlock& block_;
  int group_count_;
};

/// Joins parts' results, from `out_of(part)` and `lse_of(part)`, and returns their lse. The result may be one of them.
template <class Simd, class T, class Part, class Out, class Lse>
float merge_row(T* result, int64_t width, int parts, const Out& out_of, const Lse& lse_of) {
  constexpr int kMaxParts = 64;
  float largest = no_score();
  for (int part = 0; part < parts; ++part) largest = max_of(largest, lse_of(part));
  float weights[kMaxParts];
  const Part* rows[kMaxParts];
  int count = 0;
  float total = 0;
  for (int part = 0; part < parts; ++part) {
    if (lse_of(part) == no_score()) continue;
    rows[count] = out_of(part);
    total += weights[count++] = exp2<Simd>((lse_of(part) - score_base(largest)) * kLog2E);
  }
  const float inverse = inverse_total(total);
  for_each_vector<Simd>(0, width, [&](int64_t i, int64_t lanes) FERRULE_INLINE_LAMBDA {
    typename Simd::Floats sums{};
    for (int part = 0; part < count; ++part)
      sums = Simd::fma(load_some<Simd>(rows[part] + i, lanes), Simd::splat(weights[part]), sums);
    store_some<Simd>(result + i, lanes, sums * inverse);
  });
  return largest + logf(total);
}

template <class Simd, class T>
void merge(const MergeArgs& args, const Queue& queue) {
  const auto& [out, lse] = args.result;
  parallel_for(queue, lse.count, 3 * out.row_bytes() + 64, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      *lse.row<float>(row) = merge_row<Simd, T, T>(
          out.row<T>(row), out.width, 2, [&](int part) { return args.parts[part].out.template row<T>(row); },
          [&](int part) { return args.parts[part].lse_of(row); });
    }
  });
}

/// A sequence's keys go in parts, whose number depends on the lengths and not on the threads.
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
      // The longest go first, so that the short ones even out the threads.
      const int64_t number = blocks - 1 - index % blocks;
      const int64_t sequence = sequence_of_block(args.queries, number, rows);
      const auto first = static_cast<int>(number - args.queries.first_block(sequence, rows)) * rows;
      const QueryBlock block = args.block(sequence, static_cast<int>(index / blocks), first, rows);
      if (block.rows > 0) Block(args, block).store(args.out, args.lse, block.first_row);
    }
  });
}

}  // namespace ferrule::cpu
