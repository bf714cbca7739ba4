#pragma once

#include "backends/common/backend.h"
#include "backends/cpu/target.h"

namespace rlguard::cpu {

/// Runs a launch with one instruction set's routines, on the caller's threads.
void run(const Target& target, const Launch& launch, kernels::Services& services);
void draw(const Target& target, const Launch& launch, kernels::Services& services);

}  // namespace rlguard::cpu
