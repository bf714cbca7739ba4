cmake_minimum_required(VERSION 3.25)
project(rlguard VERSION 0.1.0 LANGUAGES CXX)

option(RLGUARD_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(RLGUARD_BUILD_EXAMPLES "Build the demo" ${PROJECT_IS_TOP_LEVEL})
option(RLGUARD_BUILD_BENCH "Build the C++ benchmark" OFF)
option(RLGUARD_INSTALL "Install the library and its CMake package" ${PROJECT_IS_TOP_LEVEL})
include(CMakeDependentOption)
cmake_dependent_option(RLGUARD_UNITY "Compile files in batches, which is faster for a first build" ON
                       "NOT RLGUARD_BUILD_TESTS" OFF)

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  find_program(RLGUARD_CCACHE ccache)
  if(RLGUARD_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
    set(CMAKE_CXX_COMPILER_LAUNCHER "${RLGUARD_CCACHE}")
    set(CMAKE_CUDA_COMPILER_LAUNCHER "${RLGUARD_CCACHE}")
  endif()
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

include(GNUInstallDirs)
include(cmake/LibTorch.cmake)
rlguard_import_torch(PROBLEM rlguard_problem)
if(rlguard_problem)
  message(FATAL_ERROR "${rlguard_problem}")
endif()
include(cmake/Dependencies.cmake)
include(cmake/Warnings.cmake)
include(cmake/Parts.cmake)
include(cmake/CpuKernels.cmake)
include(cmake/CudaKernels.cmake)

add_library(rlguard SHARED)
add_library(rlguard::rlguard ALIAS rlguard)
add_library(rlguard_scalar INTERFACE)
add_library(rlguard::scalar ALIAS rlguard_scalar)
target_include_directories(rlguard_scalar INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_compile_features(rlguard_scalar INTERFACE cxx_std_20)
target_link_libraries(rlguard PRIVATE rlguard_torch_core ${CMAKE_DL_LIBS} INTERFACE rlguard_scalar rlguard_torch)
target_link_options(rlguard PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")

rlguard_add_part(rlguard ops SOURCES
  src/api/dispatch.cpp
  src/api/functions.cpp
  src/api/gradients.cpp
  src/api/health.cpp
  src/api/ranks.cpp
  src/api/step.cpp
  src/api/vocabulary.cpp
  src/bindings/classes.cpp
  src/bindings/functions.cpp
  src/monitor/evidence.cpp
  src/monitor/history.cpp
  src/monitor/monitor.cpp
  src/monitor/observations.cpp
  src/monitor/rules.cpp
  src/monitor/running_stats.cpp
  src/monitor/saved_state.cpp
  src/monitor/sentinel.cpp
  src/monitor/verdict.cpp
  src/ops/advantages.cpp
  src/ops/autograd.cpp
  src/ops/call.cpp
  src/ops/densities.cpp
  src/ops/divergences.cpp
  src/ops/episodes.cpp
  src/ops/faults.cpp
  src/ops/flags.cpp
  src/ops/gradients.cpp
  src/ops/group.cpp
  src/ops/health.cpp
  src/ops/job.cpp
  src/ops/linear_log_probs.cpp
  src/ops/log_ratio.cpp
  src/ops/logit_rows.cpp
  src/ops/losses.cpp
  src/ops/lowering.cpp
  src/ops/merging.cpp
  src/ops/metric_names.cpp
  src/ops/normalize.cpp
  src/ops/packing.cpp
  src/ops/registry.cpp
  src/ops/rollout.cpp
  src/ops/running_stats.cpp
  src/ops/sample.cpp
  src/ops/screen.cpp
  src/ops/services.cpp
  src/ops/statistics.cpp
  src/ops/temperature.cpp
  src/ops/tensor_list.cpp
  src/ops/token_log_probs.cpp
  src/ops/token_loss.cpp
  src/portable/batch.cpp
  src/portable/lanes.cpp
  src/portable/layout.cpp
  src/portable/sampler.cpp
  src/portable/tensor_list.cpp
  OPTIONS $<$<CONFIG:Release>:-O2>)
set_target_properties(rlguard_ops PROPERTIES UNITY_BUILD ${RLGUARD_UNITY} UNITY_BUILD_BATCH_SIZE 13)
target_link_libraries(rlguard_ops PRIVATE rlguard_torch_core rlguard_fmt)
# Its time goes into ATen calls, so optimising all these templates would only slow the build.
rlguard_add_part(rlguard portable SOURCES src/portable/backend.cpp OPTIONS -O0)
target_link_libraries(rlguard_portable PRIVATE rlguard_torch_core)
rlguard_add_cpu_kernels(rlguard TARGETS ${RLGUARD_CPU_TARGETS})
rlguard_add_cuda_kernels(rlguard)

include(cmake/Package.cmake)

if(RLGUARD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(RLGUARD_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(RLGUARD_BUILD_BENCH)
  add_subdirectory(bench)
endif()
