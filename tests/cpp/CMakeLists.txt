# The unit tests use the conformance suite's assertions, since GoogleTest cannot be had with only g++, make and pip.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(ferrule-unit-tests ${sources})
target_include_directories(ferrule-unit-tests PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(ferrule-unit-tests PRIVATE ferrule ferrule_headers)
target_compile_options(ferrule-unit-tests PRIVATE -O1)
add_test(NAME unit COMMAND ferrule-unit-tests)
