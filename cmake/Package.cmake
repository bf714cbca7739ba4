# The description of the build that lies beside the library, and all that is installed.
set(built_cpu_targets baseline ${rlguard_built_cpu_targets})
list(JOIN built_cpu_targets " " built_cpu_targets)
list(JOIN rlguard_cuda_architectures " " built_cuda_architectures)
list(JOIN rlguard_cpu_flags " " cpu_flags)
list(JOIN rlguard_cuda_flags " " cuda_flags)
file(GENERATE OUTPUT "$<TARGET_FILE_DIR:rlguard>/rlguard-build.json" CONTENT "{
  \"version\": \"${PROJECT_VERSION}\",
  \"torch\": \"${rlguard_torch_version}\",
  \"compiler\": \"${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}\",
  \"cpu_targets\": \"${built_cpu_targets}\",
  \"cpu_flags\": \"${cpu_flags}\",
  \"cuda_flags\": \"${cuda_flags}\",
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
install(TARGETS rlguard rlguard_scalar EXPORT rlguardTargets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(EXPORT rlguardTargets NAMESPACE rlguard:: DESTINATION "${package_dir}")
install(DIRECTORY include/ TYPE INCLUDE)
install(FILES README.md CHANGELOG.md TYPE DOC)
install(DIRECTORY docs TYPE DOC FILES_MATCHING PATTERN "*.md" PATTERN "*.png")
install(FILES "$<TARGET_FILE_DIR:rlguard>/rlguard-build.json" TYPE LIB)
# What the kernels of a user's loss are built from.
set(internal "${CMAKE_INSTALL_INCLUDEDIR}/rlguard/internal")
install(DIRECTORY src/backends DESTINATION "${internal}" REGEX "/(portable|.clang-tidy|CMakeLists.txt)$" EXCLUDE)
get_target_property(highway_dirs rlguard_highway INTERFACE_INCLUDE_DIRECTORIES)
list(GET highway_dirs 0 highway_dir)
install(DIRECTORY "${highway_dir}/hwy" DESTINATION "${internal}" FILES_MATCHING PATTERN "*.h")
install(FILES cmake/LibTorch.cmake cmake/Parts.cmake "${PROJECT_BINARY_DIR}/rlguardConfig.cmake"
              "${PROJECT_BINARY_DIR}/rlguardConfigVersion.cmake" DESTINATION "${package_dir}")

if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME "rlguard-${PROJECT_VERSION}-torch${rlguard_torch_version}-linux-${CMAKE_SYSTEM_PROCESSOR}")
  set(CPACK_INSTALL_CMAKE_PROJECTS "${PROJECT_BINARY_DIR};rlguard;rlguard;/")
  include(CPack)
endif()
