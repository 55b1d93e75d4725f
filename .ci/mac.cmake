# The toolchain of check_mac.py: zig's clang, libc++ and linker, for arm64 macOS.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_SYSTEM_VERSION 25.0.0) # The kernel of macOS 26.
set(CMAKE_CXX_COMPILER ${ZIG} c++ -target aarch64-macos.26.0)
set(CMAKE_CXX_FLAGS_INIT "-O0 -g0 -fno-sanitize=undefined") # zig turns the last two on by itself.
set(CMAKE_INSTALL_NAME_TOOL true)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG)
set(CMAKE_CXX_ARCHIVE_CREATE "\"${ZIG}\" ar qcs --format=darwin <TARGET> <OBJECTS>")
set(CMAKE_CXX_ARCHIVE_FINISH "")

# Xcode's SDK has zlib, and zig does not. This stub lists the one function that pomona calls.
set(POMONA_ZLIB ${CMAKE_BINARY_DIR}/libz.tbd CACHE FILEPATH "")
file(CONFIGURE OUTPUT ${POMONA_ZLIB} CONTENT [[--- !tapi-tbd
tbd-version: 4
targets: [ arm64-macos ]
install-name: '/usr/lib/libz.1.dylib'
exports:
  - targets: [ arm64-macos ]
    symbols: [ _crc32_z, _uncompress ]
...
]])

function(link_without_xcode)
  if(NOT TARGET _native)
    return()
  endif()
  target_sources(_native PRIVATE ${native}/c/model.cpp) # Otherwise only the Swift package builds it.
  # MLX names Xcode's frameworks, which only its own library calls.
  set_property(TARGET mlx PROPERTY INTERFACE_LINK_LIBRARIES "")
  # nanobind lists the symbols that may stay undefined in a form that zig rejects, so a stub library defines them.
  get_property(options TARGET _native PROPERTY LINK_OPTIONS)
  list(FILTER options EXCLUDE REGEX "^-Wl,@")
  set_property(TARGET _native PROPERTY LINK_OPTIONS ${options})
  set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS -shared PARENT_SCOPE) # zig knows no -bundle.
  file(READ ${nanobind_DIR}/darwin-ld-cpython.sym text)
  string(REGEX MATCHALL "_+Py[A-Za-z0-9_]+" symbols "${text}")
  list(JOIN symbols ", " symbols)
  file(CONFIGURE OUTPUT python.tbd CONTENT [[--- !tapi-tbd
tbd-version: 4
targets: [ arm64-macos ]
install-name: 'python'
exports:
  - targets: [ arm64-macos ]
    symbols: [ ${symbols} ]
...
]])
  target_link_options(_native PRIVATE ${CMAKE_BINARY_DIR}/python.tbd)
endfunction()
cmake_language(DEFER DIRECTORY ${CMAKE_SOURCE_DIR} CALL link_without_xcode)
