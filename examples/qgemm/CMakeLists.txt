cmake_minimum_required(VERSION 3.24)
project(qgemm LANGUAGES CXX)

# A project of your own gives GIT_REPOSITORY and GIT_TAG in the place of SOURCE_DIR.
include(FetchContent)
FetchContent_Declare(kernelcut SOURCE_DIR "${PROJECT_SOURCE_DIR}/../.." SOURCE_SUBDIR codegen)
FetchContent_MakeAvailable(kernelcut)

# A header library from elsewhere. Its folder and its definition reach the SYCL units too.
add_library(packed INTERFACE)
target_include_directories(packed INTERFACE third_party)
target_compile_definitions(packed INTERFACE PACKED_LOW_BITS_FIRST=1)

kernelcut_add_kernels(qgemm DECLARATION kernels.py SOURCE_DIR src)
target_link_libraries(qgemm_kernels PUBLIC packed)

add_library(qgemm STATIC src/qgemm.cpp)
target_link_libraries(qgemm PRIVATE qgemm_kernels PUBLIC packed)
target_include_directories(qgemm PUBLIC
                           "$<TARGET_PROPERTY:qgemm_kernels,INTERFACE_INCLUDE_DIRECTORIES>")
target_compile_features(qgemm PUBLIC cxx_std_17)

add_executable(qgemm_check check.cpp)
target_compile_options(qgemm_check PRIVATE -O2)
target_link_libraries(qgemm_check PRIVATE qgemm)

add_executable(qgemm_time EXCLUDE_FROM_ALL time.cpp)
target_link_libraries(qgemm_time PRIVATE qgemm)
