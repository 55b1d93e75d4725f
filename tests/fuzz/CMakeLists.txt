cmake_minimum_required(VERSION 3.28)
project(fuzz_decoder LANGUAGES CXX)

add_compile_options(-O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=address,undefined)
add_subdirectory(../.. pomona)
add_executable(fuzz_decoder decoder.cpp)
target_link_libraries(fuzz_decoder PRIVATE pomona::mlx)
