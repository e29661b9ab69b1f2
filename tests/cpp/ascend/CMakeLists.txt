# A mock of CANN, under the real libraries' names. It stays out of lib/, where the library would find it unasked.
set(mock ${CMAKE_CURRENT_BINARY_DIR}/cann)

function(ferrule_mock_library target folder name)
  add_library(${target} SHARED ${ARGN})
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PUBLIC ferrule_headers)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${mock}/${folder})
endfunction()

ferrule_mock_library(mock-ascendcl runtime ascendcl mock/runtime.cpp)
ferrule_mock_library(mock-nnopbase runtime nnopbase mock/handles.cpp mock/elements.cpp)
target_link_libraries(mock-nnopbase PUBLIC mock-ascendcl)

# The library does not export its helpers for strides.
set(layout "$<FILTER:$<TARGET_OBJECTS:ferrule>,INCLUDE,/runtime/layout\\.cpp>")
target_sources(mock-nnopbase PRIVATE ${layout})

# The ops as newer releases have them, as older ones do, and with some missing.
ferrule_mock_library(mock-math split opapi_math mock/math_ops.cpp)
ferrule_mock_library(mock-nn split opapi_nn mock/nn_ops.cpp ${layout})
ferrule_mock_library(mock-opapi joined opapi $<TARGET_OBJECTS:mock-math> $<TARGET_OBJECTS:mock-nn> ${layout})
ferrule_mock_library(mock-incomplete incomplete opapi $<TARGET_OBJECTS:mock-math>)
foreach(target mock-math mock-nn mock-opapi mock-incomplete)
  target_link_libraries(${target} PUBLIC mock-nnopbase)
endforeach()

add_executable(ferrule-ascend-tests main.cpp backend_test.cpp c_api_test.cpp mock_test.cpp
               "$<FILTER:$<TARGET_OBJECTS:ferrule-conformance>,EXCLUDE,/cases/[^/]*$|/main\\.cpp>")
target_link_libraries(ferrule-ascend-tests PRIVATE ferrule mock-opapi)
target_compile_options(ferrule-ascend-tests PRIVATE -O1)

# The manual's example.
set(page ${PROJECT_SOURCE_DIR}/docs/ascend.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
file(READ ${page} manual)
string(REGEX MATCH "```cpp\n([^`]*)```" block "${manual}")
file(CONFIGURE OUTPUT example.cpp CONTENT "${CMAKE_MATCH_1}" @ONLY)
add_executable(ferrule-ascend-example ${CMAKE_CURRENT_BINARY_DIR}/example.cpp)
target_link_libraries(ferrule-ascend-example PRIVATE ferrule)

# Runs a command with the mock's runtime, and with the ops in the folder `ops`.
function(ferrule_mock_test name ops)
  cmake_parse_arguments(PARSE_ARGV 2 test "" "SETTING;PRINTS" "COMMAND")
  add_test(NAME ${name} COMMAND ${test_COMMAND})
  set_property(TEST ${name} PROPERTY ENVIRONMENT LD_LIBRARY_PATH=${mock}/runtime:${mock}/${ops} ${test_SETTING})
  set_property(TEST ${name} PROPERTY PASS_REGULAR_EXPRESSION ${test_PRINTS})
endfunction()

set(suite ferrule-conformance --backend ascend)
ferrule_mock_test(ascend-unit joined COMMAND ferrule-ascend-tests)
ferrule_mock_test(ascend-example joined COMMAND ferrule-ascend-example PRINTS "^-2.000\n$")
ferrule_mock_test(conformance-ascend-mock split COMMAND ${suite} --device 1)
set_tests_properties(conformance-ascend-mock PROPERTIES FAIL_REGULAR_EXPRESSION "\n0 passed")
ferrule_mock_test(ascend-no-library none COMMAND ${suite} PRINTS "cannot run: CANN does not load.*libopapi.so")
ferrule_mock_test(ascend-no-symbol incomplete COMMAND ${suite} PRINTS "cannot run: .* has no aclnnRmsNorm")
ferrule_mock_test(ascend-no-device joined COMMAND ${suite} SETTING FERRULE_MOCK_NPUS=0 PRINTS "CANN finds no device")
foreach(chip Ascend310P3 Ascend910B)
  ferrule_mock_test(ascend-old-chip-${chip} joined COMMAND ${suite} SETTING FERRULE_MOCK_CHIP=${chip}
                    PRINTS "cannot run: it needs an Atlas A2.* found ${chip}")
endforeach()

# On the hardware, where there is some.
add_test(NAME conformance-ascend COMMAND ${suite})
set_tests_properties(conformance-ascend PROPERTIES SKIP_REGULAR_EXPRESSION "^ascend cannot run")
