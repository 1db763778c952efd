# A wheel holds the C++ package inside the Python package. A plain install holds the C++ package alone.
include(CMakePackageConfigHelpers)
if(SKBUILD)
  set(prefix torch_kiln/)
  install(TARGETS _core LIBRARY DESTINATION torch_kiln)
endif()

install(TARGETS kiln EXPORT kiln LIBRARY DESTINATION ${prefix}lib INCLUDES DESTINATION ${prefix}include)
install(DIRECTORY include/kiln DESTINATION ${prefix}include)

# The builder's headers, for networks and converters that users write, keep their short names out of others' way.
add_library(network INTERFACE)
target_link_libraries(network INTERFACE kiln)
set(builder ${prefix}include/kiln/builder)
install(TARGETS network EXPORT kiln INCLUDES DESTINATION ${builder})
install(DIRECTORY src/aten src/network src/shape src/support "${FMT_INCLUDE}/fmt"
        DESTINATION ${builder} FILES_MATCHING PATTERN "*.h")
install(FILES src/convert/registry.h DESTINATION ${builder}/convert)

install(EXPORT kiln NAMESPACE kiln:: FILE kilnConfig.cmake DESTINATION ${prefix}lib/cmake/kiln)
write_basic_package_version_file(kilnConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES "${PROJECT_BINARY_DIR}/kilnConfigVersion.cmake" DESTINATION ${prefix}lib/cmake/kiln)
