// Scanning and rescaling many tensors on the CPU.
#pragma once

#include "kernels/backend.h"
#include "kernels/tensor_list.h"

namespace rlguard::cpu {

/// One instruction set's work on a piece of a tensor. Indices count from `first`.
struct ListRoutines {
  math::Magnitudes (*survey)(const kernels::Flat& piece, int64_t first);
  void (*rescale)(const kernels::Flat& piece, double root);
};

void survey(const ListRoutines& routines, const kernels::Survey& list, kernels::Services& services);
void rescale(const ListRoutines& routines, const kernels::Rescaling& list,
             kernels::Services& services);

}  // namespace rlguard::cpu
