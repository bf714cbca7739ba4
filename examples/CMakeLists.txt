# The time goes into ATen calls, so optimising its templates further would only slow the build.
add_compile_options($<$<CONFIG:Release>:-O1>)

add_executable(rlguard_demo ppo_demo/main.cpp ppo_demo/report.cpp ppo_demo/trainer.cpp)
target_link_libraries(rlguard_demo PRIVATE rlguard::rlguard rlguard_fmt)
set_target_properties(rlguard_demo PROPERTIES UNITY_BUILD ON)
rlguard_warn(rlguard_demo)

# Users build these with torch.utils.cpp_extension. Here they are a target so that the linters see them.
add_library(rlguard_extension MODULE EXCLUDE_FROM_ALL extension/grpo_loss.cpp custom_loss/huber.cpp)
target_link_libraries(rlguard_extension PRIVATE rlguard::rlguard)

add_executable(rlguard_sac sac_pendulum.cpp)
target_link_libraries(rlguard_sac PRIVATE rlguard::rlguard rlguard_fmt)
rlguard_warn(rlguard_sac)
