# The description of the build that lies beside the library, and all that is installed.
set(built_cpu_targets baseline ${RLGUARD_CPU_TARGETS})
list(JOIN built_cpu_targets " " built_cpu_targets)
list(JOIN rlguard_cuda_architectures " " built_cuda_architectures)
file(GENERATE OUTPUT "$<TARGET_FILE_DIR:rlguard>/rlguard-build.json" CONTENT "{
  \"version\": \"${PROJECT_VERSION}\",
  \"torch\": \"${rlguard_torch_version}\",
  \"compiler\": \"${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}\",
  \"cpu_targets\": \"${built_cpu_targets}\",
  \"cuda_architectures\": \"${built_cuda_architectures}\"
}
")

if(SKBUILD)
  # A wheel cannot hold the links of a versioned library, and lies beside torch.
  set_target_properties(rlguard PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib")
else()
  set_target_properties(rlguard PROPERTIES VERSION ${PROJECT_VERSION}
                        SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()

if(NOT RLGUARD_INSTALL)
  return()
endif()
include(CMakePackageConfigHelpers)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/rlguard")
configure_package_config_file(cmake/rlguardConfig.cmake.in rlguardConfig.cmake INSTALL_DESTINATION "${package_dir}")
write_basic_package_version_file(rlguardConfigVersion.cmake COMPATIBILITY SameMajorVersion)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME rlguard)
set_target_properties(rlguard_scalar PROPERTIES EXPORT_NAME scalar)
install(TARGETS rlguard EXPORT rlguardTargets)
install(TARGETS rlguard_scalar EXPORT rlguardTargets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(EXPORT rlguardTargets NAMESPACE rlguard:: DESTINATION "${package_dir}")
install(DIRECTORY include/ TYPE INCLUDE)
install(FILES "$<TARGET_FILE_DIR:rlguard>/rlguard-build.json" TYPE LIB)
install(FILES cmake/LibTorch.cmake "${PROJECT_BINARY_DIR}/rlguardConfig.cmake"
              "${PROJECT_BINARY_DIR}/rlguardConfigVersion.cmake" DESTINATION "${package_dir}")
