rlguard_need_benchmark()

add_executable(rlguard_bench operations_bench.cpp)
target_link_libraries(rlguard_bench PRIVATE rlguard::rlguard benchmark::benchmark)
rlguard_warn(rlguard_bench)
