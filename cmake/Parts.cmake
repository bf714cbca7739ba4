# How kernels are compiled: the library's own, and those of a user's loss. It is installed. The file
# that includes it sets rlguard_public_dir and rlguard_internal_dir.

# Contraction is how formulas get fused multiply-adds. Nothing here reads floating-point traps, and
# without them the conversion loops vectorise. Even a debug build is optimised: a function that was not
# inlined could be shared between instruction sets, and crash an older processor.
set(rlguard_flags -O2 -ffp-contract=fast -fno-trapping-math -Wno-psabi)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC otherwise leaves a record of more than a few vectors in memory. Its -O3 doubles the build time
  # for nothing but the vectorised conversion loops.
  list(APPEND rlguard_flags --param=sra-max-scalarization-size-Ospeed=4096 -fvect-cost-model=dynamic)
  # It would also keep an inner loop's sum in memory, and forget `flatten` in a function that it clones.
  list(APPEND rlguard_flags -fira-region=all -fno-ipa-sra)
  # Formulas are vectors already. These passes gain them nothing, and take a fifth of the build time.
  set(rlguard_formula_flags -fno-tree-pta -fno-tree-vrp -fno-tree-pre -fno-tree-vectorize -fno-gcse
      -fno-ipa-modref CACHE INTERNAL "")
endif()
set(rlguard_cpu_flags "${rlguard_flags}" CACHE INTERNAL "")
set(rlguard_cuda_flags -std=c++20 --expt-relaxed-constexpr -Xfatbin=-compress-all CACHE INTERNAL "")

# Adds SOURCES to `library` as the object library <library>_<part>, so that they can have their own
# flags and dependencies. With FORMULAS, they are kernels for that file.
function(rlguard_add_part library part)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "FORMULAS" "SOURCES;OPTIONS;LINK")
  set(target ${library}_${part})
  if(arg_FORMULAS)
    cmake_path(GET arg_FORMULAS STEM name)
    cmake_path(GET arg_FORMULAS PARENT_PATH folder)
    string(APPEND target _${name})
  endif()
  add_library(${target} OBJECT ${arg_SOURCES})
  target_include_directories(${target} PRIVATE "${rlguard_public_dir}" "${rlguard_internal_dir}")
  if(arg_FORMULAS)
    target_include_directories(${target} PRIVATE "${folder}")
    target_compile_definitions(${target} PRIVATE RLGUARD_FORMULAS=${name})
  endif()
  target_link_libraries(${target} PRIVATE ${arg_LINK})
  target_compile_features(${target} PRIVATE cxx_std_20)
  # A consumer's -ffast-math would remove every test for NaN.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-fast-math> ${arg_OPTIONS})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON CUDA_VISIBILITY_PRESET hidden)
  if(COMMAND rlguard_warn)
    rlguard_warn(${target})
  endif()
  target_sources(${library} PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

# The CPU kernels of each file of FORMULAS, for the baseline and TARGETS.
function(rlguard_add_cpu_formulas library)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FORMULAS;TARGETS;OPTIONS")
  set(sources baseline ${arg_TARGETS})
  list(TRANSFORM sources REPLACE ".+" "${rlguard_internal_dir}/backends/cpu/formulas_\\0.cpp")
  foreach(file IN LISTS arg_FORMULAS)
    rlguard_add_part(${library} cpu FORMULAS "${file}" SOURCES ${sources}
      OPTIONS ${rlguard_cpu_flags} ${rlguard_formula_flags} ${arg_OPTIONS}
      LINK $<TARGET_NAME_IF_EXISTS:rlguard_highway>)
  endforeach()
endfunction()

# Builds the kernels of a user's loss into `target`: for CUDA too, if that language is enabled.
function(rlguard_add_loss target file)
  get_target_property(type ${target} TYPE)
  # From an archive, the linker would leave out kernels that only register themselves.
  if(type STREQUAL "STATIC_LIBRARY" OR NOT file MATCHES "(^|/)[A-Za-z_][A-Za-z0-9_]*\\.h$")
    message(FATAL_ERROR "rlguard_add_loss takes an executable or a shared library, and a header named "
                        "like my_loss.h, but got the ${type} ${target} and ${file}.")
  endif()
  cmake_path(ABSOLUTE_PATH file)
  target_compile_features(${target} PRIVATE cxx_std_20)
  rlguard_add_cpu_formulas(${target} FORMULAS "${file}" TARGETS ${rlguard_built_cpu_targets})
  if(CMAKE_CUDA_COMPILER_LOADED)
    set(source "${rlguard_internal_dir}/backends/cuda")
    rlguard_add_part(${target} cuda FORMULAS "${file}" SOURCES "${source}/formulas.cu"
                     OPTIONS ${rlguard_cuda_flags})
    if(NOT TARGET ${target}_cuda)
      rlguard_add_part(${target} cuda SOURCES "${source}/flags.cu" "${source}/runtime.cu"
                       OPTIONS ${rlguard_cuda_flags})
    endif()
  endif()
endfunction()
