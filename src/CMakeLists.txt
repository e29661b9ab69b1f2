find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(ferrule_headers INTERFACE)
target_include_directories(ferrule_headers INTERFACE ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS formats/*.cpp gguf/*.cpp graph/*.cpp ops/*.cpp runtime/*.cpp backends/reference/*.cpp
     ../bindings/c/*.cpp)
add_library(ferrule SHARED ${sources})
foreach(name memory module parallel gemm/driver gemm/expert_shares gemm/fused_driver portable)
  target_sources(ferrule PRIVATE backends/cpu/${name}.cpp)
endforeach()

# These come after portable.cpp: of a shared inline function, the linker keeps the first copy, which runs anywhere.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(ferrule PRIVATE backends/cpu/avx2.cpp backends/cpu/avx512.cpp backends/cpu/amx.cpp)
  set(FERRULE_CPU_VARIANTS avx2 avx512 amx PARENT_SCOPE)
  # Other tunings turn one vector multiplication by a constant into six shifts and additions.
  set_source_files_properties(backends/cpu/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c;-mtune=znver2")
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c -mtune=icelake-server)
  set_source_files_properties(backends/cpu/avx512.cpp PROPERTIES COMPILE_OPTIONS "${avx512}")
  set_source_files_properties(backends/cpu/amx.cpp PROPERTIES COMPILE_OPTIONS "${avx512};-mavx512bf16;-mamx-tile;-mamx-bf16")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(ferrule PRIVATE backends/cpu/neon.cpp)
  set(FERRULE_CPU_VARIANTS neon PARENT_SCOPE)
  set_source_files_properties(backends/cpu/neon.cpp PROPERTIES COMPILE_OPTIONS -march=armv8.2-a+dotprod)
endif()

target_include_directories(ferrule PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(ferrule INTERFACE cxx_std_20)
target_link_libraries(ferrule PRIVATE ferrule_headers OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_link_options(ferrule PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/ferrule.map)
