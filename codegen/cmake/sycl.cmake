# Adds the generated kc_units and the hand-written kc_shared to kc_target. CMake has no SYCL
# language, so icpx compiles them through custom commands, and the host's compiler links them.
set(kc_sycl "${generated_sycl_compiler}" -fsycl -O2 -fPIC -fp-model=precise -no-intel-lib
    -fsycl-device-code-split=per_kernel)  # a process then translates only the kernels it launches
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER $ENV{CMAKE_CXX_COMPILER_LAUNCHER})
endif()

# Grids may pass 2^31 work-items, hence -fno-sycl-id-queries-fit-in-int.
set(kc_objects)
file(MAKE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/sycl")
foreach(kc_source IN LISTS kc_units kc_shared)
  cmake_path(GET kc_source STEM kc_name)
  set(kc_object "sycl/${kc_name}.o")
  add_custom_command(
    OUTPUT "${kc_object}"
    COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${kc_sycl} -std=c++${CMAKE_CXX_STANDARD} -DNDEBUG
            -fvisibility=hidden -fno-sycl-id-queries-fit-in-int "-I${kc_SOURCE_DIR}"
            -MD -MF "${kc_object}.d" -c "${kc_source}" -o "${kc_object}"
    DEPENDS "${kc_source}"
    DEPFILE "${kc_object}.d"
    JOB_POOL ${CMAKE_JOB_POOL_COMPILE}
    COMMENT "Building SYCL object ${kc_object}"
    VERBATIM)
  list(APPEND kc_objects "${kc_object}")
endforeach()
if(NOT kc_objects)
  return()
endif()

file(REAL_PATH "${generated_sycl_compiler}" kc_icpx)
cmake_path(GET kc_icpx PARENT_PATH kc_bin)
find_library(kc_libsycl sycl PATHS "${kc_bin}/../lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)
cmake_path(GET kc_libsycl PARENT_PATH kc_lib)

# Without this step a launch finds no kernel.
add_custom_command(
  OUTPUT sycl/device-images.o
  COMMAND ${kc_sycl} -fsycl-link ${kc_objects} -o sycl/device-images.o
  DEPENDS ${kc_objects}
  COMMENT "Linking SYCL device code"
  VERBATIM)
add_custom_target(${kc_target}_sycl DEPENDS sycl/device-images.o)
add_dependencies(${kc_target} ${kc_target}_sycl)

list(APPEND kc_objects sycl/device-images.o)
list(TRANSFORM kc_objects PREPEND "${CMAKE_CURRENT_BINARY_DIR}/")
target_link_libraries(${kc_target} INTERFACE ${kc_objects} "${kc_libsycl}")
# For targets made afterwards: the compiler's runtime, else PyPI's, as seen from site-packages/NAME.
list(APPEND CMAKE_INSTALL_RPATH "${kc_lib}" "$ORIGIN/../../..")
