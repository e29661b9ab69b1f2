// The launches around xmx2d_gemm.h. The weights are read where they are. So are the tokens, unless they must be
// rounded, aligned, or sorted by expert, which happens in the workspace.
#pragma once

#include "backends/sycl/gemm/xmx2d_gemm.h"
#include "kernel/define.h"

namespace ferrule::intel {

/// Copies the token of each slot of the routes, in whole cache lines with zeros after its last value.
template <class Simt, class T>
struct SortTokens {
  Rows x;
  simt::Routes routes;
  int64_t pairs_per_token;
  T* to;

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int64_t pitch = round_up(x.width, kLineValues);
    const simt::RowRun run = simt::row_run<simt::kPack>(simt, pitch);
    if (run.row >= routes.pairs) return;
    const uint8_t* from = x.row(divide(routes.pair(static_cast<int>(run.row)), pairs_per_token));
    const simt::Pack values = simt::load_floats<simt::kPack>(simt, from, x.dtype, run.first, x.width - run.first);
    if constexpr (std::is_same_v<T, Half>) {
      simt::Stored<T, simt::kPack>::round(values).store(simt, to + run.row * pitch + run.first);
    } else {
      simt::as_operand(values).store(simt, to + run.row * pitch + run.first);
    }
  }
};

template <class Xmx>
class Xmx2dMatmul {
 public:
  /// Empty if the kernel does not take these arguments.
  static Kernel kernel(const MatmulArgs& args) {
    const bool can_sort = args.experts > 0 && args.experts <= simt::Routes::kMaxExperts;
    const bool can_index = args.x.width > 0 && 2 * args.x.width <= Surface::kMaxSide && args.out.width <= INT32_MAX / 2;
    if (!can_sort || !can_index) return {};
    const QuantType type = args.weight.type;
    if (type == QuantType::kF16 && args.x.dtype == DType::kFloat16 && is_weight_surface(args))
      return kernel<SurfaceWeights<Xmx, Half>>(args);
    if (!args.may_round && (args.x.dtype != DType::kBFloat16 || type != QuantType::kBF16)) return {};
    if (type == QuantType::kBF16 && is_weight_surface(args)) return kernel<SurfaceWeights<Xmx, BFloat16>>(args);
    if (formats::is_float_type(type)) return kernel<FloatWeights<Xmx>>(args);
    return formats::visit_format(type,
                                 [&]<class Format>(Format) { return kernel<QuantizedWeights<Xmx, Format>>(args); });
  }

 private:
  static bool is_weight_surface(const MatmulArgs& args) {
    // The pitch between matrices is that of an outer level, or else that of all their rows.
    const bool are_all_aligned =
        args.experts == 1 || (args.matrix(1).bytes.data - args.weight.bytes.data) % Surface::kAlignment == 0;
    return are_all_aligned && Surface::fits(args.matrix(0).bytes);
  }

  /// The pairs of a token and an expert that one GEMM takes.
  template <class Weights>
  struct Chunk {
    bool is_in_place;
    int64_t pitch;
    int64_t pairs;
    int tile_size;

    explicit Chunk(const MatmulArgs& args)
        : is_in_place(!args.has_experts && args.x.dtype == kDTypeOf<typename Weights::Value> && Surface::fits(args.x)),
          pitch(2 * round_up(args.x.width, kLineValues)) {
      constexpr int64_t kMostBytes = int64_t{192} << 20;  // So that the workspace stays under 256 MiB.
      pairs = is_in_place ? args.out.count
                          : min_of(min_of(args.out.count, kMostBytes / pitch), int64_t{simt::Routes::kMaxPairs});
      const int64_t down = min_of<int64_t>(ceil_div(pairs, args.experts * Weights::kTokens), Weights::kDown);
      tile_size = static_cast<int>(down) * Weights::kTokens;
    }

    size_t routes_bytes(const MatmulArgs& args) const {
      return simt::Routes::of(args, 0, pairs, tile_size, nullptr).bytes(args);
    }
  };

  template <class Weights>
  static Kernel kernel(const MatmulArgs& args) {
    const Chunk<Weights> chunk(args);
    return make_kernel<run<Weights>>("xmx2d_matmul",
                                     chunk.is_in_place ? 0 : chunk.routes_bytes(args) + chunk.pairs * chunk.pitch);
  }

  template <class Weights>
  static void run(const MatmulArgs& args, const Queue& queue) {
    using T = typename Weights::Value;
    const Chunk<Weights> chunk(args);
    for (int64_t first = 0; first < args.out.count; first += chunk.pairs) {
      const auto routes =
          simt::Routes::of(args, first, min_of(chunk.pairs, args.out.count - first), chunk.tile_size, queue.scratch);
      Surface x{args.x.data, static_cast<int>(args.x.row_bytes()), routes.pairs, static_cast<int>(args.x.pitches[0])};
      if (!chunk.is_in_place) {
        auto* sorted = reinterpret_cast<T*>(queue.scratch + chunk.routes_bytes(args));
        simt::Route<Xmx>::launch(args, routes, queue);
        Xmx::launch(queue, simt::thread_per_run(routes.pairs, chunk.pitch / 2, simt::kPack),
                    SortTokens<Xmx, T>{args.x, routes, args.pairs_per_token, sorted});
        x = {sorted, static_cast<int>(chunk.pitch), routes.pairs, static_cast<int>(chunk.pitch)};
      }
      Xmx2dGemm<Xmx, Weights>{args,
                              routes,
                              x,
                              is_weight_surface(args),
                              simt::rounds_within_matrix(args),
                              !args.has_experts && Surface::fits(args.out)}
          .launch(queue);
    }
  }
};

}  // namespace ferrule::intel
