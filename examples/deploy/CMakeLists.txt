cmake_minimum_required(VERSION 3.25)
project(deploy LANGUAGES CXX)

find_package(kiln 0.1 REQUIRED)

add_executable(build_network build_network.cpp)
target_link_libraries(build_network PRIVATE kiln::network)

add_executable(run_model run_model.cpp)
target_link_libraries(run_model PRIVATE kiln::kiln)

# Kiln needs no CUDA toolkit. This program does, for its own memory and stream.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_compile_definitions(run_model PRIVATE WITH_CUDA)
  target_link_libraries(run_model PRIVATE CUDA::cudart_static)
endif()
