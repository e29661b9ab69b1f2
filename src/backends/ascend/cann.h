// CANN's functions, looked up in its libraries at first use.
#pragma once

#include "backends/ascend/acl.h"

namespace ferrule::ascend {

/// A library that stays open for the life of the process. Throws the reason if it, or a function in it, is missing.
class Library {
 public:
  explicit Library(const char* name);
  void* find(const char* function) const;

 private:
  const char* name_;
  void* handle_;
};

/// The library with one family of ops. Newer releases have one for each family, and older ones have libopapi.
Library op_library(const char* of_family);

template <class Plan>
struct AclnnOp {
  const char* name;
  Plan* plan;
  AclnnLaunch* launch;
};

// NOLINTBEGIN(bugprone-macro-parentheses): `name` is declared.
#define FERRULE_CANN_FIND(library, name) reinterpret_cast<decltype(&::name)>((library).find(#name))
#define FERRULE_CANN_FUNCTION(library, name) decltype(&::name) name = FERRULE_CANN_FIND(library, name)
#define FERRULE_CANN_OP(library, name)                                                                           \
  AclnnOp<decltype(::name##GetWorkspaceSize)> name = {#name, FERRULE_CANN_FIND(library, name##GetWorkspaceSize), \
                                                      FERRULE_CANN_FIND(library, name)}
// NOLINTEND(bugprone-macro-parentheses)

struct Cann {
  Library runtime{"libascendcl.so"};
  FERRULE_CANN_FUNCTION(runtime, aclInit);
  FERRULE_CANN_FUNCTION(runtime, aclGetRecentErrMsg);
  FERRULE_CANN_FUNCTION(runtime, aclrtGetSocName);
  FERRULE_CANN_FUNCTION(runtime, aclrtGetDeviceCount);
  FERRULE_CANN_FUNCTION(runtime, aclrtGetDevice);
  FERRULE_CANN_FUNCTION(runtime, aclrtSetDevice);
  FERRULE_CANN_FUNCTION(runtime, aclrtGetCurrentContext);
  FERRULE_CANN_FUNCTION(runtime, aclrtSetCurrentContext);
  FERRULE_CANN_FUNCTION(runtime, aclrtMalloc);
  FERRULE_CANN_FUNCTION(runtime, aclrtFree);
  FERRULE_CANN_FUNCTION(runtime, aclrtMemcpy);
  FERRULE_CANN_FUNCTION(runtime, aclrtSynchronizeStream);
  FERRULE_CANN_FUNCTION(runtime, aclrtSynchronizeDevice);

  Library base{"libnnopbase.so"};
  FERRULE_CANN_FUNCTION(base, aclCreateTensor);
  FERRULE_CANN_FUNCTION(base, aclCreateScalar);
  FERRULE_CANN_FUNCTION(base, aclCreateIntArray);
  FERRULE_CANN_FUNCTION(base, aclDestroyTensor);
  FERRULE_CANN_FUNCTION(base, aclDestroyScalar);
  FERRULE_CANN_FUNCTION(base, aclDestroyIntArray);
  FERRULE_CANN_FUNCTION(base, aclSetAclOpExecutorRepeatable);
  FERRULE_CANN_FUNCTION(base, aclDestroyAclOpExecutor);

  Library math = op_library("libopapi_math.so");
  FERRULE_CANN_OP(math, aclnnInplaceCopy);
  FERRULE_CANN_OP(math, aclnnInplaceFillScalar);
  FERRULE_CANN_OP(math, aclnnAdd);
  FERRULE_CANN_OP(math, aclnnInplaceAdd);
  FERRULE_CANN_OP(math, aclnnInplaceAdds);
  FERRULE_CANN_OP(math, aclnnInplaceMul);
  FERRULE_CANN_OP(math, aclnnMean);

  Library nn = op_library("libopapi_nn.so");
  FERRULE_CANN_OP(nn, aclnnRmsNorm);
  FERRULE_CANN_OP(nn, aclnnLayerNorm);
  FERRULE_CANN_OP(nn, aclnnSilu);
  FERRULE_CANN_OP(nn, aclnnSigmoid);
};

#undef FERRULE_CANN_OP
#undef FERRULE_CANN_FUNCTION
#undef FERRULE_CANN_FIND

/// Throws if CANN is not there.
const Cann& cann();

/// Throws CANN's message unless the status is success. `phase` ends the function's name.
void check(aclError status, const char* function, const char* phase = "");

}  // namespace ferrule::ascend
