rlguard_add_cpu_kernels(rlguard TARGETS ${rlguard_built_cpu_targets})
rlguard_add_cuda_kernels(rlguard)
