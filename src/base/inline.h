// Markers for code that is compiled for several instruction sets and for GPUs.
#pragma once

// Of an inline function that is built for several instruction sets, the linker keeps the first copy. So portable.cpp
// links first, and code that differs by instruction set is forced inline, or is a template over `Simd`.
#ifdef __CUDACC__
#define FERRULE_INLINE __device__ __forceinline__
#define FERRULE_HOST_INLINE __host__ __device__ __forceinline__
#define FERRULE_TABLE static __device__ const
#else
#define FERRULE_INLINE inline __attribute__((always_inline))
#define FERRULE_HOST_INLINE FERRULE_INLINE
#define FERRULE_TABLE inline constexpr
#endif

#define FERRULE_INLINE_LAMBDA __attribute__((always_inline))

#if defined(FERRULE_KEEP_LOOPS)
#define FERRULE_UNROLL _Pragma("unroll 1")
#define FERRULE_NO_UNROLL _Pragma("unroll 1")
#elif defined(__CUDACC__) || defined(__clang__)
#define FERRULE_UNROLL _Pragma("unroll")
#define FERRULE_NO_UNROLL _Pragma("unroll 1")
#else
#define FERRULE_UNROLL _Pragma("GCC unroll 64")
#define FERRULE_NO_UNROLL _Pragma("GCC unroll 1")
#endif
