#pragma once

#include <functional>

#include "backends/common/backend.h"
#include "backends/cpu/target.h"

namespace rlguard::cpu {

/// Is given the first of some rows, and the end.
using RowsDone = std::function<void(int64_t, int64_t)>;

/// Runs a launch with one instruction set's routines, on the caller's threads. If there is no map,
/// `done` may take rows once they are finished, while they are still in the cache.
void run(const Target& target, const Launch& launch, kernels::Services& services,
         const RowsDone& done = {});
void draw(const Target& target, const Launch& launch, kernels::Services& services);

}  // namespace rlguard::cpu
