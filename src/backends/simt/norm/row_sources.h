// Where the values of a row kernel come from: the norm of a row, or a row as it is.
//
// A held source gives a thread all its packs, from aligned rows, and reads each byte once. A streamed one takes any
// width, alignment and dtypes: `open` gives a function from an element's index to the pack that starts there.
#pragma once

#include "backends/simt/norm/activation.h"

namespace ferrule::simt {

template <class T>
using Held = Array<Stored<T, kPack>, kHeldPacks>;

/// Packs past the row's end are zeros.
template <class T, class Simt>
FERRULE_INLINE Held<T> load_held(const Simt& simt, const Rows& rows, const Member& member) {
  const T* row = rows.row<T>(member.row);
  Held<T> packs{};
  FERRULE_UNROLL
  for (int slot = 0; slot < kHeldPacks; ++slot) {
    if (member.holds(slot)) packs[slot] = Stored<T, kPack>::load(simt, row + member.at(slot));
  }
  return packs;
}

/// A weight or a bias of any dtype, plus an offset. One that does not exist counts as zeros.
template <class Simt>
FERRULE_INLINE Array<Pack, kHeldPacks> load_held_plus(const Simt& simt, const Rows& rows, float offset,
                                                      const Member& member) {
  Array<Pack, kHeldPacks> packs;
  const Member reader{member.row, rows.exists() ? member.width : 0, member.number, member.team_threads};
  on_float_type(rows.dtype, [&]<class W>(W) FERRULE_INLINE_LAMBDA {
    const Held<W> stored = load_held<W>(simt, rows, reader);
    FERRULE_UNROLL
    for (int slot = 0; slot < kHeldPacks; ++slot) packs[slot] = stored[slot].values() + filled<kPack>(offset);
  });
  return packs;
}

template <class T, class Simt>
FERRULE_INLINE void store_held(const Simt& simt, const Rows& rows, const Member& member, const Held<T>& packs) {
  T* row = rows.row<T>(member.row);
  FERRULE_UNROLL
  for (int slot = 0; slot < kHeldPacks; ++slot) {
    if (member.holds(slot)) packs[slot].store(simt, row + member.at(slot));
  }
}

template <class Simt>
FERRULE_INLINE void prefetch_row(const Simt& simt, const Rows& rows, int64_t row) {
  simt.prefetch(rows.row(row), static_cast<int>(rows.width) * (rows.dtype == DType::kFloat32 ? 4 : 2));
}

template <class Simt>
FERRULE_INLINE float add_squares(const Simt& simt, float sum, const Pack& values) {
  float squares = 0.0F;
  FERRULE_UNROLL
  for (int i = 0; i < kPack; ++i) squares = simt.fma(values[i], values[i], squares);
  return sum + squares;
}

/// The arguments of a norm, and the steps that both of its sources take.
struct NormSteps {
  NormArgs args;
  float inverse_width;

  explicit NormSteps(const NormArgs& norm) : args(norm), inverse_width(1.0F / static_cast<float>(norm.x.width)) {
    if (!args.weight.exists()) args.weight_offset = 1;
  }

  FERRULE_INLINE const Rows& rows() const { return args.x; }

  template <class Simt>
  FERRULE_INLINE float inverse_rms(const Simt& simt, float squares, const Member& member) const {
    return simt.rsqrt(simt.fma(sum_over_team(simt, squares, member), inverse_width, args.eps));
  }
};

template <class T, NormForm kForm>
struct HeldNorm : NormSteps {
  static constexpr int kInputs = kForm == NormForm::kPlain ? 1 : 2;
  static constexpr int kValueBytes = sizeof(T);
  using NormSteps::NormSteps;

  template <class Simt>
  FERRULE_INLINE Held<T> operator()(const Simt& simt, const Member& member) const {
    Held<T> x = load_held<T>(simt, args.x, member);
    Held<T> other{};
    if constexpr (kForm != NormForm::kPlain)
      other = load_held<T>(simt, kForm == NormForm::kAdd ? args.residual : args.gate, member);
    Array<Pack, kHeldPacks> gains = load_held_plus(simt, args.weight, args.weight_offset, member);

    Pack values[kHeldPacks];
    float squares = 0.0F;
    FERRULE_UNROLL
    for (int slot = 0; slot < kHeldPacks; ++slot) {
      if constexpr (kForm == NormForm::kAdd) x[slot] = Stored<T, kPack>::round(x[slot].values() + other[slot].values());
      values[slot] = x[slot].values();
      if constexpr (kForm == NormForm::kGateFirst || kForm == NormForm::kGateLast) {
        Pack& gated = kForm == NormForm::kGateFirst ? values[slot] : gains[slot];
        gated = gated * activated(simt, args.activation, other[slot].values());
      }
      squares = add_squares(simt, squares, values[slot]);
    }
    if constexpr (kForm == NormForm::kAdd) store_held(simt, args.total, member, x);

    const Pack scale = filled<kPack>(inverse_rms(simt, squares, member));
    FERRULE_UNROLL
    for (int slot = 0; slot < kHeldPacks; ++slot) x[slot] = Stored<T, kPack>::round(values[slot] * scale * gains[slot]);
    return x;
  }
};

/// The pack at element `at`, with zeros past the row's end.
template <class Simt>
FERRULE_INLINE Pack load_pack(const Simt& simt, const Rows& rows, const Member& member, int64_t at) {
  return load_floats<kPack>(simt, rows.row(member.row), rows.dtype, at, rows.width - at);
}

FERRULE_INLINE Pack rounded_to(DType dtype, Pack values) {
  on_float_type(dtype, [&]<class T>(T) FERRULE_INLINE_LAMBDA { values = Stored<T, kPack>::round(values).values(); });
  return values;
}

struct StreamedNorm : NormSteps {
  using NormSteps::NormSteps;

  template <class Simt>
  FERRULE_INLINE auto open(const Simt& simt, const Member& member) const {
    const auto gate = [this, &simt, &member](int64_t at) FERRULE_INLINE_LAMBDA {
      return activated(simt, args.activation, load_pack(simt, args.gate, member, at));
    };
    float squares = 0.0F;
    member.for_each_pack([&](int64_t at) FERRULE_INLINE_LAMBDA {
      Pack values = load_pack(simt, args.x, member, at);
      if (args.residual.exists()) {
        values = rounded_to(args.x.dtype, values + load_pack(simt, args.residual, member, at));
        store_floats(simt, args.total.row(member.row), args.x.dtype, at, values, member.width - at);
      }
      if (!args.norm_before_gate) values = values * gate(at);
      squares = add_squares(simt, squares, values);
    });
    const float scale = inverse_rms(simt, squares, member);
    simt.barrier();  // A thread may go on to read sums that another wrote.

    return [this, &simt, &member, gate, scale](int64_t at) FERRULE_INLINE_LAMBDA {
      const uint8_t* row = args.residual.exists() ? args.total.row(member.row) : args.x.row(member.row);
      Pack values = load_floats<kPack>(simt, row, args.x.dtype, at, member.width - at);
      Pack gains = filled<kPack>(1.0F);
      if (args.weight.exists()) gains = load_pack(simt, args.weight, member, at) + filled<kPack>(args.weight_offset);
      if (args.gate.exists()) {
        const Pack gates = gate(at);
        if (args.norm_before_gate) gains = gains * gates;
        if (!args.norm_before_gate) values = values * gates;
      }
      return rounded_to(args.x.dtype, values * filled<kPack>(scale) * gains);
    };
  }
};

/// A row of x, and then one of `tail`.
template <class T>
struct HeldValues {
  static constexpr int kInputs = 1;
  static constexpr int kValueBytes = sizeof(T);
  Rows x;
  Rows tail;

  FERRULE_INLINE const Rows& rows() const { return x; }

  template <class Simt>
  FERRULE_INLINE Held<T> operator()(const Simt& simt, const Member& member) const {
    const auto head_width = static_cast<int>(x.width);
    const T* head = x.row<T>(member.row);
    Held<T> packs{};
    FERRULE_UNROLL
    for (int slot = 0; slot < kHeldPacks; ++slot) {
      const int at = member.at(slot);
      if (member.holds(slot))
        packs[slot] =
            Stored<T, kPack>::load(simt, at < head_width ? head + at : tail.row<T>(member.row) + (at - head_width));
    }
    return packs;
  }
};

struct StreamedValues {
  Rows x;
  Rows tail;

  template <class Simt>
  FERRULE_INLINE auto open(const Simt& simt, const Member& member) const {
    return [this, &simt, &member](int64_t at) FERRULE_INLINE_LAMBDA {
      Pack values = load_pack(simt, x, member, at);
      if (!tail.exists() || at + kPack <= x.width) return values;
      const uint8_t* rest = tail.row(member.row);
      FERRULE_UNROLL
      for (int i = 0; i < kPack; ++i) {
        if (at + i >= x.width && at + i < member.width) values[i] = load_float(rest, tail.dtype, at + i - x.width);
      }
      return values;
    };
  }
};

}  // namespace ferrule::simt
