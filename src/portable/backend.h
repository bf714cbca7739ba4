// The back end for any device: the same formulas, with whole tensors as lanes.
#pragma once

#include "ops/job.h"

namespace rlguard::portable {

/// Uses float64 only if the job does. `health` may be undefined.
void run(int formula, const ops::Job& job, const void* params, const int64_t* label,
         const at::Tensor& health);

/// Draws from rows that `run` has planned; see kernels/draws.h.
void draw(const ops::Job& job, const math::SampleParams& params);

}  // namespace rlguard::portable
