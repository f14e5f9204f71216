# For FetchContent and add_subdirectory: defines kernelcut_add_kernels, and no target.
cmake_minimum_required(VERSION 3.24)
include(cmake/kernelcut_codegenConfig.cmake)
