#pragma once

#include "core/job.h"
#include "rlguard/math/formulas/statistics/quantiles.h"

namespace rlguard::ops {

/// The used value at a rank that is rounded down, for each row of a job or for its pool.
at::Tensor select_rank(Job job, math::Rank rank);

}  // namespace rlguard::ops
