# Runs the generator and compiles what it lists. The selection logic is all in codegen/.
cmake_minimum_required(VERSION 3.24)
project(kernelcut LANGUAGES CXX)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The generator reads an empty option from the environment variable of the same name.
foreach(option SELECT MODEL BACKENDS ARCHS FP8)
  set(KERNELCUT_${option} "" CACHE STRING "See docs/selecting.md")
endforeach()
set(generated "${PROJECT_BINARY_DIR}/generated")
execute_process(
  COMMAND "${Python_EXECUTABLE}" -B -m codegen generate "--out=${generated}"
          "--select=${KERNELCUT_SELECT}" "--model=${KERNELCUT_MODEL}" "--fp8=${KERNELCUT_FP8}"
          "--backends=${KERNELCUT_BACKENDS}" "--archs=${KERNELCUT_ARCHS}"
          "--cxx-version=${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
          "--nvcc=${CMAKE_CUDA_COMPILER}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  RESULT_VARIABLE generator_failed)
if(generator_failed)
  message(FATAL_ERROR "kernelcut cannot plan this build: see the error above.")
endif()
include("${generated}/sources.cmake")
file(GLOB_RECURSE generator_inputs CONFIGURE_DEPENDS codegen/*.py templates/*.j2)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${generator_inputs})

# Both apache-tvm-ffi and torch ship dlpack.h. Neither is imported.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "from importlib.util import find_spec
specs = filter(None, map(find_spec, ['tvm_ffi', 'torch']))
print(*(spec.submodule_search_locations[0] for spec in specs), sep=';', end='')"
  OUTPUT_VARIABLE dlpack_packages)
find_path(dlpack_include dlpack.h PATHS ${dlpack_packages} PATH_SUFFIXES include/dlpack include/ATen
          NO_DEFAULT_PATH NO_CACHE)
if(NOT dlpack_include)
  message(FATAL_ERROR "dlpack.h was not found: install apache-tvm-ffi, or torch 2.10 or later.")
endif()

set(shared_sources)
if("cpu" IN_LIST generated_backends)
  file(GLOB_RECURSE shared_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
endif()
if("cuda" IN_LIST generated_backends)
  set(CMAKE_CUDA_COMPILER "${generated_nvcc}")
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # each source has its own -gencode flags
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cpp)
  set_property(SOURCE ${cuda_sources} PROPERTY INCLUDE_DIRECTORIES
               ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  list(APPEND shared_sources ${cuda_sources})
endif()

find_program(CCACHE ccache)
foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD 17)
  set(CMAKE_${language}_STANDARD_REQUIRED ON)
  set(CMAKE_${language}_EXTENSIONS OFF)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
  if(CCACHE AND NOT CMAKE_${language}_COMPILER_LAUNCHER)
    # pip builds in a new folder each time, whose name must stay out of the cache key.
    set(CMAKE_${language}_COMPILER_LAUNCHER
        "${CMAKE_COMMAND}" -E env "CCACHE_BASEDIR=${PROJECT_BINARY_DIR}" "${CCACHE}")
  endif()
endforeach()
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Apart from the binding, so that no Python path or selection flag is on a unit's command line.
add_library(kernels OBJECT ${shared_sources} ${generated_units} ${generated_tables})
target_include_directories(kernels PUBLIC csrc)
target_compile_options(kernels PRIVATE -O3 $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)

file(GLOB binding_sources CONFIGURE_DEPENDS csrc/binding/*.cpp)
pybind11_add_module(_C MODULE NO_EXTRAS ${binding_sources})
target_include_directories(_C PRIVATE "${generated}")
target_include_directories(_C SYSTEM PRIVATE "${dlpack_include}")
target_link_libraries(_C PRIVATE kernels Threads::Threads ${CMAKE_DL_LIBS})
if("cuda" IN_LIST generated_backends)
  find_package(CUDAToolkit REQUIRED)
  target_link_libraries(_C PRIVATE CUDA::cudart_static)
  # This copy of the CUDA runtime must not mix with the one that torch loads.
  target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)
endif()

install(TARGETS _C LIBRARY DESTINATION kernelcut)
