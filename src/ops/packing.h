// Packed batches: flat data, with rows given by the `offsets` argument.
#pragma once

#include "ops/call.h"

namespace rlguard::ops {

inline std::string offsets_argument() { return ", Tensor? offsets=None"; }

/// The job with the call's offsets, if it has any. Bad ones are refused, unless looking would wait
/// for a device.
Job packed(const Call& call, Job job);

}  // namespace rlguard::ops
