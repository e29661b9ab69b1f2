// How a team of lanes holds a key, a query or a row of the delta rule's state.
#pragma once

#include "backends/simt/norm/teams.h"

namespace ferrule::simt {

inline constexpr int kDeltaThreads = 128;
inline constexpr int kDeltaTeam = 16;

/// Of any type and alignment, and up to `kKeySize` values.
template <int kPackCount>
struct AnyVectors {
  static constexpr int kPacks = kPackCount;
  static constexpr int kKeySize = kDeltaTeam * kPacks * kPack;
  static constexpr int kTeamRows = kPacks == 1 ? 2 : 1;
  static constexpr bool kIsUsual = false;
  using Vector = Array<Pack, kPacks>;

  static FERRULE_INLINE int channel(int member, int i) { return (i / kPack * kDeltaTeam + member) * kPack + i % kPack; }

  template <bool kIsState, class Simt>
  static FERRULE_INLINE Vector load(const Simt& simt, const uint8_t* row, const Rows& rows, int member) {
    Vector vector;
    FERRULE_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      const int first = (i * kDeltaTeam + member) * kPack;
      vector[i] = load_floats<kPack>(simt, row, rows.dtype, first, static_cast<int>(rows.width) - first);
    }
    return vector;
  }

  template <class Simt>
  static FERRULE_INLINE void store(const Simt& simt, uint8_t* row, const Rows& rows, int member, const Vector& vector) {
    FERRULE_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      const int first = (i * kDeltaTeam + member) * kPack;
      store_floats(simt, row, rows.dtype, first, vector[i], static_cast<int>(rows.width) - first);
    }
  }
};

/// 128 values, in fp32 for the state and otherwise in `T`. No load waits for a branch. A lane's two halves lie apart,
/// so that each access of the team covers whole sectors.
template <class T>
struct UsualVectors {
  static constexpr DType kDType = kDTypeOf<T>;
  static constexpr int kPacks = 1;
  static constexpr int kKeySize = kDeltaTeam * kPack;
  static constexpr int kTeamRows = 4;
  static constexpr bool kIsUsual = true;
  using Vector = Array<Pack, 1>;

  static FERRULE_INLINE int channel(int member, int i) { return (i / 4 * kDeltaTeam + member) * 4 + i % 4; }

  static bool suit(const DeltaRuleArgs& args) {
    return args.q.dtype == kDType && args.state.dtype == DType::kFloat32 && args.key_size() == kKeySize &&
           args.value_size() % (kDeltaThreads / kDeltaTeam * kTeamRows) == 0 && args.q.aligned_to(8) &&
           args.k.aligned_to(8) && args.state.aligned_to(16);
  }

  template <bool kIsState, class Simt>
  static FERRULE_INLINE Vector load(const Simt& simt, const uint8_t* row, const Rows& /*rows*/, int member) {
    if constexpr (kIsState) {
      return {
          Stored<float, kPack>{simt.load16(row + 16 * member), simt.load16(row + 16 * (kDeltaTeam + member))}.values()};
    } else {
      const auto* halves = reinterpret_cast<const uint64_t*>(row) + member;
      return {bit_cast<Stored<T, kPack>>(Array<uint64_t, 2>{halves[0], halves[kDeltaTeam]}).values()};
    }
  }

  template <class Simt>
  static FERRULE_INLINE void store(const Simt& simt, uint8_t* row, const Rows& /*rows*/, int member,
                                   const Vector& vector) {
    const auto halves = Stored<float, kPack>::round(vector[0]);
    simt.store16(row + 16 * member, halves.pieces[0]);
    simt.store16(row + 16 * (kDeltaTeam + member), halves.pieces[1]);
  }
};

}  // namespace ferrule::simt
