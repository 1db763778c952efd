cmake_minimum_required(VERSION 3.25)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(kiln VERSION ${version} LANGUAGES CXX)

option(KILN_PYTHON "Build the Python module" ON)
option(KILN_TESTS "Build the GPU simulator and the C++ tests" OFF)
option(KILN_CPP_TESTS "With KILN_TESTS, build the C++ tests, which need GoogleTest" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Conditions on sizes combine with & and |, which bind as && and || would.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-parentheses)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
find_package(OpenMP REQUIRED)

# Third-party headers come from wheels: the build requirements in pyproject.toml.
execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(';'.join(filter(None, sys.path)), end='')"
                OUTPUT_VARIABLE wheel_roots)
add_library(kiln_third_party INTERFACE)
function(use_wheel_headers name folder header)
  find_path(${name}_INCLUDE "${header}" PATHS ${wheel_roots} PATH_SUFFIXES "${folder}" NO_DEFAULT_PATH NO_CACHE REQUIRED)
  target_include_directories(kiln_third_party SYSTEM INTERFACE "${${name}_INCLUDE}")
  set(${name}_INCLUDE "${${name}_INCLUDE}" PARENT_SCOPE)
endfunction()
use_wheel_headers(FMT cmeel.prefix/include fmt/base.h)
use_wheel_headers(JSON nlohmann_json/include nlohmann/json.hpp)
use_wheel_headers(DLPACK tvm_ffi/include dlpack/dlpack.h)
use_wheel_headers(CUDA nvidia/cu13/include cuda.h)
use_wheel_headers(CRT nvidia/cu13/include crt/host_defines.h)
use_wheel_headers(CCCL nvidia/cu13/include nv/target)
use_wheel_headers(CUDNN nvidia/cudnn/include cudnn.h)

# Files in a `library` folder are compiled with each generated kernel, not with Kiln. The target gets each as a string
# literal, by including its path below `root` followed by ".inc".
function(embed_kernel_library target root)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE "${root}" "${root}/*.h" "${root}/*.cuh")
  list(FILTER files INCLUDE REGEX "/library/")
  foreach(file IN LISTS files)
    set(embedded "${PROJECT_BINARY_DIR}/embedded/${file}.inc")
    add_custom_command(OUTPUT "${embedded}" DEPENDS "${root}/${file}"
                       COMMAND "${CMAKE_COMMAND}" "-DINPUT=${root}/${file}" "-DOUTPUT=${embedded}"
                               -P "${PROJECT_SOURCE_DIR}/cmake/embed.cmake")
    target_sources(${target} PRIVATE "${embedded}")
  endforeach()
  target_include_directories(${target} PRIVATE "${PROJECT_BINARY_DIR}/embedded")
endfunction()

# The one library that the Python module and C++ programs both load.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/* include/*)
set(compiled ${sources})
list(FILTER compiled INCLUDE REGEX "\\.cpp$")
add_custom_command(OUTPUT embedded/build.inc DEPENDS ${sources} pyproject.toml
                   COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" -DVERSION=${PROJECT_VERSION}
                           -DOUTPUT=embedded/build.inc -P "${PROJECT_SOURCE_DIR}/cmake/identify.cmake")
add_library(kiln SHARED ${compiled} "${PROJECT_BINARY_DIR}/embedded/build.inc")
set_target_properties(kiln PROPERTIES DEFINE_SYMBOL "")
embed_kernel_library(kiln "${PROJECT_SOURCE_DIR}/src")
target_compile_features(kiln PUBLIC cxx_std_20)
target_include_directories(kiln PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include;${PROJECT_SOURCE_DIR}/src>")
target_link_libraries(kiln PUBLIC $<BUILD_INTERFACE:kiln_third_party> PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_link_options(kiln PRIVATE -Wl,-Bsymbolic-functions)
# A wheel's build environment is gone by the time that it runs.
list(JOIN wheel_roots ":" wheel_path)
set_source_files_properties(src/runtime/shared_library.cpp PROPERTIES COMPILE_DEFINITIONS
                            "KILN_BUILD_WHEEL_PATH=\"$<$<NOT:$<BOOL:${SKBUILD}>>:${wheel_path}>\"")

if(KILN_PYTHON)
  file(GLOB bindings CONFIGURE_DEPENDS python/bindings/*.cpp)
  find_package(nanobind CONFIG REQUIRED PATHS ${wheel_roots} PATH_SUFFIXES nanobind/cmake)
  nanobind_add_module(_core NB_STATIC NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${bindings})
  target_link_libraries(_core PRIVATE kiln)
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
endif()

include(cmake/install.cmake)

if(KILN_TESTS)
  add_subdirectory(tests)
endif()
