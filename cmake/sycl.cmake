# The SYCL module. A project has one C++ compiler, so icpx is run through custom commands.
if(NOT FERRULE_SYCL)
  return()
endif()

find_program(FERRULE_ICPX icpx HINTS $ENV{HOME}/.cache/ferrule/sycl/bin)
if(NOT FERRULE_ICPX)
  if(NOT FERRULE_SYCL STREQUAL "AUTO")
    message(FATAL_ERROR "FERRULE_SYCL is ${FERRULE_SYCL}, but no icpx was found; see scripts/install_sycl.sh")
  endif()
  message(STATUS "No icpx was found: the SYCL module is left out")
  return()
endif()

cmake_path(GET FERRULE_ICPX PARENT_PATH sycl_bin)
execute_process(COMMAND g++ -print-libgcc-file-name OUTPUT_VARIABLE libgcc OUTPUT_STRIP_TRAILING_WHITESPACE)
cmake_path(GET libgcc PARENT_PATH gcc_dir)

# The system's libstdc++ is the one that programs load, whatever came with the compiler. Without the precise model and
# the two -foffload flags, divisions are approximate and quantised bytes differ. Only device code passes wide vectors,
# so the host's ABI for them does not matter.
set(sycl_flags
    -fsycl -std=c++20 -O2 -fPIC -fvisibility=hidden -Wall -Wno-psabi --sysroot=/ --gcc-install-dir=${gcc_dir}
    -fp-model=precise -ffp-contract=off -Wno-overriding-option -foffload-fp32-prec-div -foffload-fp32-prec-sqrt
    -fsycl-device-code-split=per_kernel -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src)
if(FERRULE_WERROR)
  list(APPEND sycl_flags -Werror)
endif()
if(FERRULE_SYCL_SANITIZE)
  # The CPU device compiles a check for each lane of each access, which takes it minutes for an unrolled kernel.
  # So loops stay loops, and the private arrays that this leaves are not checked.
  list(APPEND sycl_flags -Xarch_device -fsanitize=address -DFERRULE_KEEP_LOOPS -fno-unroll-loops
       -Xarch_device -mllvm=-asan-stack=0 -Xarch_device -mllvm=-asan-spir-privates=0)
endif()
set(sycl_link_flags
    -Xspirv-translator -spirv-ext=+SPV_INTEL_2d_block_io,+SPV_INTEL_subgroup_matrix_multiply_accumulate)
# For scripts/check_intel_isa.py.
file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/sycl_command.txt CONTENT "${FERRULE_ICPX};${sycl_flags};${sycl_link_flags}")

# Compiles `source`, and appends its object file to the list named `objects`.
function(ferrule_sycl_object objects source)
  cmake_path(GET source STEM stem)
  set(object ${PROJECT_BINARY_DIR}/sycl/${stem}.o)
  add_custom_command(
    OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d COMMENT "Building SYCL object ${stem}.o" VERBATIM
    COMMAND ${FERRULE_ICPX} ${sycl_flags} -MMD -MF ${object}.d -MT ${object} -c ${source} -o ${object})
  set(${objects} ${${objects}} ${object} PARENT_SCOPE)
endfunction()

# Links the object files that follow. Kernels stay in SPIR-V, which the driver compiles on first use, for any GPU.
function(ferrule_sycl_link target file mode)
  set(output ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/${file})
  add_custom_command(
    OUTPUT ${output} DEPENDS ${ARGN} COMMENT "Linking SYCL ${file}" VERBATIM
    COMMAND ${FERRULE_ICPX} ${sycl_flags} ${sycl_link_flags} -fsycl-max-parallel-link-jobs=2 ${mode} ${ARGN}
            -o ${output} -Wl,--enable-new-dtags,-rpath,${sycl_bin}/../lib,-rpath,$ORIGIN)
  add_custom_target(${target} ALL DEPENDS ${output})
endfunction()

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/sycl ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
file(GLOB_RECURSE sycl_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/backends/sycl/*.cpp)
foreach(source IN LISTS sycl_sources)
  ferrule_sycl_object(sycl_objects ${source})
endforeach()
if(FERRULE_TESTS)
  list(APPEND sycl_flags -I${PROJECT_SOURCE_DIR})
  option(FERRULE_TEST_AMX "Multiply on AMX in the emulation of XMX" OFF)
  if(FERRULE_TEST_AMX)
    list(APPEND sycl_flags -DFERRULE_TEST_AMX)
  endif()
  ferrule_sycl_object(sycl_objects ${PROJECT_SOURCE_DIR}/tests/cpp/sycl/emulated.cpp)
endif()
ferrule_sycl_link(ferrule_sycl libferrule_sycl.so "-shared;-Wl,${FERRULE_MODULE_EXPORTS}" ${sycl_objects})
