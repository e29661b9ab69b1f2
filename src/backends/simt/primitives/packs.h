// Loads and stores for elementwise kernels. A branch on the dtype or the alignment makes each load wait for the one
// before. So the usual case, whole packs of one 16-bit type `T`, has kernels of its own. `T = void` is every other
// case.
#pragma once

#include <initializer_list>

#include "backends/simt/norm/teams.h"

namespace ferrule::simt {

template <class T, class Simt>
FERRULE_INLINE Pack load_pack(const Simt& simt, const uint8_t* row, DType dtype, int64_t first, int64_t count) {
  if constexpr (std::is_void_v<T>) {
    return load_floats<kPack>(simt, row, dtype, first, count);
  } else {
    return Stored<T, kPack>::load(simt, reinterpret_cast<const T*>(row) + first).values();
  }
}

template <class T, class Simt>
FERRULE_INLINE void store_pack(const Simt& simt, uint8_t* row, DType dtype, int64_t first, const Pack& values,
                               int64_t count) {
  if constexpr (std::is_void_v<T>) {
    store_floats(simt, row, dtype, first, values, count);
  } else {
    Stored<T, kPack>::round(values).store(simt, reinterpret_cast<T*>(row) + first);
  }
}

template <class Visit>
Kernel visit_pack_type(DType dtype, std::initializer_list<Rows> tensors, const Visit& visit) {
  bool is_usual = dtype != DType::kFloat32;
  for (const Rows& rows : tensors) is_usual &= !rows.exists() || (rows.dtype == dtype && rows.in_whole_pieces());
  if (!is_usual) return visit.template operator()<void>();
  return dtype == DType::kFloat16 ? visit.template operator()<Half>() : visit.template operator()<BFloat16>();
}

}  // namespace ferrule::simt
