cmake_minimum_required(VERSION 3.24)
project(rmsnorm LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(kernelcut_codegen CONFIG REQUIRED)

# Makes the target rmsnorm_kernels: the selected kernels and their dispatch table.
# INSTALL_SOURCES lets its users add kernels later.
kernelcut_add_kernels(rmsnorm DECLARATION rmsnorm/family.py SOURCE_DIR csrc INSTALL_SOURCES rmsnorm)

nanobind_add_module(_C csrc/binding.cpp)
target_link_libraries(_C PRIVATE rmsnorm_kernels)
install(TARGETS _C DESTINATION rmsnorm)
