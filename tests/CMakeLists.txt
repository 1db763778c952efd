file(GLOB simulator_sources CONFIGURE_DEPENDS simulator/*.cpp)
add_library(kiln_simulator MODULE ${simulator_sources})
embed_kernel_library(kiln_simulator "${CMAKE_CURRENT_SOURCE_DIR}")
# Sanitizers cannot follow its fibers.
target_compile_options(kiln_simulator PRIVATE -O2 -fno-sanitize=all)
# Its calls to its own CUDA functions must not reach a real driver in the same process.
target_link_options(kiln_simulator PRIVATE -Wl,-Bsymbolic -Wl,--exclude-libs,ALL)
target_link_libraries(kiln_simulator PRIVATE kiln)

# A user's library takes Kiln's code from the Python module that loads it, so it links to nothing.
add_library(example_converter MODULE ../examples/converter.cpp)
target_include_directories(example_converter PRIVATE ../include ../src)
target_link_libraries(example_converter PRIVATE kiln_third_party)

if(KILN_CPP_TESTS)
  set(INSTALL_GTEST OFF CACHE BOOL "")
  include(FetchContent)
  FetchContent_Declare(GTest GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.17.0 GIT_SHALLOW ON
                       FIND_PACKAGE_ARGS)
  FetchContent_MakeAvailable(GTest)

  file(GLOB test_sources CONFIGURE_DEPENDS cpp/*.cpp)
  add_executable(kiln_tests ${test_sources})
  list(JOIN wheel_roots [[","]] wheel_list)
  set_source_files_properties(cpp/fixtures.cpp PROPERTIES COMPILE_DEFINITIONS
                              "KILN_WHEEL_FOLDERS=\"${wheel_list}\";KILN_SIMULATOR_PATH=\"$<TARGET_FILE:kiln_simulator>\"")
  target_include_directories(kiln_tests PRIVATE .)
  target_link_libraries(kiln_tests PRIVATE kiln GTest::gtest_main)
  add_dependencies(kiln_tests kiln_simulator)
endif()
