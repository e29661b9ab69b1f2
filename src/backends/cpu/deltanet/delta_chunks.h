// The gated delta rule (Yang et al., "Gated Delta Networks") for a chunk of 16 or 32 tokens at a time, as fp32 GEMMs.
//
// With d(t, j) the decay from token j to token t, and d(t) that from the chunk's start:
//
//     u_t = beta_t (v_t - d(t) S k_t - sum over j < t of d(t, j) (k_t . k_j) u_j)
//     o_t = d(t) S q_t + sum over j <= t of d(t, j) (q_t . k_j) u_j
//     S  <- d(last) S + sum over j of d(last, j) u_j k_j^T
//
// Decays are only ever multiplied, so a strong one cannot overflow. With a decay for each key channel (KDA), the d's
// move into the dot products, and so into the keys and queries.
#pragma once

#include "backends/cpu/deltanet/delta_strip.h"
#include "backends/cpu/gemm/float_microkernel.h"

namespace ferrule::cpu {

template <class Simd>
class DeltaChunks {
 public:
  explicit DeltaChunks(const DeltaStrip<Simd>& strip)
      : strip_(strip), args_(strip.args), size_(args_.key_size()), pitch_(DeltaStrip<Simd>::padded_size(args_) + 16) {}

  void run() {
    const Sequence& sequence = strip_.sequence;
    for (int row = 0; row < strip_.rows; row += kWidth) load_state(row);
    for (int first = sequence.begin; first < sequence.end; first += kWidth) {
      const int count = min_of(kWidth, sequence.end - first);
      args_.gates_channels() ? prepare_channels(first, count) : prepare(first, count);
      for (int row = 0; row < strip_.rows; row += kWidth) {
        strip_.prefetch_tokens(first + kWidth, kWidth, row, kWidth);
        advance(row, first, count);
      }
    }
    for (int row = 0; row < strip_.rows; row += kWidth) store_state(row);
  }

 private:
  using Panel = FloatPanel<Simd>;
  using Line = typename Panel::Line;
  /// The tokens of a chunk, and the rows of the state that lie across a line.
  static constexpr int kWidth = Panel::kWidth;
  static constexpr int kMostPitch = DeltaRuleArgs::kMaxKeySize + 16;
  /// Smaller decays count as 0, since subnormal products are slow.
  static constexpr float kLeastDecay = 0x1p-80F;

  template <class Visit>
  static FERRULE_INLINE void each(const Visit& visit) {
    FERRULE_UNROLL
    for (int i = 0; i < Panel::kVectors; ++i) visit(i);
  }
  static FERRULE_INLINE void scale(Line& line, float factor) {
    each([&](int i) FERRULE_INLINE_LAMBDA { line.vectors[i] *= factor; });
  }
  static FERRULE_INLINE void add(Line& line, float factor, const Line& other) {
    each([&](int i) FERRULE_INLINE_LAMBDA {
      line.vectors[i] = Simd::fma(Simd::splat(factor), other.vectors[i], line.vectors[i]);
    });
  }

  /// A token's key is vector 2 t, and its query 2 t + 1.
  float* vector(int64_t index) { return vectors_ + index * pitch_; }
  Line* panel(int row) { return state_ + row / kWidth * round_up(size_, 4); }

  /// Transposes the vectors that are `step` apart, so that they lie across the lanes.
  void transpose(Line* lines, int count, int step) {
    const uint8_t* rows[kWidth];
    for (int i = 0; i < kWidth; ++i) rows[i] = reinterpret_cast<const uint8_t*>(vector(min_of(i, count - 1) * step));
    Panel::transpose(lines, rows, size_);
  }

  void load_state(int row) {
    const int count = min_of(kWidth, strip_.rows - row);
    for (int i = 0; i < count; ++i) strip_.load_state(vector(i), row + i);
    transpose(panel(row), count, 1);
  }

  void store_state(int row) {
    for (int i = 0; i < min_of(kWidth, strip_.rows - row); ++i) {
      Line* lines = panel(row);
      for (int at = 0; at < size_; ++at) vectors_[at] = lines[at].lanes()[i];
      strip_.store_state(strip_.sequence.slot, row + i, vectors_);
    }
  }

  void multiply_vectors(Line* totals, const Line* lines, int count) {
    memset(totals, 0, 2 * count * sizeof(Line));
    Panel::multiply(totals, lines, size_, [&](int64_t index) { return vector(index); }, 1, 0, 2 * count);
  }

  void load_tokens(int first, int count) {
    for (int t = 0; t < count; ++t) strip_.load_token(vector(2 * t), vector(2 * t + 1), first + t);
    transpose(keys_, count, 2);
  }

  /// Leaves the vectors decayed from the chunk's start, and `keys_` to its end.
  void prepare_channels(int first, int count) {
    using Floats = typename Simd::Floats;
    const auto flushed = [](Floats decays) FERRULE_INLINE_LAMBDA { return decays < kLeastDecay ? 0.0F : decays; };
    load_tokens(first, count);
    Line decays[DeltaRuleArgs::kMaxKeySize];  // For each channel, from each token to token t.
    memset(static_cast<void*>(decays), 0, size_ * sizeof(Line));
    for (int at = 0; at < pitch_; ++at) channel_decays_[at] = 1;
    for (int t = 0; t < count; ++t) {
      alignas(kCacheLine) float own[DeltaRuleArgs::kMaxKeySize];
      strip_.load_decays(own, first + t);
      float* key = vector(2 * t);
      float* query = vector(2 * t + 1);
      Line by_key{};
      Line by_query{};
      for (int at = 0, size = size_; at < size; ++at) {
        each([&](int i) FERRULE_INLINE_LAMBDA {
          Floats& decay = decays[at].vectors[i];
          decay = Simd::lane_numbers() + i * Simd::kLanes == t ? 1.0F : flushed(decay * own[at]);
          const Floats keys = decay * keys_[at].vectors[i];
          by_key.vectors[i] = Simd::fma(keys, Simd::splat(key[at]), by_key.vectors[i]);
          by_query.vectors[i] = Simd::fma(keys, Simd::splat(query[at]), by_query.vectors[i]);
        });
      }
      scale(by_key, -1);
      overlaps_[2 * t] = by_key;
      overlaps_[2 * t + 1] = by_query;
      for (int at = 0; at < size_; at += Simd::kLanes) {
        const Floats from_start = flushed(Simd::load(channel_decays_ + at) * Simd::load(own + at));
        Simd::store(channel_decays_ + at, from_start);
        Simd::store(key + at, Simd::load(key + at) * from_start);
        Simd::store(query + at, Simd::load(query + at) * from_start);
      }
      from_start_[t] = 1;
      betas_[t] = strip_.gates(first + t).beta;
    }
    for (int at = 0; at < size_; ++at)
      each([&](int i) FERRULE_INLINE_LAMBDA { keys_[at].vectors[i] *= decays[at].vectors[i]; });
  }

  void prepare(int first, int count) {
    load_tokens(first, count);
    multiply_vectors(overlaps_, keys_, count);
    Line decays{};
    float from_start = 1;
    for (int t = 0; t < count; ++t) {
      const auto [decay, beta] = strip_.gates(first + t);
      each([&](int i) FERRULE_INLINE_LAMBDA {
        const auto product = decays.vectors[i] * decay;
        const auto kept = product < kLeastDecay ? 0.0F : product;
        decays.vectors[i] = Simd::lane_numbers() + i * Simd::kLanes == t ? 1.0F : kept;
        overlaps_[2 * t].vectors[i] *= -decays.vectors[i];
        overlaps_[2 * t + 1].vectors[i] *= decays.vectors[i];
      });
      from_start = from_start * decay < kLeastDecay ? 0 : from_start * decay;
      from_start_[t] = from_start;
      betas_[t] = beta;
    }
    to_end_ = decays;
  }

  void advance(int row, int first, int count) {
    Line* state = panel(row);
    Line sums[2 * kWidth];
    multiply_vectors(sums, state, count);
    const int rows = min_of(kWidth, strip_.rows - row);
    Line deltas[kWidth];
    for (int t = 0; t < count; ++t) {
      Line delta{};
      strip_.load_values(delta.lanes(), first + t, row, rows);
      add(delta, -from_start_[t], sums[2 * t]);
      Line out = sums[2 * t + 1];
      scale(out, from_start_[t]);
      for (int j = 0; j < t; ++j) {
        add(delta, overlaps_[2 * t].lanes()[j], deltas[j]);
        add(out, overlaps_[2 * t + 1].lanes()[j], deltas[j]);
      }
      scale(delta, betas_[t]);
      add(out, overlaps_[2 * t + 1].lanes()[t], delta);
      deltas[t] = delta;
      strip_.store_results(first + t, row, rows, out.lanes());
    }
    if (args_.gates_channels()) {
      for (int at = 0, size = size_; at < size; ++at) scale(state[at], channel_decays_[at]);
      return Panel::multiply(state, deltas, count, [&](int64_t at) { return keys_[at].lanes(); }, 1, 0, size_);
    }
    for (int t = 0; t < count; ++t) scale(deltas[t], to_end_.lanes()[t]);
    const float decay = from_start_[count - 1];
    for (int at = 0, size = size_; at < size; ++at) scale(state[at], decay);
    Panel::multiply(state, deltas, count, [&](int64_t at) { return vectors_ + at; }, 2 * pitch_, 0, size_);
  }

  const DeltaStrip<Simd>& strip_;
  const DeltaRuleArgs& args_;
  const int size_;
  const int pitch_;  // Padded, so that the vectors fall in different cache sets.
  alignas(kCacheLine) Line state_[DeltaStrip<Simd>::kMostValues / kWidth];
  float vectors_[2 * kWidth * kMostPitch];
  Line overlaps_[2 * kWidth];  // Of each vector with the keys, decayed. Those of keys are negated.
  Line keys_[DeltaRuleArgs::kMaxKeySize];
  Line to_end_;
  float channel_decays_[kMostPitch];  // KDA's, over the whole chunk.
  float from_start_[kWidth];
  float betas_[kWidth];
};

}  // namespace ferrule::cpu
