# Finds LibTorch, for building rlguard and for the installed package.
#
# find_package(Torch) is avoided because a CUDA build of torch makes it demand a CUDA toolkit.
cmake_policy(VERSION 3.21)
set(RLGUARD_TORCH_ROOT "" CACHE PATH "Folder that holds LibTorch's include/ and lib/")

# In order: RLGUARD_TORCH_ROOT, a Torch that the project has found, Torch_DIR, CMAKE_PREFIX_PATH, the
# further arguments, and the torch of the Python interpreter.
function(rlguard_torch_candidates result)
  set(candidates ${RLGUARD_TORCH_ROOT})
  if(NOT candidates)
    set(candidates ${TORCH_INSTALL_PREFIX})
    if(Torch_DIR)
      list(APPEND candidates "${Torch_DIR}/../../..")
    endif()
    cmake_path(CONVERT "$ENV{CMAKE_PREFIX_PATH}" TO_CMAKE_PATH_LIST from_environment)
    foreach(prefix IN LISTS CMAKE_PREFIX_PATH from_environment)
      list(APPEND candidates "${prefix}" "${prefix}/../..")
    endforeach()
    list(APPEND candidates ${ARGN})
    find_program(python NAMES "${Python_EXECUTABLE}" "${Python3_EXECUTABLE}" python3 python NO_CACHE)
    if(python)
      execute_process(
        COMMAND "${python}" -c
                "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
        OUTPUT_VARIABLE from_python OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
      if(from_python)
        # conda-forge keeps the headers in the environment's prefix.
        list(APPEND candidates "${from_python}" "${from_python}/../../../..")
      endif()
    endif()
  endif()
  set(${result} "${candidates}" PARENT_SCOPE)
endfunction()

function(rlguard_torch_version_in root result)
  set(header "${root}/include/torch/headeronly/version.h")
  if(NOT EXISTS "${header}")
    set(header "${root}/include/torch/csrc/api/include/torch/version.h")
  endif()
  file(STRINGS "${header}" lines)
  string(REGEX MATCH "VERSION_MAJOR ([0-9]+).*define TORCH_VERSION_MINOR ([0-9]+)" _ "${lines}")
  set(${result} "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}" PARENT_SCOPE)
endfunction()

# Defines rlguard_torch (what a program links) and rlguard_torch_core (all that the library needs), and
# sets rlguard_torch_version. If it cannot, the variable named by PROBLEM says why.
function(rlguard_import_torch)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "PROBLEM;BUILT_FOR" "HINTS")
  set(${arg_PROBLEM} "" PARENT_SCOPE)
  rlguard_torch_candidates(candidates ${arg_HINTS})
  set(root "")
  foreach(candidate IN LISTS candidates)
    if(NOT root AND EXISTS "${candidate}/include/ATen/core/Tensor.h")
      get_filename_component(root "${candidate}" ABSOLUTE)
    endif()
  endforeach()
  if(NOT root)
    set(${arg_PROBLEM} "rlguard: no LibTorch in [${candidates}]. Run `pip install torch`, or pass \
-DRLGUARD_TORCH_ROOT=/path/to/libtorch." PARENT_SCOPE)
    return()
  endif()
  rlguard_torch_version_in("${root}" version)
  if(arg_BUILT_FOR AND NOT version VERSION_EQUAL arg_BUILT_FOR)
    set(${arg_PROBLEM} "rlguard was built for torch ${arg_BUILT_FOR}, but ${root} is ${version}. Build \
it again with -DRLGUARD_TORCH_ROOT=${root}, or point that variable at torch ${arg_BUILT_FOR}." PARENT_SCOPE)
    return()
  elseif(version VERSION_LESS 2.10)
    set(${arg_PROBLEM} "rlguard needs torch 2.10 or newer, but ${root} is ${version}." PARENT_SCOPE)
    return()
  endif()
  set(rlguard_torch_version ${version} PARENT_SCOPE)
  if(TARGET rlguard_torch)
    return()
  endif()
  message(STATUS "rlguard: torch ${version} in ${root}")

  foreach(name c10 torch_cpu torch)
    find_library(rlguard_${name}_library ${name} PATHS "${root}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)
  endforeach()
  add_library(rlguard_torch_core INTERFACE IMPORTED GLOBAL)
  target_include_directories(rlguard_torch_core INTERFACE
    "${root}/include" "${root}/include/torch/csrc/api/include")
  target_link_libraries(rlguard_torch_core INTERFACE "${rlguard_torch_cpu_library}" "${rlguard_c10_library}")
  file(STRINGS "${root}/include/ATen/ATen.h" needs_cxx20 REGEX 202002L)
  if(needs_cxx20)
    target_compile_features(rlguard_torch_core INTERFACE cxx_std_20)
  else()
    target_compile_features(rlguard_torch_core INTERFACE cxx_std_17)
  endif()

  # A program loads all three itself. An installed librlguard does not know where they are, and
  # libtorch, of which no symbol is used, is what registers the device back ends.
  add_library(rlguard_torch INTERFACE IMPORTED GLOBAL)
  target_link_libraries(rlguard_torch INTERFACE rlguard_torch_core
    "-Wl,--push-state,--no-as-needed,${rlguard_torch_library},${rlguard_torch_cpu_library},${rlguard_c10_library},--pop-state")

  # conda's torch needs its prefix's own libstdc++, which may be newer than the compiler's.
  file(REAL_PATH "${rlguard_torch_cpu_library}" real_library)
  cmake_path(REPLACE_FILENAME real_library "libstdc++.so.6" OUTPUT_VARIABLE prefix_libstdcxx)
  if(EXISTS "${prefix_libstdcxx}")
    target_link_libraries(rlguard_torch INTERFACE "${prefix_libstdcxx}")
  endif()
endfunction()
