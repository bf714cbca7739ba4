# The CPU kernels: one driver, and the routines once for each instruction set.
set(rlguard_public_dir "${rlguard_SOURCE_DIR}/include" CACHE INTERNAL "")
set(rlguard_internal_dir "${rlguard_SOURCE_DIR}/src" CACHE INTERNAL "")
include("${CMAKE_CURRENT_LIST_DIR}/Parts.cmake")
file(GLOB_RECURSE rlguard_formulas CONFIGURE_DEPENDS "${rlguard_public_dir}/rlguard/math/formulas/*.h")

set(rlguard_native_target)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(rlguard_cpu_targets sse4 avx2 avx512)
  file(STRINGS /proc/cpuinfo flags REGEX "^flags" LIMIT_COUNT 1)
  if(flags MATCHES "avx512vl")
    set(rlguard_native_target avx512)
  elseif(flags MATCHES "avx2")
    set(rlguard_native_target avx2)
  endif()
endif()
list(TRANSFORM rlguard_native_target PREPEND -DRLGUARD_BASELINE=RLGUARD_HWY_
     OUTPUT_VARIABLE rlguard_native_as_baseline)
set(RLGUARD_CPU_TARGETS "${rlguard_cpu_targets}" CACHE STRING
    "Instruction sets to build beside the compiler's baseline: any of sse4, avx2, avx512; or native")
string(REPLACE native "${rlguard_native_target}" chosen "${RLGUARD_CPU_TARGETS}")
if(NOT chosen MATCHES "^((sse4|avx2|avx512);?)*$")
  message(FATAL_ERROR "rlguard: RLGUARD_CPU_TARGETS must be any of sse4, avx2 and avx512, or native, "
                      "but got '${chosen}'.")
endif()
option(RLGUARD_THIS_CPU_ONLY "Build only this machine's widest instruction set, with no baseline" OFF)
if(RLGUARD_THIS_CPU_ONLY AND RLGUARD_INSTALL)
  message(FATAL_ERROR "rlguard: a build with RLGUARD_THIS_CPU_ONLY would crash an older processor, so it "
                      "cannot be installed. Pass -DRLGUARD_INSTALL=OFF, or use RLGUARD_CPU_TARGETS=native.")
elseif(RLGUARD_THIS_CPU_ONLY)
  set(chosen "")
  set(rlguard_cpu_flags ${rlguard_cpu_flags} ${rlguard_native_as_baseline} CACHE INTERNAL "")
endif()
set(rlguard_built_cpu_targets "${chosen}" CACHE INTERNAL "")

# Adds the CPU kernels to `library`, for the baseline and TARGETS, compiled with OPTIONS.
function(rlguard_add_cpu_kernels library)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "TARGETS;OPTIONS")
  set(source "${rlguard_internal_dir}/backends/cpu")
  list(TRANSFORM arg_TARGETS PREPEND -DRLGUARD_HAS_ OUTPUT_VARIABLE present)
  rlguard_add_part(${library} cpu SOURCES
    "${source}/backends.cpp" "${source}/draws.cpp" "${source}/driver.cpp" "${source}/flags.cpp"
    "${source}/lists.cpp" "${source}/sweeper.cpp"
    OPTIONS ${present} ${arg_OPTIONS})
  foreach(name baseline ${arg_TARGETS})
    rlguard_add_part(${library} ${name} SOURCES "${source}/target.cpp" "${source}/list_target.cpp"
      OPTIONS -DRLGUARD_TARGET=${name} ${rlguard_cpu_flags} ${arg_OPTIONS} LINK rlguard_highway)
  endforeach()
  rlguard_add_cpu_formulas(${library} FORMULAS ${rlguard_formulas} ${ARGN})
endfunction()
