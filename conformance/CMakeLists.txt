# Installed with the package, so that users can check their own devices.
file(GLOB sources CONFIGURE_DEPENDS *.cpp cases/*.cpp)
add_executable(ferrule-conformance ${sources})
target_include_directories(ferrule-conformance PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(ferrule-conformance PRIVATE ferrule ferrule_headers)
target_compile_options(ferrule-conformance PRIVATE -O1)  # Halves its build time.

# One test for each back end, so that they run side by side. A GPU is tested where there is one.
foreach(backend cpu reference)
  add_test(NAME conformance-${backend} COMMAND ferrule-conformance --backend ${backend})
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
endif()
