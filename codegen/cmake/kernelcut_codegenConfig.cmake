# kernelcut_add_kernels(<name> SOURCE_DIR <folder> [DECLARATION <file.py>]
#                       [HEADERS <folder>...] [INSTALL_SOURCES <destination>])
#
# Makes the object library <name>_kernels from the LIBRARY that a Python file declares, which must
# have that name. A variable such as <NAME>_SELECT sets the build option of that name. SOURCE_DIR
# is on the include path, and the .cpp files under its <backend>/ are compiled with that backend.
# HEADERS are on the include path too. INSTALL_SOURCES names the folder that the extension is
# installed to, and puts there what `add` needs.
# The project's other targets, and its defaults for them, stay as they are.
include_guard(GLOBAL)
cmake_policy(VERSION 3.24)
include("${CMAKE_CURRENT_LIST_DIR}/edits.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/kit.cmake")

# Any more arguments go to the generator.
function(_kernelcut_generate name declaration folder)
  if(NOT Python_EXECUTABLE AND Python3_EXECUTABLE)
    set(Python_EXECUTABLE "${Python3_EXECUTABLE}")
  elseif(NOT Python_EXECUTABLE)
    find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  endif()

  # Values travel in the environment, where no character of theirs means anything to CMake.
  string(TOUPPER "^${name}_" prefix)
  get_cmake_property(variables VARIABLES)
  list(REMOVE_DUPLICATES variables)
  # CMake warns when some of its own variables are so much as read.
  list(FILTER variables INCLUDE REGEX
       "${prefix}|^CMAKE_[A-Z]+_(COMPILER|COMPILER_ARG1|FLAGS|ARCHITECTURES)$")
  set(chosen)
  foreach(variable IN LISTS variables)
    if(variable MATCHES "${prefix}" AND NOT "${${variable}}" STREQUAL "")
      set(ENV{${variable}} "${${variable}}")
    elseif(${variable} AND NOT "${${variable}}" STREQUAL "${_kernelcut_default_${variable}}")
      string(REPLACE ";" "," value "${${variable}}")
      list(APPEND chosen "--cmake=${variable}=${value}")
    endif()
  endforeach()

  cmake_path(GET CMAKE_CURRENT_FUNCTION_LIST_DIR PARENT_PATH generator)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -B "${generator}/__main__.py" "--declaration=${declaration}"
            generate "--out=${folder}" ${ARGN} ${chosen}
            "--cxx-version=${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "${name} cannot plan this build: see the error above.")
  elseif(NOT EXISTS "${folder}/${name}_tables.h")
    message(FATAL_ERROR "The LIBRARY of ${declaration} is not called ${name}.")
  endif()
  file(GLOB_RECURSE inputs CONFIGURE_DEPENDS "${generator}/*.py" "${generator}/*.j2")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${inputs} ${declaration})
endfunction()

# Compiles a target as the kernels of a library are: through a compiler cache, within their limit
# on jobs, measured, without the user's fast math, and with hidden symbols.
# What the project has chosen for the target stays. Any more arguments are its languages besides C++.
function(kernelcut_use_settings target name)
  find_program(cache NAMES ccache sccache NO_CACHE)
  get_property(own_launcher GLOBAL PROPERTY ${name}_launcher)
  set(languages CXX ${ARGN})
  list(REMOVE_DUPLICATES languages)
  foreach(language IN LISTS languages)
    get_property(has_standard TARGET ${target} PROPERTY ${language}_STANDARD SET)
    if(NOT has_standard)
      set_target_properties(${target} PROPERTIES ${language}_STANDARD 17
                            ${language}_STANDARD_REQUIRED ON ${language}_EXTENSIONS OFF)
    endif()
    _kernelcut_default(${target} ${language}_VISIBILITY_PRESET hidden)
    if(cache)
      # pip builds in a new folder each time, whose name must stay out of the cache key.
      set(variables "CCACHE_BASEDIR=${PROJECT_BINARY_DIR}")
      if(language STREQUAL "CUDA")
        list(APPEND variables CCACHE_NOHASHDIR=1)  # ccache 4.7 takes -gencode for a debug flag
      endif()
      _kernelcut_default(${target} ${language}_COMPILER_LAUNCHER env ${variables} "${cache}")
    endif()
    get_property(launcher TARGET ${target} PROPERTY ${language}_COMPILER_LAUNCHER)
    set_property(TARGET ${target} PROPERTY ${language}_COMPILER_LAUNCHER
                 ${own_launcher} ${launcher})
  endforeach()
  get_property(launcher TARGET ${target} PROPERTY CXX_LINKER_LAUNCHER)
  set_property(TARGET ${target} PROPERTY CXX_LINKER_LAUNCHER ${own_launcher} ${launcher})
  # The launcher takes inexact flags out of all that comes before these: see arithmetic.py.
  target_compile_options(${target} BEFORE PRIVATE $<$<COMPILE_LANGUAGE:CXX,HIP>:-fno-fast-math>
                         $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-fno-fast-math>)
  _kernelcut_default(${target} VISIBILITY_INLINES_HIDDEN ON)
  _kernelcut_default(${target} POSITION_INDEPENDENT_CODE ON)
  _kernelcut_default(${target} JOB_POOL_COMPILE ${name}_jobs)
endfunction()

function(_kernelcut_default target property)
  get_property(value TARGET ${target} PROPERTY ${property})
  if("${value}" STREQUAL "")
    set_property(TARGET ${target} PROPERTY ${property} ${ARGN})
  endif()
endfunction()

# A backend's script adds the generated kc_units and the hand-written kc_shared to kc_target.
function(_kernelcut_add_target name kc_SOURCE_DIR kc_generated)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${generated_inputs})
  _kernelcut_notice_backdated_edits("${kc_SOURCE_DIR}" "${CMAKE_CURRENT_BINARY_DIR}/${name}_digests")
  get_property(pools GLOBAL PROPERTY JOB_POOLS)
  if(NOT pools)
    set(pools ${CMAKE_JOB_POOLS})  # which the property would hide
  endif()
  set_property(GLOBAL PROPERTY JOB_POOLS ${pools} ${name}_jobs=${generated_jobs})
  set_property(GLOBAL PROPERTY ${name}_launcher ${generated_launcher})

  # Apart from the binding, so that no Python path or selection flag is on a unit's command line.
  set(kc_target ${name}_kernels)
  add_library(${kc_target} OBJECT ${generated_tables})
  set(languages)
  foreach(backend IN LISTS generated_backends)
    list(APPEND languages ${generated_${backend}_language})
  endforeach()
  kernelcut_use_settings(${kc_target} ${name} ${languages})
  target_compile_features(${kc_target} INTERFACE cxx_std_17)
  target_include_directories(${kc_target} PUBLIC "${kc_SOURCE_DIR}" "${kc_generated}")
  target_compile_options(${kc_target} PRIVATE -O3)
  # Or else a driver that was given fast math links a file that flushes denormals in the process.
  target_link_options(${kc_target} INTERFACE
    "$<HOST_LINK:-fno-fast-math;-fno-unsafe-math-optimizations;-O3>")
  foreach(kc_backend IN LISTS generated_backends)
    set(kc_units ${generated_${kc_backend}_units})
    set(kc_language ${generated_${kc_backend}_language})
    file(GLOB_RECURSE kc_shared CONFIGURE_DEPENDS "${kc_SOURCE_DIR}/${kc_backend}/*.cpp")
    if(NOT kc_language STREQUAL "CXX")
      set_property(TARGET ${kc_target} PROPERTY ${kc_language}_ARCHITECTURES OFF)  # see the flags
    endif()
    if(generated_${kc_backend}_script)
      include("${generated_${kc_backend}_script}")
    else()
      include("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/language.cmake")
    endif()
  endforeach()

  # Ninja starts a target's sources in their order. Some that are listed are not its own.
  get_property(sources TARGET ${kc_target} PROPERTY SOURCES)
  set(others ${generated_longest_first})
  set(first ${generated_longest_first})
  list(REMOVE_ITEM others ${sources})
  list(REMOVE_ITEM first ${others})
  list(PREPEND sources ${first})
  list(REMOVE_DUPLICATES sources)
  set_property(TARGET ${kc_target} PROPERTY SOURCES ${sources})
endfunction()

# A macro, because a language can be enabled only at file scope.
macro(kernelcut_add_kernels name)
  cmake_parse_arguments(kc "" "DECLARATION;SOURCE_DIR;INSTALL_SOURCES" "HEADERS" ${ARGN})
  if(kc_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "kernelcut_add_kernels does not take ${kc_UNPARSED_ARGUMENTS}.")
  endif()
  get_filename_component(kc_SOURCE_DIR "${kc_SOURCE_DIR}" ABSOLUTE)
  get_property(kc_is_later DIRECTORY PROPERTY KERNELCUT_HAS_KERNELS)
  set_property(DIRECTORY PROPERTY KERNELCUT_HAS_KERNELS ON)
  set(kc_generated "${CMAKE_CURRENT_BINARY_DIR}/generated")
  if(kc_is_later)
    string(APPEND kc_generated "_${name}")
  endif()
  set(kc_headers)
  foreach(kc_folder IN LISTS kc_HEADERS)
    get_filename_component(kc_folder "${kc_folder}" ABSOLUTE)
    list(APPEND kc_headers "${kc_folder}")
  endforeach()
  set(kc_arguments "${kc_SOURCE_DIR}" ${kc_headers})
  list(TRANSFORM kc_arguments PREPEND "--folder=")
  if(kc_INSTALL_SOURCES AND SKBUILD_STATE STREQUAL "editable")
    list(APPEND kc_arguments --kit=in-place)
  elseif(kc_INSTALL_SOURCES)
    list(APPEND kc_arguments --kit=copied)
  endif()
  _kernelcut_generate(${name} "${kc_DECLARATION}" "${kc_generated}" ${kc_arguments})
  include("${kc_generated}/sources.cmake")

  foreach(kc_backend IN LISTS generated_backends)
    set(kc_language ${generated_${kc_backend}_language})
    if(NOT CMAKE_${kc_language}_COMPILER_LOADED)
      set(kc_archs CMAKE_${kc_language}_ARCHITECTURES)
      set(kc_archs_before "${${kc_archs}}")
      if(generated_${kc_backend}_compiler)
        set(CMAKE_${kc_language}_COMPILER "${generated_${kc_backend}_compiler}")
      endif()
      set(kc_nvcc_host "$ENV{NVCC_CCBIN}")
      if(generated_${kc_backend}_host AND NOT CMAKE_${kc_language}_HOST_COMPILER)
        set(CMAKE_${kc_language}_HOST_COMPILER "${generated_${kc_backend}_host}")
        set(ENV{NVCC_CCBIN} "${generated_${kc_backend}_host}")  # for CMake's first call of nvcc
      endif()
      # CMake tries the compiler with the user's flags, and nvcc has no -Ofast.
      string(REGEX REPLACE "-Ofast( |$)" "-O3 " kc_flags "$ENV{${kc_language}FLAGS}")
      set(ENV{${kc_language}FLAGS} "${kc_flags}")
      # A compiler from PyPI does not find the libraries that came with it.
      set(kc_library_path "$ENV{LIBRARY_PATH}")
      if("${CMAKE_${kc_language}_COMPILER}" MATCHES "^(.*/nvidia/[^/]+)/bin/[^/]+$")
        string(JOIN ":" kc_searched "${CMAKE_MATCH_1}/lib" ${kc_library_path})
        set(ENV{LIBRARY_PATH} "${kc_searched}")
      endif()
      enable_language(${kc_language})
      set(ENV{LIBRARY_PATH} "${kc_library_path}")
      set(ENV{NVCC_CCBIN} "${kc_nvcc_host}")
      if(NOT kc_archs_before)
        # CMake has just filled in a default, which the next run must not take for a choice.
        set(_kernelcut_default_${kc_archs} "${${kc_archs}}" CACHE INTERNAL "")
      endif()
    endif()
  endforeach()
  _kernelcut_add_target(${name} "${kc_SOURCE_DIR}" "${kc_generated}")
  target_include_directories(${name}_kernels PUBLIC ${kc_headers})
  if(kc_INSTALL_SOURCES)
    _kernelcut_install_kit(${name} "${kc_INSTALL_SOURCES}" "${kc_generated}" "${kc_SOURCE_DIR}"
                           ${kc_headers})
  endif()
endmacro()
