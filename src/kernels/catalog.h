// Every formula. Each back end builds its table of kernels from this list, so none can miss one.
#pragma once

#include <array>

#include "rlguard/math/densities.h"
#include "rlguard/math/divergence.h"
#include "rlguard/math/log_ratio.h"
#include "rlguard/math/penalties.h"
#include "rlguard/math/policy_objectives.h"
#include "rlguard/math/rollout_correction.h"
#include "rlguard/math/running_moments.h"
#include "rlguard/math/sampling.h"
#include "rlguard/math/screen.h"
#include "rlguard/math/sequence_loss.h"
#include "rlguard/math/standardize.h"
#include "rlguard/math/statistics.h"
#include "rlguard/math/temperature.h"
#include "rlguard/math/token_log_probs.h"
#include "rlguard/math/trace.h"
#include "rlguard/math/unit_vector.h"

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

  /// An array of `entry(std::type_identity<F>())` for each formula.
  template <class Entry>
  static constexpr auto table(Entry entry) {
    return std::array{entry(std::type_identity<Formulas>())...};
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
                math::TokenLoss<math::Ppo>, math::TokenLossGradient<math::Ppo>,                //
                math::TokenLoss<math::Cispo>, math::TokenLossGradient<math::Cispo>,            //
                math::TokenLoss<math::Sapo>, math::TokenLossGradient<math::Sapo>,              //
                math::TokenLoss<math::Kl>, math::TokenLossGradient<math::Kl>,                  //
                math::TokenLoss<math::ValueError>, math::TokenLossGradient<math::ValueError>,  //
                math::TokenLoss<math::Identity>, math::TokenLossGradient<math::Identity>,      //
                math::SequenceLoss<math::Gspo>, math::SequenceLossGradient<math::Gspo>,        //
                math::SequenceLoss<math::Gmpo>, math::SequenceLossGradient<math::Gmpo>,        //
                math::Trace<false>, math::Trace<true>,                                         //
                math::RolloutMetrics, math::CorrectionMetrics, math::CorrectionWeights,        //
                math::Log1mexp<false>, math::Log1mexp<true>, math::TanhNormal<false>,
                math::TanhNormal<true>,  //
                math::TokenLogProbs, math::TokenLogProbsGradient, math::TokenTemperatureGradient,
                math::PlanDraws,  //
                math::Normalizers, math::Divergence, math::DivergenceGradient>;

}  // namespace rlguard::kernels
