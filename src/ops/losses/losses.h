// What the losses' kernels share with their second derivatives.
#pragma once

#include "generated/losses.h"
#include "rlguard/math/formulas/losses/penalties.h"

namespace rlguard::ops {

LossJob policy_job(const PolicyLossCall& call);
math::Kl::Params kl_params(const KlEstimateCall& call);

}  // namespace rlguard::ops
