# The kernels again, under ASan and UBSan: the CPU ones, and the CUDA ones on the emulator. They go
# through the same suites as the library's own, which are linked in as they are.
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
# Null and size checks on each inlined reference double the build, and find nothing that ASan misses.
set(sanitized ${sanitizers} -fno-sanitize=null,object-size,vptr,pointer-overflow
    -fno-sanitize-address-use-after-scope -O1)
# Under a sanitizer, GCC gives this warning for branches that cannot be taken.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(APPEND sanitized -Wno-maybe-uninitialized)
endif()

# It runs on every subject that has raw kernels.
target_sources(rlguard_suites PRIVATE half_test.cpp)
target_include_directories(rlguard_suites PRIVATE ..)

add_executable(rlguard_sanitized emulator_test.cpp launch_count_test.cpp sharing_test.cpp
  subjects.cpp $<TARGET_OBJECTS:rlguard_ops> $<TARGET_OBJECTS:rlguard_monitor> $<TARGET_OBJECTS:rlguard_portable>)
rlguard_test_settings(rlguard_sanitized)
target_include_directories(rlguard_sanitized PRIVATE ..)
target_link_libraries(rlguard_sanitized PRIVATE rlguard_suites GTest::gtest_main ${CMAKE_DL_LIBS})
target_link_options(rlguard_sanitized PRIVATE ${sanitizers})

# The source is the same for every instruction set, and each copy takes minutes to build. So there is
# one: the widest that this machine runs stands in for the baseline.
rlguard_add_cpu_kernels(rlguard_sanitized OPTIONS ${sanitized} ${rlguard_native_as_baseline})

# GCC would otherwise keep values in scratch registers across a switch of fibers.
rlguard_add_part(rlguard_sanitized emulator SOURCES ../emulator/emulator.cpp
  OPTIONS -O2 -fcf-protection=none $<$<CXX_COMPILER_ID:GNU>:-fno-ipa-ra>)
target_include_directories(rlguard_sanitized_emulator PRIVATE ..)
# The CUDA source, unchanged, compiled for the host against the emulator's headers.
file(GLOB cuda_sources "${rlguard_internal_dir}/backends/cuda/*.cu")
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
rlguard_add_cuda_parts(rlguard_sanitized ${sanitized} -Wno-unknown-pragmas
  "-I${rlguard_SOURCE_DIR}/tests" "-I${rlguard_SOURCE_DIR}/tests/emulator/include"
  "-isystem$<JOIN:$<TARGET_PROPERTY:rlguard_torch_core,INTERFACE_INCLUDE_DIRECTORIES>,$<SEMICOLON>-isystem>")

function(rlguard_add_sanitized_tests name filter)
  add_test(NAME ${name} COMMAND rlguard_sanitized --gtest_brief=1 "--gtest_filter=${filter}")
  # Torch leaks at exit on purpose. Fresh memory is filled, so that unwritten scratch shows.
  set_tests_properties(${name} PROPERTIES LABELS sanitized ENVIRONMENT
    "ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0:max_malloc_fill_size=1048576:malloc_context_size=2;OMP_WAIT_POLICY=PASSIVE")
endfunction()

rlguard_add_sanitized_tests(sanitized_kernels "-*/on_*:*_on_*")
rlguard_add_sanitized_tests(sanitized_cpu "*on_sanitized_cpu")
foreach(shard 0 1)
  rlguard_add_sanitized_tests(emulated_cuda_${shard} "*on_emulated_cuda")
  set_property(TEST emulated_cuda_${shard} APPEND PROPERTY ENVIRONMENT
               GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=${shard})
endforeach()
