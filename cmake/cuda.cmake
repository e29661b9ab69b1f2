# The CUDA module. It links the runtime statically, so it needs only a driver where it runs.
if(NOT FERRULE_CUDA)
  return()
endif()

find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
  string(REGEX MATCH "release (1[2-9]|[2-9][0-9])\\." nvcc_is_recent "${nvcc_banner}")
endif()
if(NOT nvcc_is_recent)
  unset(CMAKE_CUDA_COMPILER CACHE)
  if(NOT FERRULE_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "FERRULE_CUDA is ${FERRULE_CUDA}, but no nvcc of CUDA 12 or later was found")
  endif()
  message(STATUS "No nvcc of CUDA 12 or later was found: the CUDA module is left out")
  return()
endif()

# Later chips compile the PTX. It must be Hopper's: kernels that start early there have to contain their wait.
set(FERRULE_CUDA_ARCHITECTURES 80-real 90a-real 90-virtual CACHE STRING "What the CUDA module is built for")
if(FERRULE_CUDA_ARCHITECTURES MATCHES "(^|;)(8[0-9](-virtual)?)(;|$)")
  message(FATAL_ERROR "FERRULE_CUDA_ARCHITECTURES has ${CMAKE_MATCH_2}, and Ampere's PTX would hang on later chips. "
                      "Name each chip before Hopper as 80-real, 86-real and so on.")
endif()
set(CMAKE_CUDA_ARCHITECTURES ${FERRULE_CUDA_ARCHITECTURES})
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
# Debian 12's CMake, 3.25.1, is one release short of knowing this flag.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS src/backends/cuda/*.cu src/backends/cuda/*.cpp)
add_library(ferrule_cuda MODULE ${cuda_sources})
target_link_libraries(ferrule_cuda PRIVATE ferrule_headers ${CMAKE_DL_LIBS})
target_include_directories(ferrule_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(ferrule_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false;-Xfatbin=-compress-all>")
# Keeps this copy of the CUDA runtime apart from a framework's.
target_link_options(ferrule_cuda PRIVATE LINKER:${FERRULE_MODULE_EXPORTS})
set_target_properties(ferrule_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
