cmake_minimum_required(VERSION 3.28)
project(pomona LANGUAGES CXX)

option(POMONA_PYTHON "Build the Python module" ${PROJECT_IS_TOP_LEVEL})
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(native ${CMAKE_CURRENT_SOURCE_DIR}/runtime_bridge/native)

# ExecuTorch, MLX and nlohmann-json all come from their wheels, in the environment of Python_EXECUTABLE.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
function(find_wheel variable distribution folder)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.metadata as m; print(m.distribution('${distribution}').locate_file('${folder}'))"
    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} ${path} PARENT_SCOPE)
endfunction()
find_wheel(executorch_DIR executorch executorch/share/cmake)
find_wheel(MLX_DIR mlx mlx/share/cmake/MLX)
find_wheel(json_include nlohmann-json nlohmann_json/include)
find_package(executorch CONFIG REQUIRED GLOBAL)
find_package(MLX CONFIG REQUIRED GLOBAL)

file(GLOB_RECURSE mlx_sources CONFIGURE_DEPENDS ${native}/mlx_backend/*.cpp)
file(GLOB core_sources CONFIGURE_DEPENDS ${native}/core/*.cpp)
add_library(pomona_mlx STATIC ${mlx_sources} ${core_sources})
add_library(pomona::mlx ALIAS pomona_mlx)
target_include_directories(pomona_mlx PUBLIC ${native})
target_include_directories(pomona_mlx SYSTEM PRIVATE ${json_include})
target_compile_features(pomona_mlx PUBLIC cxx_std_20)
target_compile_options(pomona_mlx PRIVATE -Wall -Wextra -Wno-unused-parameter -fno-trapping-math -fopenmp-simd)
target_link_libraries(pomona_mlx PUBLIC executorch::runtime mlx PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(pomona_mlx PROPERTIES CXX_VISIBILITY_PRESET hidden)

if(POMONA_PYTHON)
  find_wheel(nanobind_DIR nanobind nanobind/cmake)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB python_sources CONFIGURE_DEPENDS ${native}/python/*.cpp)
  nanobind_add_module(_native NOMINSIZE ${python_sources})
  target_link_libraries(_native PRIVATE pomona::mlx)
  # The module has no search path: runtime_bridge/registry.py loads its libraries first, from wherever they are.
  set_property(TARGET executorch::runtime executorch::threadpool PROPERTY INTERFACE_LINK_OPTIONS "")
  install(TARGETS _native LIBRARY DESTINATION pomona/runtime_bridge)
  if(LINUX)
    add_library(pomona_blas MODULE ${native}/blas.cpp)
    install(TARGETS pomona_blas LIBRARY DESTINATION pomona/runtime_bridge)
  endif()
endif()
