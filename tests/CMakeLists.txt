rlguard_need_googletest()

# Most of a test's time is spent inside torch and the library, so compile time matters more.
function(rlguard_test_settings target)
  target_include_directories(${target} PUBLIC cpp "${rlguard_SOURCE_DIR}/src")
  target_link_libraries(${target} PUBLIC rlguard::scalar rlguard_torch GTest::gtest)
  target_compile_definitions(${target} PRIVATE AT_PER_OPERATOR_HEADERS)
  target_compile_options(${target} PRIVATE -O0)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 14)
  rlguard_warn(${target})
endfunction()

# These loop over every element of every result.
file(GLOB references CONFIGURE_DEPENDS cpp/laws/*references.cpp)
add_library(rlguard_references OBJECT ${references} cpp/laws/accuracy.cpp cpp/laws/harness.cpp cpp/laws/oracle.cpp)
rlguard_test_settings(rlguard_references)
target_compile_options(rlguard_references PRIVATE -O1)

# Everything that runs on each subject. A program links this and defines subjects().
file(GLOB suites CONFIGURE_DEPENDS cpp/families/*.cpp cpp/laws/*_test.cpp cpp/laws/*table.cpp)
add_library(rlguard_suites OBJECT ${suites} cpp/support/tensors.cpp)
target_sources(rlguard_suites INTERFACE $<TARGET_OBJECTS:rlguard_references>)
rlguard_test_settings(rlguard_suites)

file(GLOB api_tests CONFIGURE_DEPENDS cpp/api/*_test.cpp)
add_executable(rlguard_tests ${api_tests} remote/client.cpp cpp/support/subjects.cpp)
rlguard_test_settings(rlguard_tests)
target_link_libraries(rlguard_tests PRIVATE rlguard_suites rlguard_fmt GTest::gtest_main)
# The library exports only its API, and the suites choose their back ends. So they take its objects.
get_target_property(library_objects rlguard SOURCES)
get_target_property(library_links rlguard LINK_LIBRARIES)
target_sources(rlguard_tests PRIVATE ${library_objects})
target_include_directories(rlguard_tests PRIVATE .)
target_link_libraries(rlguard_tests PRIVATE ${library_links})

if(RLGUARD_INSTALL)
  # The link path leaves out a torch inside the checkout, as in .venv.
  get_target_property(torch_libraries rlguard_torch_core INTERFACE_LINK_LIBRARIES)
  list(GET torch_libraries 0 torch_library)
  cmake_path(GET torch_library PARENT_PATH torch_folder)
  set_target_properties(rlguard_tests PROPERTIES INSTALL_RPATH "${torch_folder}" INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS rlguard_tests RUNTIME COMPONENT laws EXCLUDE_FROM_ALL)
endif()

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
