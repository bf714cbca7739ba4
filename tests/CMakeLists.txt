rlguard_need_googletest()

# Most of a test's time is spent inside torch and the library, so compile time matters more.
function(rlguard_test_settings target)
  target_include_directories(${target} PUBLIC cpp "${rlguard_SOURCE_DIR}/src")
  target_link_libraries(${target} PUBLIC rlguard::scalar rlguard_torch GTest::gtest)
  target_compile_definitions(${target} PRIVATE AT_PER_OPERATOR_HEADERS)
  target_compile_options(${target} PRIVATE -O0)
  rlguard_warn(${target})
endfunction()

# These loop over every element of every result.
set(per_element_sources
  cpp/laws/accuracy.cpp
  cpp/laws/density_references.cpp
  cpp/laws/harness.cpp
  cpp/laws/loss_references.cpp
  cpp/laws/oracle.cpp
  cpp/laws/references.cpp
  cpp/laws/rollout_references.cpp
  cpp/laws/scan_references.cpp
  cpp/laws/vocabulary_references.cpp)
set_source_files_properties(${per_element_sources} PROPERTIES COMPILE_OPTIONS -O1)

# Everything that runs on each subject. A program links this and defines subjects().
add_library(rlguard_suites OBJECT
  ${per_element_sources}
  cpp/families/advantages_test.cpp
  cpp/families/defaults_test.cpp
  cpp/families/densities_test.cpp
  cpp/families/gradients_test.cpp
  cpp/families/hostile_test.cpp
  cpp/families/linear_log_probs_test.cpp
  cpp/families/losses_test.cpp
  cpp/families/normalize_test.cpp
  cpp/families/ranks_test.cpp
  cpp/families/rollout_test.cpp
  cpp/families/sample_test.cpp
  cpp/families/statistics_test.cpp
  cpp/families/step_losses_test.cpp
  cpp/families/temperature_test.cpp
  cpp/families/vocabulary_test.cpp
  cpp/laws/fuzz_test.cpp
  cpp/laws/guards_test.cpp
  cpp/laws/inputs_test.cpp
  cpp/laws/operator_test.cpp
  cpp/laws/packed_test.cpp
  cpp/laws/range_test.cpp
  cpp/laws/step_table.cpp
  cpp/laws/table.cpp
  cpp/laws/variations_test.cpp
  cpp/laws/vocabulary_table.cpp
  cpp/support/tensors.cpp)
rlguard_test_settings(rlguard_suites)

add_executable(rlguard_tests
  cpp/api/checkpoint_test.cpp
  cpp/api/dispatcher_test.cpp
  cpp/api/errors_test.cpp
  cpp/api/health_test.cpp
  cpp/api/huge_test.cpp
  cpp/api/load_test.cpp
  cpp/api/scalar_test.cpp
  cpp/api/sentinel_test.cpp
  remote/client.cpp
  cpp/support/subjects.cpp)
rlguard_test_settings(rlguard_tests)
target_link_libraries(rlguard_tests PRIVATE rlguard_suites rlguard_fmt GTest::gtest_main)
# The library exports only its API, and the suites choose their back ends. So they take its objects.
get_target_property(library_objects rlguard SOURCES)
get_target_property(library_links rlguard LINK_LIBRARIES)
target_sources(rlguard_tests PRIVATE ${library_objects})
target_include_directories(rlguard_tests PRIVATE .)
target_link_libraries(rlguard_tests PRIVATE ${library_links})

add_library(rlguard_gloo_rank MODULE cpp/api/gloo_rank.cpp cpp/support/tensors.cpp)
rlguard_test_settings(rlguard_gloo_rank)
target_link_libraries(rlguard_gloo_rank PRIVATE rlguard::rlguard)

# Few processes: each has to load torch, and the subjects in one share their references.
function(rlguard_add_tests name filter)
  add_test(NAME ${name} COMMAND rlguard_tests --gtest_brief=1 "--gtest_filter=${filter}")
  # Idle threads that spin, and fresh pages for each large tensor, would double the time.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT
    "OMP_WAIT_POLICY=PASSIVE;MALLOC_MMAP_THRESHOLD_=33554432;MALLOC_TRIM_THRESHOLD_=1073741824")
endfunction()

rlguard_add_tests(api "-*/on_*:*_on_*")
rlguard_add_tests(cpu_and_portable "*on_cpu_*:*on_portable-Huge*")
rlguard_add_tests(cuda "*on_cuda")
rlguard_add_tests(huge "Huge*on_cpu_*")
set_tests_properties(cuda PROPERTIES SKIP_REGULAR_EXPRESSION "CUDA cannot run")
set_tests_properties(huge PROPERTIES LABELS slow)

add_subdirectory(kernels)
add_subdirectory(remote)
