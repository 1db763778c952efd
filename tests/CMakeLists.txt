find_package(GTest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS cpp/*.cpp)
add_executable(kiln_tests ${test_sources})
target_link_libraries(kiln_tests PRIVATE kiln GTest::gtest_main)
