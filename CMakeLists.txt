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

function(add_native_library name folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${native}/${folder}/*.cpp)
  if(APPLE)
    list(FILTER sources EXCLUDE REGEX "/mlx_backend/cpu/") # The CPU kernels are for Linux, which has no GPU to use.
  endif()
  add_library(pomona_${name} STATIC ${sources})
  add_library(pomona::${name} ALIAS pomona_${name})
  target_compile_options(pomona_${name} PRIVATE -Wall -Wextra -Wno-unused-parameter)
  set_target_properties(pomona_${name} PROPERTIES CXX_VISIBILITY_PRESET hidden)
endfunction()

add_native_library(core core)
target_include_directories(pomona_core PUBLIC ${native})
target_include_directories(pomona_core SYSTEM PUBLIC ${json_include})
target_compile_features(pomona_core PUBLIC cxx_std_20)
# A Linux machine without zlib's development package has only the versioned name.
find_library(POMONA_ZLIB NAMES z libz.so.1 REQUIRED)
target_link_libraries(pomona_core PUBLIC executorch::runtime PRIVATE ${POMONA_ZLIB})

add_native_library(generation generation)
target_link_libraries(pomona_generation PUBLIC pomona::core PRIVATE ${POMONA_ZLIB})

add_native_library(mlx mlx_backend)
target_compile_options(pomona_mlx PRIVATE -fno-trapping-math -fopenmp-simd)
target_link_libraries(pomona_mlx PUBLIC pomona::core mlx PRIVATE ${CMAKE_DL_LIBS})

add_native_library(coreai coreai)
target_link_libraries(pomona_coreai PUBLIC pomona::core)

if(POMONA_PYTHON)
  find_wheel(nanobind_DIR nanobind nanobind/cmake)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB python_sources CONFIGURE_DEPENDS ${native}/python/*.cpp)
  nanobind_add_module(_native NOMINSIZE ${python_sources})
  target_link_libraries(_native PRIVATE pomona::mlx pomona::coreai pomona::generation)
  # The module has no search path: runtime_bridge/registry.py loads its libraries first, from wherever they are.
  set_property(TARGET executorch::runtime executorch::threadpool PROPERTY INTERFACE_LINK_OPTIONS "")
  install(TARGETS _native LIBRARY DESTINATION pomona/runtime_bridge)
  if(LINUX)
    add_library(pomona_blas MODULE ${native}/blas.cpp)
    install(TARGETS pomona_blas LIBRARY DESTINATION pomona/runtime_bridge)
  endif()
endif()
