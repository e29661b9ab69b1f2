// RMSNorm as the prologue of a GEMV. Each work-group (block) normalises the token for itself, into local memory.
#pragma once

#include "backends/simt/norm/row_sources.h"

namespace ferrule::simt {

/// Rows of one level, in a tenth of the bytes of `Rows`, since a kernel's arguments are limited.
struct FlatRows {
  uint8_t* data = nullptr;  // Null if they do not exist.
  int64_t pitch = 0;

  static FlatRows of(const Rows& rows) { return {rows.data, rows.pitches[0]}; }
  FERRULE_INLINE uint8_t* row(int64_t index) const { return data + index * pitch; }
};

/// It adds the squares in the order of the norm's own kernel, whose threads it stands in for, so it has the same bits.
struct NormPrologue {
  static constexpr int kPartialBytes = Teams::kMaxSubGroups * sizeof(float);

  FlatRows out;
  FlatRows x;
  FlatRows residual;
  FlatRows total;
  const uint8_t* weight = nullptr;
  DType weight_dtype = DType::kFloat32;
  float weight_offset = 0;
  float eps = 0;
  float inverse_width = 0;
  int team_threads = 0;

  template <class Simt>
  static bool suits(const NormArgs& args, const Queue& queue) {
    return args.x.width % kPack == 0 && args.x.width <= int64_t{Simt::limits(queue).max_threads} * kHeldPacks * kPack;
  }

  template <class Simt>
  static NormPrologue of(const NormArgs& args, const Queue& queue) {
    if (!args.out.exists()) return {};
    return {FlatRows::of(args.out),
            FlatRows::of(args.x),
            FlatRows::of(args.residual),
            FlatRows::of(args.total),
            args.weight.data,
            args.weight.dtype,
            args.weight_offset,
            args.eps,
            1.0F / static_cast<float>(args.x.width),
            Teams::of<Simt>(args.x, queue).team_threads()};
  }

  static int local_bytes(const NormArgs& args) {
    return args.out.exists() ? kPartialBytes + static_cast<int>(args.x.row_bytes()) : 0;
  }

  FERRULE_INLINE bool exists() const { return out.data != nullptr; }

  template <class Simt>
  FERRULE_INLINE void prefetch(const Simt& simt, int width) const {
    if (weight != nullptr) simt.prefetch(weight, width * (weight_dtype == DType::kFloat32 ? 4 : 2));
  }

  /// Leaves the normalised token after the first `kPartialBytes` of `local`. The one work-group that `writes` also
  /// stores what the norm's kernel would.
  template <class Simt>
  FERRULE_INLINE void run(const Simt& simt, int64_t token, DType dtype, int width, uint8_t* local, bool writes) const {
    auto* partials = reinterpret_cast<float*>(local);
    uint8_t* values = local + kPartialBytes;
    const int sub_groups = ceil_div(team_threads, Simt::kLanes);
    FERRULE_NO_UNROLL
    for (int sub_group = simt.sub_group(); sub_group < sub_groups; sub_group += simt.threads() / Simt::kLanes) {
      const Member member{token, width, sub_group * Simt::kLanes + simt.lane(), team_threads};
      float squares = 0;
      FERRULE_UNROLL
      for (int slot = 0; slot < kHeldPacks; ++slot) {
        if (member.number >= team_threads || !member.holds(slot)) continue;
        Pack pack = load_floats<kPack>(simt, x.row(token), dtype, member.at(slot));
        if (residual.data != nullptr) {
          pack = rounded_to(dtype, pack + load_floats<kPack>(simt, residual.row(token), dtype, member.at(slot)));
          if (writes) store_floats(simt, total.row(token), dtype, member.at(slot), pack);
        }
        store_floats(simt, values, dtype, member.at(slot), pack);
        squares = add_squares(simt, squares, pack);
      }
      squares = sum_over_lanes(simt, squares);
      if (simt.lane() == 0) partials[sub_group] = squares;
    }
    simt.barrier();

    float squares = simt.lane() < sub_groups ? partials[simt.lane()] : 0.0F;
    if (simt.lane() + Simt::kLanes < sub_groups) squares += partials[simt.lane() + Simt::kLanes];
    const Pack scale = filled<kPack>(simt.rsqrt(simt.fma(sum_over_lanes(simt, squares), inverse_width, eps)));
    FERRULE_NO_UNROLL
    for (int at = simt.thread() * kPack; at < width; at += simt.threads() * kPack) {
      Pack pack = load_floats<kPack>(simt, values, dtype, at) * scale;
      if (weight != nullptr)
        pack = pack * (load_floats<kPack>(simt, weight, weight_dtype, at) + filled<kPack>(weight_offset));
      store_floats(simt, values, dtype, at, pack);
      if (writes) store_floats(simt, out.row(token), dtype, at, pack);
    }
    simt.barrier();
  }
};

}  // namespace ferrule::simt
