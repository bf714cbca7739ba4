// What the default policy, "guard", reports. The first bad value of each operation and argument is
// a Torch warning. When an operation loses most of its kept positions call after call, it throws
// FaultError. All threads share this state.
#pragma once

#include <cstdint>

#include "rlguard/export.h"

namespace rlguard {

/// So many such calls in a row stop the run; 100 at first. Gives the number that it replaces.
RLGUARD_API int64_t set_max_bad_calls(int64_t calls);

/// Makes the reports that have come from a device. Every guarded call does so too, so this is for
/// the end of a run, after a synchronisation, and for a loop that only replays a CUDA graph.
RLGUARD_API void report_faults();

/// Forgets the streaks, and which warnings were given: for the next run in the same process.
RLGUARD_API void reset_faults();

}  // namespace rlguard
