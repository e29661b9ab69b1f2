/* The C API. Each op is the C++ function of the same name, whose header gives its shapes.
 *
 * The caller owns all memory. A tensor that may be left out is NULL, and so is the default context. No struct or
 * function of this header will change: later releases only add to it, and raise FERRULE_ABI_VERSION when they do. */
#ifndef FERRULE_FERRULE_H
#define FERRULE_FERRULE_H

/* NOLINTBEGIN(modernize-use-using, performance-enum-size): this is C. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ferrule/export.h"

#ifdef __cplusplus
extern "C" {
#endif

#define FERRULE_ABI_VERSION 4

/* The library serves this header if its version is at least FERRULE_ABI_VERSION. */
FERRULE_API int32_t ferrule_abi_version(void);

typedef int32_t ferrule_status;
enum {
  FERRULE_OK = 0,
  FERRULE_INVALID_ARGUMENT = 1, /* Nothing was written. */
  FERRULE_NO_KERNEL = 2,        /* The arguments are valid, but no back end can run them on that device. */
  FERRULE_FAILED = 3,           /* A kernel or a device reported an error. */
  FERRULE_UNREADABLE = 4,       /* A file could not be opened or read. */
  FERRULE_MALFORMED = 5,        /* A file's contents are not valid. */
  FERRULE_OUT_OF_MEMORY = 6     /* On the host. */
};

/* The message of this thread's last failure, or "". It is valid until the next one. */
FERRULE_API const char* ferrule_last_error(void);

enum {
  FERRULE_FLOAT32 = 0,
  FERRULE_FLOAT16 = 1,
  FERRULE_BFLOAT16 = 2,
  FERRULE_FLOAT64 = 3,
  FERRULE_FLOAT8_E4M3 = 4,
  FERRULE_UINT8 = 5,
  FERRULE_INT8 = 6,
  FERRULE_INT16 = 7,
  FERRULE_INT32 = 8,
  FERRULE_INT64 = 9,
  FERRULE_BOOL = 10
};

enum { FERRULE_CPU = 0, FERRULE_CUDA = 1, FERRULE_XPU = 2, FERRULE_NPU = 3 };

typedef struct ferrule_tensor {
  const void* data; /* An output's is written all the same. */
  int32_t dtype;
  int32_t rank;
  const int64_t* shape;
  const int64_t* strides; /* In elements. NULL stands for dense rows in order. */
  int32_t device_type;
  int32_t device_index;
} ferrule_tensor;

/* The caller's pool. `run` calls `worker(state)` on between 1 and `workers` threads, and returns once those calls have.
 */
typedef struct ferrule_threads {
  int32_t count;
  void (*run)(void* pool, int32_t workers, void (*worker)(void* state), void* state);
  void* pool;
} ferrule_threads;

typedef struct ferrule_recording ferrule_recording;

/* Zeros are the defaults. */
typedef struct ferrule_context {
  void* stream;                   /* A cudaStream_t, a sycl::queue* or an aclrtStream. */
  const ferrule_threads* threads; /* NULL stands for OpenMP. */
  void* workspace;                /* On the tensors' device. One buffer serves all calls on a stream. */
  size_t workspace_bytes;
  size_t* workspace_query; /* If set, ops are checked and raise this to the bytes that they need, and do not run. */
  ferrule_recording* recording; /* If set, ops are checked and kept there, and do not run. */
  const char* backend;          /* For CPU tensors, such as "reference". A GPU's only choose a variant of its own. */
  const void* next;             /* NULL, or the first of a chain of `ferrule_option`s. */
} ferrule_context;

/* A token's bits do not depend on the rest of the batch, if the value is not 0. */
enum { FERRULE_OPTION_BATCH_INVARIANT = 1 };

typedef struct ferrule_option {
  int32_t name;
  int32_t value;
  const void* next;
} ferrule_option;

/* Succeeds if the back end "cpu", "cuda", "sycl", "ascend" or "reference" can run here. If not, the message says why.
 */
FERRULE_API ferrule_status ferrule_check_backend(const char* name);

/* A recording holds the addresses of its calls' data and workspace. It needs no ferrule_tensor after the call. */
FERRULE_API ferrule_status ferrule_recording_create(ferrule_recording** recording);
FERRULE_API ferrule_status ferrule_recording_replay(const ferrule_context* context, const ferrule_recording* recording);
FERRULE_API void ferrule_recording_destroy(ferrule_recording* recording);

/* activation.h */

enum {
  FERRULE_NO_ACTIVATION = -1,
  FERRULE_SILU = 0,
  FERRULE_SIGMOID = 1,
  FERRULE_GELU = 2,
  FERRULE_GELU_TANH = 3,
  FERRULE_QUICK_GELU = 4,
  FERRULE_RELU = 5,
  FERRULE_RELU2 = 6,
  FERRULE_TANH = 7
};

/* norm.h */

enum { FERRULE_ROUTE_AUTO = 0, FERRULE_ROUTE_FUSED = 1, FERRULE_ROUTE_SPLIT = 2 };

FERRULE_API ferrule_status ferrule_rms_norm(const ferrule_context* context, const ferrule_tensor* out,
                                            const ferrule_tensor* x, const ferrule_tensor* weight, float eps,
                                            float weight_offset);
FERRULE_API ferrule_status ferrule_add_rms_norm(const ferrule_context* context, const ferrule_tensor* out,
                                                const ferrule_tensor* total, const ferrule_tensor* x,
                                                const ferrule_tensor* residual, const ferrule_tensor* weight, float eps,
                                                float weight_offset);
FERRULE_API ferrule_status ferrule_add_rms_norm_(const ferrule_context* context, const ferrule_tensor* x,
                                                 const ferrule_tensor* residual, const ferrule_tensor* weight,
                                                 float eps, float weight_offset);
/* A `group_size` of 0 is the whole row. */
FERRULE_API ferrule_status ferrule_gated_rms_norm(const ferrule_context* context, const ferrule_tensor* out,
                                                  const ferrule_tensor* x, const ferrule_tensor* gate,
                                                  const ferrule_tensor* weight, float eps, int32_t activation,
                                                  bool norm_before_gate, int64_t group_size, int32_t route);
FERRULE_API ferrule_status ferrule_layer_norm(const ferrule_context* context, const ferrule_tensor* out,
                                              const ferrule_tensor* x, const ferrule_tensor* weight,
                                              const ferrule_tensor* bias, float eps, float weight_offset);

/* fp8.h */

enum { FERRULE_PER_TENSOR = 0, FERRULE_PER_TOKEN = 1, FERRULE_PER_GROUP = 2, FERRULE_GIVEN_SCALE = 3 };

typedef struct ferrule_fp8_options {
  int32_t per;
  int64_t group_size;             /* For FERRULE_PER_GROUP. */
  const ferrule_tensor* scale_ub; /* One float32, or NULL. */
} ferrule_fp8_options;

FERRULE_API ferrule_status ferrule_quantize_fp8(const ferrule_context* context, const ferrule_tensor* q,
                                                const ferrule_tensor* scale, const ferrule_tensor* x,
                                                const ferrule_fp8_options* options);
FERRULE_API ferrule_status ferrule_rms_norm_fp8(const ferrule_context* context, const ferrule_tensor* q,
                                                const ferrule_tensor* scale, const ferrule_tensor* x,
                                                const ferrule_tensor* gate, const ferrule_tensor* weight, float eps,
                                                float weight_offset, const ferrule_fp8_options* options);
FERRULE_API ferrule_status ferrule_add_rms_norm_fp8_(const ferrule_context* context, const ferrule_tensor* q,
                                                     const ferrule_tensor* scale, const ferrule_tensor* x,
                                                     const ferrule_tensor* residual, const ferrule_tensor* weight,
                                                     float eps, float weight_offset,
                                                     const ferrule_fp8_options* options);
FERRULE_API ferrule_status ferrule_concat_quantize_fp8(const ferrule_context* context, const ferrule_tensor* q,
                                                       const ferrule_tensor* q_nope, const ferrule_tensor* q_rope,
                                                       const ferrule_tensor* scale);

/* quant.h. A type is ggml's id. */

/* Only the first is stable between releases: store no other. */
enum { FERRULE_LAYOUT_GGUF = 0, FERRULE_LAYOUT_INTERLEAVED = 1 };

typedef struct ferrule_weight {
  ferrule_tensor data;
  int32_t type;
  int32_t layout;
} ferrule_weight;

typedef struct ferrule_quant_type {
  const char* name;
  int32_t type;
  int32_t block_size; /* In values. */
  int32_t block_bytes;
  bool can_dequantize; /* Whether the ops take it. */
  bool can_quantize;
} ferrule_quant_type;

FERRULE_API ferrule_status ferrule_describe_quant_type(int32_t type, ferrule_quant_type* description);
FERRULE_API ferrule_status ferrule_dequantize(const ferrule_context* context, const ferrule_tensor* out,
                                              const ferrule_weight* weight);
FERRULE_API ferrule_status ferrule_quantize(const ferrule_context* context, const ferrule_tensor* out,
                                            const ferrule_tensor* values, int32_t type);
FERRULE_API ferrule_status ferrule_quantize_with_importance(const ferrule_context* context, const ferrule_tensor* out,
                                                            const ferrule_tensor* values, int32_t type,
                                                            const ferrule_tensor* importance);
FERRULE_API ferrule_status ferrule_quantized_matmul(const ferrule_context* context, const ferrule_tensor* out,
                                                    const ferrule_tensor* x, const ferrule_weight* weight);
FERRULE_API ferrule_status ferrule_quantized_moe(const ferrule_context* context, const ferrule_tensor* out,
                                                 const ferrule_tensor* x, const ferrule_weight* weight,
                                                 const ferrule_tensor* expert_ids);
FERRULE_API ferrule_status ferrule_quantized_moe_with_bias(const ferrule_context* context, const ferrule_tensor* out,
                                                           const ferrule_tensor* x, const ferrule_weight* weight,
                                                           const ferrule_tensor* expert_ids,
                                                           const ferrule_tensor* bias);
FERRULE_API ferrule_status ferrule_quantized_embedding(const ferrule_context* context, const ferrule_tensor* out,
                                                       const ferrule_tensor* ids, const ferrule_weight* weight);
FERRULE_API ferrule_status ferrule_packed_layout(const ferrule_context* context, const ferrule_weight* weight,
                                                 int32_t* layout);
FERRULE_API ferrule_status ferrule_pack(const ferrule_context* context, const ferrule_tensor* out, int32_t layout,
                                        const ferrule_weight* weight);

/* linear.h, elementwise.h and moe.h */

/* A `groups`, `top_groups` or `scale` of 0 stands for 1. */
typedef struct ferrule_route_options {
  bool normalize;
  bool sigmoid;
  const ferrule_tensor* bias;
  int64_t groups;
  int64_t top_groups;
  float scale;
} ferrule_route_options;

FERRULE_API ferrule_status ferrule_linear(const ferrule_context* context, const ferrule_tensor* out,
                                          const ferrule_tensor* x, const ferrule_tensor* weight,
                                          const ferrule_tensor* bias);
FERRULE_API ferrule_status ferrule_activation(const ferrule_context* context, const ferrule_tensor* out,
                                              const ferrule_tensor* x, int32_t kind);
/* An `alpha` of 0 stands for 1, and a `limit` of 0 is none. */
FERRULE_API ferrule_status ferrule_glu(const ferrule_context* context, const ferrule_tensor* out,
                                       const ferrule_tensor* gate, const ferrule_tensor* up, int32_t kind, float alpha,
                                       float limit, float up_offset);
FERRULE_API ferrule_status ferrule_swiglu(const ferrule_context* context, const ferrule_tensor* out,
                                          const ferrule_tensor* gate, const ferrule_tensor* up);
FERRULE_API ferrule_status ferrule_geglu(const ferrule_context* context, const ferrule_tensor* out,
                                         const ferrule_tensor* gate, const ferrule_tensor* up);
FERRULE_API ferrule_status ferrule_sigmoid_glu(const ferrule_context* context, const ferrule_tensor* out,
                                               const ferrule_tensor* gate, const ferrule_tensor* up);
FERRULE_API ferrule_status ferrule_multiply_add(const ferrule_context* context, const ferrule_tensor* out,
                                                const ferrule_tensor* x, const ferrule_tensor* factor,
                                                const ferrule_tensor* addend);
/* With no options, the weights are the softmax over the chosen experts. */
FERRULE_API ferrule_status ferrule_moe_route(const ferrule_context* context, const ferrule_tensor* weights,
                                             const ferrule_tensor* ids, const ferrule_tensor* logits,
                                             const ferrule_route_options* options);
FERRULE_API ferrule_status ferrule_moe_combine(const ferrule_context* context, const ferrule_tensor* out,
                                               const ferrule_tensor* results, const ferrule_tensor* weights);

/* sample.h */

/* A `repetition_penalty`, `temperature` or `top_p` of 0 stands for 1. */
typedef struct ferrule_sample_options {
  const ferrule_tensor* seen;
  float repetition_penalty;
  float temperature;
  int64_t top_k;
  float top_p;
  float min_p;
} ferrule_sample_options;

FERRULE_API ferrule_status ferrule_sample(const ferrule_context* context, const ferrule_tensor* tokens,
                                          const ferrule_tensor* logits, const ferrule_tensor* seeds,
                                          const ferrule_sample_options* options);

/* attention.h */

enum { FERRULE_ROPE_HALVES = 0, FERRULE_ROPE_ADJACENT = 1, FERRULE_ROPE_ADJACENT_TO_HALVES = 2 };

FERRULE_API ferrule_status ferrule_rope(const ferrule_context* context, const ferrule_tensor* q_out,
                                        const ferrule_tensor* k_out, const ferrule_tensor* q, const ferrule_tensor* k,
                                        const ferrule_tensor* cosines, const ferrule_tensor* sines, int32_t pairs);
FERRULE_API ferrule_status ferrule_rope_write_cache(const ferrule_context* context, const ferrule_tensor* q_out,
                                                    const ferrule_tensor* q, const ferrule_tensor* k,
                                                    const ferrule_tensor* v, const ferrule_tensor* cosines,
                                                    const ferrule_tensor* sines, int32_t pairs,
                                                    const ferrule_tensor* keys, const ferrule_tensor* values,
                                                    const ferrule_tensor* slots);
FERRULE_API ferrule_status ferrule_rope_cos_sin(const ferrule_context* context, const ferrule_tensor* cosines,
                                                const ferrule_tensor* sines, const ferrule_tensor* positions,
                                                const ferrule_tensor* inv_freq, const ferrule_tensor* axes,
                                                float scale);
/* A `window` or a `softcap` of 0 is none. `scale` has no default here: the usual one is 1 / sqrt(head size). */
FERRULE_API ferrule_status ferrule_attention(const ferrule_context* context, const ferrule_tensor* out,
                                             const ferrule_tensor* q, const ferrule_tensor* keys,
                                             const ferrule_tensor* values, const ferrule_tensor* lengths,
                                             const ferrule_tensor* mask, float scale, bool causal, int64_t window,
                                             float softcap);
FERRULE_API ferrule_status ferrule_attention_with_sinks(const ferrule_context* context, const ferrule_tensor* out,
                                                        const ferrule_tensor* q, const ferrule_tensor* keys,
                                                        const ferrule_tensor* values, const ferrule_tensor* lengths,
                                                        const ferrule_tensor* mask, float scale, bool causal,
                                                        int64_t window, float softcap, const ferrule_tensor* sinks);
/* A scale is NULL unless its cache is FP8. */
FERRULE_API ferrule_status ferrule_paged_write_cache(const ferrule_context* context, const ferrule_tensor* k,
                                                     const ferrule_tensor* v, const ferrule_tensor* keys,
                                                     const ferrule_tensor* key_scale, const ferrule_tensor* values,
                                                     const ferrule_tensor* value_scale, const ferrule_tensor* slots);
/* `window` and `softcap` are 0 for none, and `sinks` may be NULL. */
FERRULE_API ferrule_status ferrule_paged_attention(const ferrule_context* context, const ferrule_tensor* out,
                                                   const ferrule_tensor* q, const ferrule_tensor* keys,
                                                   const ferrule_tensor* key_scale, const ferrule_tensor* values,
                                                   const ferrule_tensor* value_scale, const ferrule_tensor* block_table,
                                                   const ferrule_tensor* seq_lens, float scale, int64_t window,
                                                   float softcap, const ferrule_tensor* sinks);

/* mla.h */

FERRULE_API ferrule_status ferrule_mla_write_cache(const ferrule_context* context, const ferrule_tensor* latent,
                                                   const ferrule_tensor* k_rope, const ferrule_tensor* cache,
                                                   const ferrule_tensor* cache_scale, const ferrule_tensor* slots);
FERRULE_API ferrule_status ferrule_mla_gather_cache(const ferrule_context* context, const ferrule_tensor* out,
                                                    const ferrule_tensor* cache, const ferrule_tensor* cache_scale,
                                                    const ferrule_tensor* block_table, const ferrule_tensor* seq_lens);
/* The int64 elements of a plan. */
FERRULE_API int64_t ferrule_mla_plan_size(int64_t sequences);
FERRULE_API ferrule_status ferrule_mla_plan(const ferrule_context* context, const ferrule_tensor* plan,
                                            const ferrule_tensor* seq_lens);
FERRULE_API ferrule_status ferrule_mla_decode(const ferrule_context* context, const ferrule_tensor* out,
                                              const ferrule_tensor* lse, const ferrule_tensor* q,
                                              const ferrule_tensor* q_scale, const ferrule_tensor* cache,
                                              const ferrule_tensor* cache_scale, const ferrule_tensor* block_table,
                                              const ferrule_tensor* seq_lens, const ferrule_tensor* plan, float scale);
FERRULE_API ferrule_status ferrule_mla_sparse(const ferrule_context* context, const ferrule_tensor* out,
                                              const ferrule_tensor* lse, const ferrule_tensor* q,
                                              const ferrule_tensor* q_scale, const ferrule_tensor* cache,
                                              const ferrule_tensor* cache_scale, const ferrule_tensor* slots,
                                              float scale);
FERRULE_API ferrule_status ferrule_mla_indexer(const ferrule_context* context, const ferrule_tensor* slots,
                                               const ferrule_tensor* q, const ferrule_tensor* weights,
                                               const ferrule_tensor* cache, const ferrule_tensor* cache_scale,
                                               const ferrule_tensor* block_table, const ferrule_tensor* seq_lens);
FERRULE_API ferrule_status ferrule_mla_prefill(const ferrule_context* context, const ferrule_tensor* out,
                                               const ferrule_tensor* lse, const ferrule_tensor* q,
                                               const ferrule_tensor* k, const ferrule_tensor* v,
                                               const ferrule_tensor* cu_seqlens_q, const ferrule_tensor* cu_seqlens_k,
                                               float scale, bool causal);
FERRULE_API ferrule_status ferrule_merge_attention(const ferrule_context* context, const ferrule_tensor* out,
                                                   const ferrule_tensor* lse, const ferrule_tensor* out_a,
                                                   const ferrule_tensor* lse_a, const ferrule_tensor* out_b,
                                                   const ferrule_tensor* lse_b);

/* deltanet.h */

typedef struct ferrule_sequences {
  const ferrule_tensor* cu_seqlens;
  const ferrule_tensor* slots;
  bool has_pad_slot; /* Whether `pad_slot` counts as padding, as a negative slot does. */
  int64_t pad_slot;
  const ferrule_tensor* has_initial_state;
  const ferrule_tensor* num_accepted;
} ferrule_sequences;

/* `x` is an array of `parts` tensors. */
FERRULE_API ferrule_status ferrule_causal_conv1d(const ferrule_context* context, const ferrule_tensor* out,
                                                 const ferrule_tensor* x, int32_t parts, const ferrule_tensor* weight,
                                                 const ferrule_tensor* bias, const ferrule_tensor* state,
                                                 const ferrule_sequences* sequences, int32_t activation);
/* `scale` has no default here: the usual one is 1 / sqrt(key size). */
FERRULE_API ferrule_status ferrule_gated_delta_rule(const ferrule_context* context, const ferrule_tensor* out,
                                                    const ferrule_tensor* q, const ferrule_tensor* k,
                                                    const ferrule_tensor* v, const ferrule_tensor* g,
                                                    const ferrule_tensor* beta, const ferrule_tensor* a_log,
                                                    const ferrule_tensor* dt_bias, const ferrule_tensor* state,
                                                    const ferrule_sequences* sequences, float scale, bool l2norm);

/* gguf.h. What these functions give is valid until the file is closed. */

typedef struct ferrule_gguf ferrule_gguf;
typedef struct ferrule_gguf_array ferrule_gguf_array;

/* It has no 0 at its end. */
typedef struct ferrule_text {
  const char* data;
  size_t size;
} ferrule_text;

enum {
  FERRULE_GGUF_BOOL = 0,
  FERRULE_GGUF_INT = 1,
  FERRULE_GGUF_UINT = 2,
  FERRULE_GGUF_FLOAT = 3,
  FERRULE_GGUF_STRING = 4,
  FERRULE_GGUF_ARRAY = 5
};

/* Numbers are widened. Only the fields of its kind are set. */
typedef struct ferrule_gguf_value {
  int32_t kind;
  bool as_bool;
  int64_t as_int;
  uint64_t as_uint;
  double as_float;
  ferrule_text as_string;
  const ferrule_gguf_array* as_array;
  size_t array_size;
} ferrule_gguf_value;

typedef struct ferrule_gguf_tensor {
  ferrule_text name;
  int32_t rank;
  const int64_t* shape; /* In values, outermost axis first. */
  ferrule_weight weight;
  uint64_t bytes;
} ferrule_gguf_tensor;

/* Maps a file, or a split model from the path of any shard, read-only. */
FERRULE_API ferrule_status ferrule_gguf_open(const char* path, ferrule_gguf** file);
FERRULE_API void ferrule_gguf_close(ferrule_gguf* file);
FERRULE_API size_t ferrule_gguf_tensor_count(const ferrule_gguf* file);
FERRULE_API ferrule_status ferrule_gguf_tensor_at(const ferrule_gguf* file, size_t index, ferrule_gguf_tensor* tensor);
FERRULE_API ferrule_status ferrule_gguf_find_tensor(const ferrule_gguf* file, const char* name,
                                                    ferrule_gguf_tensor* tensor);
FERRULE_API size_t ferrule_gguf_entry_count(const ferrule_gguf* file);
FERRULE_API ferrule_status ferrule_gguf_entry_at(const ferrule_gguf* file, size_t index, ferrule_text* key,
                                                 ferrule_gguf_value* value);
FERRULE_API ferrule_status ferrule_gguf_find_value(const ferrule_gguf* file, const char* key,
                                                   ferrule_gguf_value* value);
FERRULE_API ferrule_status ferrule_gguf_element_at(const ferrule_gguf_array* array, size_t index,
                                                   ferrule_gguf_value* value);

#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-use-using, performance-enum-size) */

#endif
