# Installed with the package, so that users can check their own devices.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(ferrule-conformance ${sources})
target_include_directories(ferrule-conformance PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(ferrule-conformance PRIVATE ferrule ferrule_headers)
target_compile_options(ferrule-conformance PRIVATE -O1)  # Halves its build time.

# One test for each variant, so that they run side by side. A GPU or an instruction set is tested where there is one.
add_test(NAME conformance-reference COMMAND ferrule-conformance --backend reference)
add_test(NAME conformance-cpu-portable COMMAND ferrule-conformance --backend cpu:portable)
foreach(variant IN LISTS FERRULE_CPU_VARIANTS)
  add_test(NAME conformance-cpu-${variant} COMMAND ferrule-conformance --backend cpu:${variant})
  set_tests_properties(conformance-cpu-${variant} PROPERTIES SKIP_REGULAR_EXPRESSION "^cpu:${variant} cannot run")
endforeach()
if(TARGET ferrule_cuda)
  add_test(NAME conformance-cuda COMMAND ferrule-conformance --backend cuda)
  set_tests_properties(conformance-cuda PROPERTIES SKIP_REGULAR_EXPRESSION "^cuda cannot run")
endif()
if(TARGET ferrule_sycl)
  foreach(variant sg16 sg32)
    add_test(NAME conformance-sycl-${variant} COMMAND ferrule-conformance --backend sycl:${variant})
    if(FERRULE_SYCL STREQUAL "AUTO")
      set_tests_properties(conformance-sycl-${variant} PROPERTIES SKIP_REGULAR_EXPRESSION "^sycl:${variant} cannot run")
    endif()
  endforeach()
  # The CPU device's optimiser takes most of a first run. So only the width that GPUs use gets it, and that one starts
  # first. Unoptimised kernels keep their sub-groups only with the second variable.
  set_tests_properties(conformance-sycl-sg16 PROPERTIES COST 1000)
  set_tests_properties(conformance-sycl-sg32 PROPERTIES ENVIRONMENT
                       "SYCL_PROGRAM_APPEND_COMPILE_OPTIONS=-cl-opt-disable;CL_CONFIG_CPU_O0_VECTORIZATION=true")

  # The cases that reach the xmx2d kernels, on an emulation that is in the module only if the tests are built.
  if(FERRULE_TESTS)
    set(cases "around XMX's tiles" "mla_prefill: batch" "paged_attention: batch"
        "quantized_matmul: known values" "quantized_moe: ids past" "mla_decode: workers" "mla_decode: NaN"
        "mla_decode: large scores" "mla_decode: a length past" "mla_prefill: a NaN" "mla_prefill: starts outside"
        "paged_attention: windows" "paged_attention: an index past" "gated_delta_rule: strong decay"
        "gated_delta_rule: one key" "gated_delta_rule: a NaN" "gated_delta_rule: an index past")
    list(TRANSFORM cases PREPEND "--filter;")
    add_test(NAME conformance-sycl-xmx COMMAND ferrule-conformance --backend sycl:xmx_emulated --kernel xmx2d ${cases})
    set_tests_properties(conformance-sycl-xmx PROPERTIES ENVIRONMENT FERRULE_TEST_XMX=1)
    if(FERRULE_SYCL STREQUAL "AUTO")
      set_tests_properties(conformance-sycl-xmx PROPERTIES SKIP_REGULAR_EXPRESSION "^sycl:xmx_emulated cannot run")
    endif()
  endif()
endif()
