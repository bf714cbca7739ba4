add_executable(rlguard_demo ppo_demo/main.cpp ppo_demo/report.cpp ppo_demo/trainer.cpp)
target_link_libraries(rlguard_demo PRIVATE rlguard::rlguard rlguard_fmt)
rlguard_warn(rlguard_demo)

# Users build this with torch.utils.cpp_extension. Here it is a target so that the linters see it.
add_library(rlguard_extension MODULE EXCLUDE_FROM_ALL extension/grpo_loss.cpp)
target_link_libraries(rlguard_extension PRIVATE rlguard::rlguard)
