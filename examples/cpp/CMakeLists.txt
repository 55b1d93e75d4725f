# cmake -S examples/cpp -B build/cpp -DPython_EXECUTABLE=.venv/bin/python && cmake --build build/cpp
# Python only tells CMake where the ExecuTorch and MLX libraries are. The program does not use it.
cmake_minimum_required(VERSION 3.28)
project(run_model LANGUAGES CXX)

add_subdirectory(../.. pomona)
add_executable(run_model main.cpp)
target_link_libraries(run_model PRIVATE pomona::mlx executorch::kernels_optimized)
add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE pomona::generation pomona::mlx executorch::kernels_optimized)
