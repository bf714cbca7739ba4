// Packed batches: flat data, with rows given by the `offsets` argument.
#pragma once

#include "ops/call.h"

namespace rlguard::ops {

inline std::string offsets_argument() { return ", Tensor? offsets=None"; }

/// The job with the call's offsets, if it has any. Offsets that a kernel sees are always in order
/// and in range: bad ones are refused, or where that would wait for a device, replaced and
/// reported.
Job packed(const Call& call, Job job);

}  // namespace rlguard::ops
