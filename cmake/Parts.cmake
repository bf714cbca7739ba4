# Adds SOURCES to `library` as the object library <library>_<part>, so that they can have their own
# flags and dependencies.
function(rlguard_add_part library part)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "SOURCES;OPTIONS")
  set(target ${library}_${part})
  add_library(${target} OBJECT ${arg_SOURCES})
  target_include_directories(${target} PRIVATE "${rlguard_SOURCE_DIR}/include" "${rlguard_SOURCE_DIR}/src")
  target_compile_features(${target} PRIVATE cxx_std_20)
  # A consumer's -ffast-math would remove every test for NaN.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-fast-math> ${arg_OPTIONS})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON CUDA_VISIBILITY_PRESET hidden)
  rlguard_warn(${target})
  target_sources(${library} PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()
