# Sets `torch_headers` and `torch_library` to where the PyTorch of ${Python_EXECUTABLE} says that they are. A wheel has
# them inside the package, and conda-forge in the environment's own folders.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c [[
from torch.utils.cpp_extension import include_paths, library_paths
print("\ninclude:" + ";".join(include_paths()) + "\nlibrary:" + ";".join(library_paths()))]]
  OUTPUT_VARIABLE answer ERROR_VARIABLE complaint RESULT_VARIABLE status)
if(NOT status EQUAL 0 OR NOT answer MATCHES "\ninclude:([^\n]*)\nlibrary:([^\n]*)")
  message(FATAL_ERROR "The PyTorch ops need PyTorch 2.10 or later and setuptools, but ${Python_EXECUTABLE} could not "
                      "import torch.utils.cpp_extension:\n${complaint}")
endif()
set(include_paths "${CMAKE_MATCH_1}")
set(library_paths "${CMAKE_MATCH_2}")

# Not cached: pip's isolated builds each have a PyTorch of their own.
set(stable_header torch/csrc/stable/library.h)
find_path(torch_headers ${stable_header} PATHS ${include_paths} NO_DEFAULT_PATH NO_CACHE)
if(NOT torch_headers)
  message(FATAL_ERROR "The PyTorch of ${Python_EXECUTABLE} has no ${stable_header} in ${include_paths}. "
                      "Install PyTorch 2.10 or later, with its headers.")
endif()
find_library(torch_library torch_cpu PATHS ${library_paths} NO_DEFAULT_PATH NO_CACHE)
if(NOT torch_library)
  message(FATAL_ERROR "The PyTorch of ${Python_EXECUTABLE} has no libtorch_cpu in ${library_paths}.")
endif()
