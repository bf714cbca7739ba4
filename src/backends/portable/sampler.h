#pragma once

#include "core/job.h"

namespace rlguard::portable {

/// Draws from rows that math::PlanDraws has planned, with its Params; see backends/common/draws.h.
void draw(const ops::Job& job, const void* params);

}  // namespace rlguard::portable
