// The part of CANN's C interface that Ferrule calls, declared here so that building needs no toolkit. The names and
// values are those of acl_rt.h, acl_meta.h and the aclnn_*.h of CANN 8.1.
#pragma once

#include <cstddef>
#include <cstdint>

struct aclTensor;
struct aclScalar;
struct aclIntArray;
struct aclOpExecutor;

using aclError = int;
using aclnnStatus = int32_t;
using aclrtStream = void*;
using aclrtContext = void*;

inline constexpr aclError ACL_SUCCESS = 0;
inline constexpr aclError ACL_ERROR_REPEAT_INITIALIZE = 100002;

// NOLINTBEGIN(performance-enum-size): these have the size of C's enums.
enum aclDataType : int { ACL_FLOAT = 0, ACL_FLOAT16 = 1, ACL_BF16 = 27 };
enum aclFormat : int { ACL_FORMAT_ND = 2 };
enum aclrtMemMallocPolicy : int { ACL_MEM_MALLOC_HUGE_FIRST = 0 };
enum aclrtMemcpyKind : int { ACL_MEMCPY_DEFAULT = 4 };
// NOLINTEND(performance-enum-size)

#pragma GCC visibility push(default)
extern "C" {

// libascendcl
aclError aclInit(const char* config_path);
const char* aclGetRecentErrMsg();
const char* aclrtGetSocName();
aclError aclrtGetDeviceCount(uint32_t* count);
aclError aclrtGetDevice(int32_t* device);
aclError aclrtSetDevice(int32_t device);
aclError aclrtGetCurrentContext(aclrtContext* context);
aclError aclrtSetCurrentContext(aclrtContext context);
aclError aclrtMalloc(void** memory, size_t bytes, aclrtMemMallocPolicy policy);
aclError aclrtFree(void* memory);
aclError aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes, aclrtMemcpyKind kind);
aclError aclrtSynchronizeStream(aclrtStream stream);
aclError aclrtSynchronizeDevice();

// libnnopbase
aclTensor* aclCreateTensor(const int64_t* shape, uint64_t rank, aclDataType dtype, const int64_t* strides,
                           int64_t offset, aclFormat format, const int64_t* storage_shape, uint64_t storage_rank,
                           void* storage);
aclScalar* aclCreateScalar(void* value, aclDataType dtype);
aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t count);
aclnnStatus aclDestroyTensor(const aclTensor* tensor);
aclnnStatus aclDestroyScalar(const aclScalar* scalar);
aclnnStatus aclDestroyIntArray(const aclIntArray* array);
aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor* executor);
aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor);

// An op has two phases. The first checks the arguments and makes an executor. The second, which has this type for
// every op, puts the executor's kernels on a stream and frees it.
using AclnnLaunch = aclnnStatus(void* workspace, uint64_t workspace_bytes, aclOpExecutor* executor, aclrtStream stream);

// libopapi_math, or libopapi
aclnnStatus aclnnInplaceCopyGetWorkspaceSize(aclTensor* self, const aclTensor* from, uint64_t* bytes,
                                             aclOpExecutor** executor);
aclnnStatus aclnnInplaceFillScalarGetWorkspaceSize(aclTensor* self, const aclScalar* value, uint64_t* bytes,
                                                   aclOpExecutor** executor);
aclnnStatus aclnnAddGetWorkspaceSize(const aclTensor* self, const aclTensor* other, const aclScalar* alpha,
                                     aclTensor* out, uint64_t* bytes, aclOpExecutor** executor);
aclnnStatus aclnnInplaceAddGetWorkspaceSize(const aclTensor* self, const aclTensor* other, const aclScalar* alpha,
                                            uint64_t* bytes, aclOpExecutor** executor);
aclnnStatus aclnnInplaceAddsGetWorkspaceSize(const aclTensor* self, const aclScalar* other, const aclScalar* alpha,
                                             uint64_t* bytes, aclOpExecutor** executor);
aclnnStatus aclnnInplaceMulGetWorkspaceSize(aclTensor* self, const aclTensor* other, uint64_t* bytes,
                                            aclOpExecutor** executor);
aclnnStatus aclnnMeanGetWorkspaceSize(const aclTensor* self, const aclIntArray* axes, bool keeps_axes,
                                      aclDataType dtype, aclTensor* out, uint64_t* bytes, aclOpExecutor** executor);
AclnnLaunch aclnnInplaceCopy, aclnnInplaceFillScalar, aclnnAdd, aclnnInplaceAdd, aclnnInplaceAdds, aclnnInplaceMul,
    aclnnMean;

// libopapi_nn, or libopapi
aclnnStatus aclnnRmsNormGetWorkspaceSize(const aclTensor* x, const aclTensor* gamma, double eps, const aclTensor* out,
                                         const aclTensor* rstd, uint64_t* bytes, aclOpExecutor** executor);
aclnnStatus aclnnLayerNormGetWorkspaceSize(const aclTensor* x, const aclIntArray* normalized_shape,
                                           const aclTensor* weight, const aclTensor* bias, double eps, aclTensor* out,
                                           aclTensor* mean, aclTensor* rstd, uint64_t* bytes, aclOpExecutor** executor);
aclnnStatus aclnnSiluGetWorkspaceSize(const aclTensor* self, aclTensor* out, uint64_t* bytes, aclOpExecutor** executor);
aclnnStatus aclnnSigmoidGetWorkspaceSize(const aclTensor* self, aclTensor* out, uint64_t* bytes,
                                         aclOpExecutor** executor);
AclnnLaunch aclnnRmsNorm, aclnnLayerNorm, aclnnSilu, aclnnSigmoid;
}
#pragma GCC visibility pop
