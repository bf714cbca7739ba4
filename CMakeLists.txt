cmake_minimum_required(VERSION 3.25)
project(rlguard VERSION 0.1.0 LANGUAGES CXX)

option(RLGUARD_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(RLGUARD_BUILD_EXAMPLES "Build the demo" ${PROJECT_IS_TOP_LEVEL})
option(RLGUARD_BUILD_BENCH "Build the C++ benchmark" OFF)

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
include(cmake/Dependencies.cmake)
include(cmake/Warnings.cmake)
include(cmake/Parts.cmake)
include(cmake/CpuKernels.cmake)
include(cmake/CudaKernels.cmake)

add_library(rlguard SHARED)
add_library(rlguard::rlguard ALIAS rlguard)
target_include_directories(rlguard PUBLIC "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(rlguard PRIVATE rlguard_torch_core ${CMAKE_DL_LIBS} INTERFACE rlguard_torch)

rlguard_add_part(rlguard ops SOURCES
  src/api/dispatch.cpp
  src/api/functions.cpp
  src/api/health.cpp
  src/api/step.cpp
  src/api/vocabulary.cpp
  src/monitor/running_stats.cpp
  src/ops/advantages.cpp
  src/ops/autograd.cpp
  src/ops/call.cpp
  src/ops/densities.cpp
  src/ops/divergences.cpp
  src/ops/health.cpp
  src/ops/job.cpp
  src/ops/linear_log_probs.cpp
  src/ops/log_ratio.cpp
  src/ops/logit_rows.cpp
  src/ops/losses.cpp
  src/ops/lowering.cpp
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
  src/ops/token_log_probs.cpp
  src/ops/token_loss.cpp
  src/portable/batch.cpp
  src/portable/lanes.cpp
  src/portable/layout.cpp
  src/portable/sampler.cpp
  OPTIONS $<$<CONFIG:Release>:-O2>)
target_link_libraries(rlguard_ops PRIVATE rlguard_torch_core rlguard_fmt)
# Its time goes into ATen calls, so optimising all these templates would only slow the build.
rlguard_add_part(rlguard portable SOURCES src/portable/backend.cpp OPTIONS -O0)
target_link_libraries(rlguard_portable PRIVATE rlguard_torch_core)
rlguard_add_cpu_kernels(rlguard TARGETS ${RLGUARD_CPU_TARGETS})
rlguard_add_cuda_kernels(rlguard)

install(TARGETS rlguard LIBRARY COMPONENT rlguard)
install(DIRECTORY include/ TYPE INCLUDE COMPONENT rlguard)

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
