# Adds the generated kc_units and the hand-written kc_shared to kc_target.
# FindCUDAToolkit would refuse PyPI's toolkit, which has no libcudart.so.
find_package(Threads REQUIRED)
find_library(kc_cudart cudart_static PATHS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES}
             "${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)
set_property(TARGET ${kc_target} PROPERTY CUDA_RUNTIME_LIBRARY Static)
target_sources(${kc_target} PRIVATE ${kc_units} ${kc_shared})
set_property(SOURCE ${kc_shared} PROPERTY INCLUDE_DIRECTORIES
             ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(${kc_target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
target_link_libraries(${kc_target} INTERFACE "${kc_cudart}" Threads::Threads ${CMAKE_DL_LIBS} rt)
# This copy of the CUDA runtime must not mix with the one that torch loads.
target_link_options(${kc_target} INTERFACE LINKER:--exclude-libs,ALL)
