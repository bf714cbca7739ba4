# The CPU kernels: one driver, and the routines once for each instruction set.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(rlguard_cpu_targets sse4 avx2 avx512)
endif()
set(RLGUARD_CPU_TARGETS "${rlguard_cpu_targets}" CACHE STRING
    "Instruction sets to build beside the compiler's baseline: any of sse4, avx2, avx512")
set(rlguard_highway_sse4 HWY_SSE4 CACHE INTERNAL "")
set(rlguard_highway_avx2 HWY_AVX2 CACHE INTERNAL "")
set(rlguard_highway_avx512 HWY_AVX3 CACHE INTERNAL "")

# Adds the CPU kernels to `library`, for the baseline and TARGETS, compiled with OPTIONS.
function(rlguard_add_cpu_kernels library)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "TARGETS;OPTIONS")
  set(source "${rlguard_SOURCE_DIR}/src/cpu")
  rlguard_add_part(${library} cpu SOURCES
    "${source}/backends.cpp" "${source}/draws.cpp" "${source}/driver.cpp" "${source}/flags.cpp"
    "${source}/lists.cpp" "${source}/sweeper.cpp"
    OPTIONS ${arg_OPTIONS})
  # GCC otherwise leaves a record of more than a few vectors in memory. Its -O3 doubles the build time
  # for nothing but the vectorised conversion loops.
  set(for_gcc --param=sra-max-scalarization-size-Ospeed=4096 -fvect-cost-model=dynamic)
  list(TRANSFORM for_gcc REPLACE ".+" "$<$<CXX_COMPILER_ID:GNU>:\\0>")
  foreach(name baseline ${arg_TARGETS})
    # Contraction is how formulas get fused multiply-adds. Nothing here reads floating-point traps,
    # and without them the conversion loops vectorise. Even a debug build is optimised: a function that
    # was not inlined could be shared between instruction sets, and crash an older processor.
    rlguard_add_part(${library} ${name} SOURCES "${source}/target.cpp" "${source}/list_target.cpp"
      OPTIONS -O2 -ffp-contract=fast -fno-trapping-math -Wno-psabi ${for_gcc} ${arg_OPTIONS})
    target_link_libraries(${library}_${name} PRIVATE rlguard_highway)
    target_compile_definitions(${library}_${name} PRIVATE RLGUARD_TARGET=${name})
    if(NOT name STREQUAL "baseline")
      if(NOT rlguard_highway_${name})
        message(FATAL_ERROR "rlguard: '${name}' is none of sse4, avx2 and avx512.")
      endif()
      target_compile_definitions(${library}_${name} PRIVATE RLGUARD_HWY_TARGET=${rlguard_highway_${name}})
      target_compile_definitions(${library}_cpu PRIVATE RLGUARD_HAS_${name})
    endif()
  endforeach()
endfunction()
