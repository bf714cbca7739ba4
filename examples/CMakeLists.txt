add_executable(rlguard_demo ppo_demo/main.cpp ppo_demo/report.cpp ppo_demo/trainer.cpp)
target_link_libraries(rlguard_demo PRIVATE rlguard::rlguard rlguard_fmt)
rlguard_warn(rlguard_demo)
