// Scanning and rescaling many tensors on the CPU.
#pragma once

#include "backends/common/backend.h"
#include "backends/common/tensor_list.h"

namespace rlguard::cpu {

/// One instruction set's work on a piece of a tensor. Indices count from `first`.
struct ListRoutines {
  math::Magnitudes (*scan_norms)(const kernels::Flat& piece, int64_t first);
  void (*rescale)(const kernels::Flat& piece, double root);
};

void scan_norms(const ListRoutines& routines, const kernels::NormScan& list,
                kernels::Services& services);
void rescale(const ListRoutines& routines, const kernels::Rescaling& list,
             kernels::Services& services);

}  // namespace rlguard::cpu
