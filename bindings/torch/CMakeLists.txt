# Built against the stable ABI of PyTorch 2.10, so that one binary serves that release and all later ones.
find_package(Python REQUIRED COMPONENTS Interpreter)
include(${PROJECT_SOURCE_DIR}/cmake/torch.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(ferrule_torch MODULE ${sources})
target_compile_definitions(ferrule_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_include_directories(ferrule_torch SYSTEM PRIVATE ${torch_headers})
target_include_directories(ferrule_torch PRIVATE ${PROJECT_SOURCE_DIR})
# libtorch_cpu is found at run time among the libraries that `import torch` has loaded.
target_link_libraries(ferrule_torch PRIVATE ferrule ferrule_headers ${torch_library} ${CMAKE_DL_LIBS})
target_link_options(ferrule_torch PRIVATE LINKER:${FERRULE_MODULE_EXPORTS})
