// Packed batches: flat data, with rows given by the `offsets` argument.
#pragma once

#include "runtime/call.h"

namespace rlguard::ops {

/// The job with the call's offsets, if it has any. Bad ones are refused, unless looking would wait
/// for a device.
Job packed(const Call& call, Job job);

/// The job of an operation that reduces `x` along `dim`, or else over all of it and of the ranks of
/// the call's group.
Job job_along(const Call& call, const Input& x, std::optional<int64_t> dim);

}  // namespace rlguard::ops
