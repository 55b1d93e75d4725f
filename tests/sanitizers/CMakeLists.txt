cmake_minimum_required(VERSION 3.28)
project(sanitizers LANGUAGES CXX)

set(SANITIZERS address,undefined CACHE STRING "What -fsanitize gets")
add_compile_options(-fsanitize=${SANITIZERS} -fno-sanitize-recover=all -g1)
add_link_options(-fsanitize=${SANITIZERS})
add_subdirectory(../.. pomona)
add_executable(run_engine engine.cpp)
target_link_libraries(run_engine PRIVATE pomona::generation pomona::mlx executorch::kernels_optimized)
