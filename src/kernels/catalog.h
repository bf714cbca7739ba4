// Every formula. Each back end builds its table of kernels from this list, so none can miss one.
#pragma once

#include "math/log_ratio.h"
#include "math/ppo.h"
#include "math/running_moments.h"
#include "math/screen.h"
#include "math/standardize.h"
#include "math/statistics.h"
#include "math/temperature.h"
#include "math/unit_vector.h"

namespace rlguard::kernels {

template <class... Formulas>
struct FormulaList {
  static constexpr int kSize = sizeof...(Formulas);

  template <class F>
  static consteval int index_of() {
    static_assert((std::is_same_v<F, Formulas> || ...), "add the formula to the catalog");
    int index = 0;
    (void)((std::is_same_v<F, Formulas> || (++index, false)) || ...);
    return index;
  }
};

using Catalog =
    FormulaList<math::LogRatio, math::LogRatioGradient, math::Screen,                          //
                math::Temperature, math::TemperatureLogitGradient, math::TemperatureGradient,  //
                math::UnitVector, math::UnitVectorGradient,                                    //
                math::Whiten, math::WhitenGradient, math::GroupNormalize,                      //
                math::Stats, math::StatsGradient, math::Mean, math::MeanGradient,              //
                math::Pearson, math::PearsonGradient,                                          //
                math::RunningUpdate, math::RunningNormalize, math::RunningNormalizeGradient,   //
                math::TokenLoss<math::Ppo>, math::TokenLossGradient<math::Ppo>>;

}  // namespace rlguard::kernels
