# `cmake --install` gives the library for C and C++. Its component `python` gives the Python package's files instead.
include(CMakePackageConfigHelpers)

set(modules)
if(TARGET ferrule_cuda)
  list(APPEND modules $<TARGET_FILE:ferrule_cuda>)
endif()
if(TARGET ferrule_sycl)
  list(APPEND modules ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libferrule_sycl.so)
endif()

if(FERRULE_TORCH)
  install(PROGRAMS $<TARGET_FILE:ferrule> $<TARGET_FILE:ferrule_torch> $<TARGET_FILE:ferrule-conformance> ${modules}
          DESTINATION ferrule/lib COMPONENT python EXCLUDE_FROM_ALL)
endif()

# The library looks for its modules in its own folder.
install(TARGETS ferrule EXPORT ferrule)
install(PROGRAMS ${modules} DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(DIRECTORY include/ferrule TYPE INCLUDE)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/ferrule)
install(EXPORT ferrule NAMESPACE ferrule:: FILE ferrule-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(ferrule-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/ferrule-config-version.cmake DESTINATION ${package_dir})

file(RELATIVE_PATH prefix_from_pkgconfig /${CMAKE_INSTALL_LIBDIR}/pkgconfig /)
configure_file(cmake/ferrule.pc.in ferrule.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/ferrule.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
