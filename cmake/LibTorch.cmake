# Defines rlguard_torch (what a program links) and rlguard_torch_core (all that the library needs).
#
# find_package(Torch) is avoided because a CUDA build of torch makes it demand a CUDA toolkit.
# Search order: RLGUARD_TORCH_ROOT, a Torch that the project has found, Torch_DIR and
# CMAKE_PREFIX_PATH, then the torch of the Python interpreter.
set(RLGUARD_TORCH_ROOT "" CACHE PATH "Folder that holds LibTorch's include/ and lib/")

function(rlguard_locate_torch result)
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
    find_package(Python COMPONENTS Interpreter QUIET)
    if(Python_FOUND)
      execute_process(
        COMMAND "${Python_EXECUTABLE}" -c
                "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
        OUTPUT_VARIABLE from_python OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
      list(APPEND candidates ${from_python})
    endif()
  endif()
  foreach(root IN LISTS candidates)
    if(EXISTS "${root}/include/ATen/core/Tensor.h")
      get_filename_component(root "${root}" ABSOLUTE)
      set(${result} "${root}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
  message(FATAL_ERROR "rlguard: no LibTorch in [${candidates}]. Run `pip install torch`, "
                      "or pass -DRLGUARD_TORCH_ROOT=/path/to/libtorch.")
endfunction()

rlguard_locate_torch(rlguard_torch_root)

file(STRINGS "${rlguard_torch_root}/include/torch/csrc/api/include/torch/version.h" version_lines)
if(EXISTS "${rlguard_torch_root}/include/torch/headeronly/version.h")
  file(STRINGS "${rlguard_torch_root}/include/torch/headeronly/version.h" version_lines)
endif()
string(REGEX MATCH "VERSION_MAJOR ([0-9]+).*define TORCH_VERSION_MINOR ([0-9]+)" _ "${version_lines}")
set(rlguard_torch_version "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}")
if(rlguard_torch_version VERSION_LESS 2.10)
  message(FATAL_ERROR "rlguard needs torch 2.10 or newer, but ${rlguard_torch_root} "
                      "is ${rlguard_torch_version}.")
endif()
message(STATUS "rlguard: torch ${rlguard_torch_version} in ${rlguard_torch_root}")

foreach(name c10 torch_cpu torch)
  find_library(rlguard_${name}_library ${name} PATHS "${rlguard_torch_root}/lib"
               NO_DEFAULT_PATH NO_CACHE REQUIRED)
endforeach()

add_library(rlguard_torch_core INTERFACE IMPORTED GLOBAL)
target_include_directories(rlguard_torch_core INTERFACE
  "${rlguard_torch_root}/include" "${rlguard_torch_root}/include/torch/csrc/api/include")
target_link_libraries(rlguard_torch_core INTERFACE
  "${rlguard_torch_cpu_library}" "${rlguard_c10_library}")
target_compile_features(rlguard_torch_core INTERFACE cxx_std_20)

# conda's torch needs its prefix's own libstdc++, which may be newer than the compiler's.
file(REAL_PATH "${rlguard_torch_cpu_library}" real_library)
cmake_path(REPLACE_FILENAME real_library "libstdc++.so.6" OUTPUT_VARIABLE prefix_libstdcxx)

# No symbol of libtorch is referenced, but loading it is what registers the device back ends.
add_library(rlguard_torch INTERFACE IMPORTED GLOBAL)
target_link_libraries(rlguard_torch INTERFACE rlguard_torch_core
  "-Wl,--push-state,--no-as-needed,${rlguard_torch_library},--pop-state")
if(EXISTS "${prefix_libstdcxx}")
  target_link_libraries(rlguard_torch INTERFACE "${prefix_libstdcxx}")
endif()
