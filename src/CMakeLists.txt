find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(ferrule_headers INTERFACE)
target_include_directories(ferrule_headers INTERFACE ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS formats/*.cpp gguf/*.cpp graph/*.cpp ops/*.cpp runtime/*.cpp backends/reference/*.cpp
     backends/ascend/*.cpp ../bindings/c/*.cpp)
add_library(ferrule SHARED ${sources})
foreach(name memory module parallel gemm/driver gemm/expert_shares gemm/fused_driver portable)
  target_sources(ferrule PRIVATE backends/cpu/${name}.cpp)
endforeach()

# Each comes after those that need less of a processor: of a shared inline function, the linker keeps the first copy.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(variants avx2 avx512bw avx512 amx)
  set(variant_files avx2 avx512bw avx512 avx512_bf16 amx)
  # Other tunings turn one vector multiplication by a constant into six shifts and additions.
  set_source_files_properties(backends/cpu/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c;-mtune=znver2")
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mtune=icelake-server)
  set_source_files_properties(backends/cpu/avx512bw.cpp PROPERTIES COMPILE_OPTIONS "${avx512}")
  set_source_files_properties(backends/cpu/avx512.cpp PROPERTIES COMPILE_OPTIONS "${avx512};-mavx512vnni")
  set_source_files_properties(backends/cpu/avx512_bf16.cpp PROPERTIES COMPILE_OPTIONS "${avx512};-mavx512bf16")
  set_source_files_properties(backends/cpu/amx.cpp PROPERTIES COMPILE_OPTIONS "${avx512};-mavx512vnni;-mavx512bf16;-mamx-bf16;-mamx-tile;-mamx-int8")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(variants neon i8mm)
  set(variant_files ${variants})
  set_source_files_properties(backends/cpu/neon.cpp PROPERTIES COMPILE_OPTIONS -march=armv8.2-a+dotprod)
  set_source_files_properties(backends/cpu/i8mm.cpp PROPERTIES COMPILE_OPTIONS -march=armv8.2-a+dotprod+i8mm)
endif()
foreach(name ${variant_files})
  target_sources(ferrule PRIVATE backends/cpu/${name}.cpp)
endforeach()
set(FERRULE_CPU_VARIANTS ${variants} PARENT_SCOPE)

target_include_directories(ferrule PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(ferrule INTERFACE cxx_std_20)
target_link_libraries(ferrule PRIVATE ferrule_headers OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_link_options(ferrule PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/ferrule.map)
