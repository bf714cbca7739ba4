# Each dependency comes from find_package if it is installed, and otherwise from a pinned download.
include_guard(GLOBAL)
include(FetchContent)

# `./run` puts missing dependencies here.
cmake_path(SET rlguard_deps NORMALIZE "${CMAKE_CURRENT_LIST_DIR}/../.deps")
list(APPEND CMAKE_PREFIX_PATH "${rlguard_deps}/usr")

# With HEADERS_ONLY, the download's own CMake project is not run.
macro(rlguard_download name repository tag debian_package)
  if(EXISTS "${rlguard_deps}/${name}-src")
    string(TOUPPER ${name} upper_name)
    set(FETCHCONTENT_SOURCE_DIR_${upper_name} "${rlguard_deps}/${name}-src")
  else()
    message(STATUS "rlguard: downloading ${name} ${tag}; to avoid that, install ${debian_package}")
  endif()
  if("${ARGN}" STREQUAL "HEADERS_ONLY")
    set(subdirectory SOURCE_SUBDIR no-project)
  else()
    set(subdirectory)
  endif()
  FetchContent_Declare(${name} GIT_REPOSITORY "https://github.com/${repository}.git"
                       GIT_TAG ${tag} GIT_SHALLOW ON ${subdirectory} SYSTEM)
  FetchContent_MakeAvailable(${name})
endmacro()

# Highway and fmt are used as headers alone, so the library needs nothing at run time but torch.
function(rlguard_header_library target package imported repository tag debian_package headers)
  add_library(${target} INTERFACE IMPORTED GLOBAL)
  find_package(${package} CONFIG QUIET)
  if(${package}_FOUND)
    get_target_property(directories ${imported} INTERFACE_INCLUDE_DIRECTORIES)
  else()
    rlguard_download(${package} ${repository} ${tag} ${debian_package} HEADERS_ONLY)
    set(directories "${${package}_SOURCE_DIR}/${headers}")
  endif()
  target_include_directories(${target} INTERFACE ${directories})
endfunction()

rlguard_header_library(rlguard_highway hwy hwy::hwy google/highway 1.2.0 libhwy-dev .)
rlguard_header_library(rlguard_fmt fmt fmt::fmt-header-only fmtlib/fmt 11.2.0 libfmt-dev include)
target_compile_definitions(rlguard_fmt INTERFACE FMT_HEADER_ONLY=1)

macro(rlguard_need_googletest)
  find_package(GTest CONFIG QUIET)
  if(NOT GTest_FOUND)
    set(INSTALL_GTEST OFF)
    rlguard_download(googletest google/googletest v1.15.2 libgtest-dev)
  endif()
endmacro()

macro(rlguard_need_benchmark)
  find_package(benchmark CONFIG QUIET)
  if(NOT benchmark_FOUND)
    set(BENCHMARK_ENABLE_TESTING OFF)
    set(BENCHMARK_ENABLE_INSTALL OFF)
    rlguard_download(benchmark google/benchmark v1.9.1 libbenchmark-dev)
  endif()
endmacro()
