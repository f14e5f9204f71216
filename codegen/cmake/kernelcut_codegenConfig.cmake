# kernelcut_add_kernels(<name> SOURCE_DIR <folder> [DECLARATION <file.py>])
#
# Makes the object library <name>_kernels from the LIBRARY that a Python file declares, which must
# have that name. A variable such as <NAME>_SELECT sets the build option of that name. SOURCE_DIR
# is on the include path, and the .cpp files under its <backend>/ are compiled with that backend.
include_guard(GLOBAL)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

function(_kernelcut_generate name declaration folder)
  # Values travel in the environment, where no character of theirs means anything to CMake.
  string(TOUPPER "^${name}_" prefix)
  get_cmake_property(variables VARIABLES)
  list(FILTER variables INCLUDE REGEX "${prefix}")
  foreach(variable IN LISTS variables)
    if(NOT "${${variable}}" STREQUAL "")
      set(ENV{${variable}} "${${variable}}")
    endif()
  endforeach()

  cmake_path(GET CMAKE_CURRENT_FUNCTION_LIST_DIR PARENT_PATH generator)
  cmake_path(GET generator FILENAME module)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -B -m "${module}" "--declaration=${declaration}" generate
            "--out=${folder}" "--nvcc=${CMAKE_CUDA_COMPILER}"
            "--cxx-version=${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "${name} cannot plan this build: see the error above.")
  endif()
  file(GLOB_RECURSE inputs CONFIGURE_DEPENDS "${generator}/*.py" "${generator}/*.j2")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${inputs} ${declaration})
endfunction()

# Sets the defaults of every target that is made afterwards, the binding among them.
macro(_kernelcut_set_defaults name)
  find_program(kc_cache NAMES ccache sccache NO_CACHE)
  foreach(kc_language CXX CUDA)
    if(NOT CMAKE_${kc_language}_STANDARD)
      set(CMAKE_${kc_language}_STANDARD 17)
      set(CMAKE_${kc_language}_STANDARD_REQUIRED ON)
      set(CMAKE_${kc_language}_EXTENSIONS OFF)
    endif()
    set(CMAKE_${kc_language}_VISIBILITY_PRESET hidden)
    if(kc_cache AND NOT CMAKE_${kc_language}_COMPILER_LAUNCHER
       AND NOT DEFINED ENV{CMAKE_${kc_language}_COMPILER_LAUNCHER})
      # pip builds in a new folder each time, whose name must stay out of the cache key.
      set(CMAKE_${kc_language}_COMPILER_LAUNCHER "${CMAKE_COMMAND}" -E env
          "CCACHE_BASEDIR=${PROJECT_BINARY_DIR}" "${kc_cache}")
    endif()
  endforeach()
  set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
  set(CMAKE_POSITION_INDEPENDENT_CODE ON)
  set(CMAKE_JOB_POOL_COMPILE ${name}_jobs)
  set_property(GLOBAL APPEND PROPERTY JOB_POOLS ${name}_jobs=${generated_jobs})
endmacro()

set(_kernelcut_scripts "${CMAKE_CURRENT_LIST_DIR}" CACHE INTERNAL "")

# A macro, because a language can be enabled only at file scope.
macro(kernelcut_add_kernels name)
  cmake_parse_arguments(kc "" "DECLARATION;SOURCE_DIR" "" ${ARGN})
  cmake_path(ABSOLUTE_PATH kc_SOURCE_DIR)
  set(kc_generated "${CMAKE_CURRENT_BINARY_DIR}/generated")
  _kernelcut_generate(${name} "${kc_DECLARATION}" "${kc_generated}")
  include("${kc_generated}/sources.cmake")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${generated_inputs})
  _kernelcut_set_defaults(${name})
  foreach(kc_backend IN LISTS generated_backends)
    include("${_kernelcut_scripts}/${kc_backend}_setup.cmake" OPTIONAL)
  endforeach()

  # Apart from the binding, so that no Python path or selection flag is on a unit's command line.
  set(kc_target ${name}_kernels)
  add_library(${kc_target} OBJECT ${generated_tables})
  target_include_directories(${kc_target} PUBLIC "${kc_SOURCE_DIR}" "${kc_generated}")
  target_compile_options(${kc_target} PRIVATE -O3)
  foreach(kc_backend IN LISTS generated_backends)
    set(kc_units ${generated_${kc_backend}_units})
    file(GLOB_RECURSE kc_shared CONFIGURE_DEPENDS "${kc_SOURCE_DIR}/${kc_backend}/*.cpp")
    include("${_kernelcut_scripts}/${kc_backend}.cmake")
  endforeach()
endmacro()
