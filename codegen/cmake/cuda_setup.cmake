# A target takes its defaults for a language when it is made, so this comes first.
set(CMAKE_CUDA_COMPILER "${generated_cuda_compiler}")
set(CMAKE_CUDA_ARCHITECTURES OFF)  # each unit has its own -gencode flags
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
