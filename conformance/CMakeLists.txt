# Installed with the package, so that users can check their own devices.
file(GLOB sources CONFIGURE_DEPENDS *.cpp cases/*.cpp)
add_executable(ferrule-conformance ${sources})
target_include_directories(ferrule-conformance PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(ferrule-conformance PRIVATE ferrule ferrule_headers)
target_compile_options(ferrule-conformance PRIVATE -O1)  # Halves its build time.
install(TARGETS ferrule-conformance DESTINATION ${FERRULE_INSTALL_DIR})
add_test(NAME conformance COMMAND ferrule-conformance)
