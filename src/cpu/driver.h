#pragma once

#include "cpu/target.h"
#include "kernels/backend.h"

namespace rlguard::cpu {

/// Runs a launch with one instruction set's routines, on the caller's threads.
void run(const Target& target, const Launch& launch, kernels::Services& services);
void draw(const Target& target, const Launch& launch, kernels::Services& services);

}  // namespace rlguard::cpu
