# Adds the generated kc_units and the hand-written kc_shared to kc_target. CMake has no SYCL
# language, so icpx compiles them through custom commands, and the host's compiler links them.
set(kc_sycl "${generated_sycl_compiler}" -fsycl -O2 -fPIC -fp-model=precise -no-intel-lib
    -fsycl-device-code-split=per_kernel)  # a process then translates only the kernels it launches
get_property(kc_launcher TARGET ${kc_target} PROPERTY CXX_COMPILER_LAUNCHER)
get_property(kc_pool TARGET ${kc_target} PROPERTY JOB_POOL_COMPILE)
set(kc_folder ${kc_target}_sycl_objects)

# What the project gives the target, now or later, reaches these units as it does the others.
set(kc_target_flags)
foreach(kc_pair INCLUDE_DIRECTORIES:-I COMPILE_DEFINITIONS:-D)
  string(REPLACE ":" ";" kc_pair ${kc_pair})
  list(POP_FRONT kc_pair kc_property kc_flag)
  set(kc_values "$<TARGET_PROPERTY:${kc_target},${kc_property}>")
  list(APPEND kc_target_flags
       "$<$<BOOL:${kc_values}>:${kc_flag}$<JOIN:${kc_values},$<SEMICOLON>${kc_flag}>>")
endforeach()
list(APPEND kc_target_flags
     "$<FILTER:$<TARGET_PROPERTY:${kc_target},COMPILE_OPTIONS>,EXCLUDE,^-O3$>")

# Grids may pass 2^31 work-items, hence -fno-sycl-id-queries-fit-in-int.
set(kc_objects)
file(MAKE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/${kc_folder}")
foreach(kc_source IN LISTS kc_units kc_shared)
  cmake_path(GET kc_source STEM kc_name)
  set(kc_object "${kc_folder}/${kc_name}.o")
  get_property(kc_own_flags SOURCE "${kc_source}" PROPERTY COMPILE_OPTIONS)
  add_custom_command(
    OUTPUT "${kc_object}"
    COMMAND ${kc_launcher} ${kc_sycl} -std=c++$<TARGET_PROPERTY:${kc_target},CXX_STANDARD> -DNDEBUG
            -fvisibility=hidden -fno-sycl-id-queries-fit-in-int ${kc_target_flags} ${kc_own_flags}
            -MD -MF "${kc_object}.d" -c "${kc_source}" -o "${kc_object}"
    DEPENDS "${kc_source}"
    DEPFILE "${kc_object}.d"
    JOB_POOL ${kc_pool}
    COMMENT "Building SYCL object ${kc_object}"
    COMMAND_EXPAND_LISTS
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
  OUTPUT ${kc_folder}/device-images.o
  COMMAND "${generated_python}" -IS "${CMAKE_CURRENT_LIST_DIR}/../compile/backends/device_link.py"
          ${kc_sycl} -fsycl-link "$<TARGET_PROPERTY:${kc_target},LINK_OPTIONS>" ${kc_objects}
          -o ${kc_folder}/device-images.o
  DEPENDS ${kc_objects}
  COMMENT "Linking SYCL device code"
  COMMAND_EXPAND_LISTS
  VERBATIM)
add_custom_target(${kc_target}_sycl DEPENDS ${kc_folder}/device-images.o)

list(APPEND kc_objects ${kc_folder}/device-images.o)
list(TRANSFORM kc_objects PREPEND "${CMAKE_CURRENT_BINARY_DIR}/")
# The compiler's runtime, else PyPI's, as seen from site-packages/NAME.
set(kc_rpath "${kc_lib}" "$ORIGIN/../../..")

# A project may link them in its own way.
include("${kc_SOURCE_DIR}/sycl/link.cmake" OPTIONAL RESULT_VARIABLE kc_linked)
if(NOT kc_linked)
  add_dependencies(${kc_target} ${kc_target}_sycl)
  target_link_libraries(${kc_target} INTERFACE ${kc_objects} "${kc_libsycl}")
  list(TRANSFORM kc_rpath PREPEND "LINKER:-rpath,")
  target_link_options(${kc_target} INTERFACE ${kc_rpath})
endif()
