// The policy losses that hold a token back by other means than a clip of its ratio.
#pragma once

#include "rlguard/math/exponential.h"
#include "rlguard/math/formulas/losses/token_policies.h"
#include "rlguard/math/scaled_sum.h"

namespace rlguard::math {

/// DPPO: -A min(r, dual_clip) log_prob with a constant ratio, unless the token's probability has
/// moved too far the way that A pushes it. DRO: -A log_prob + beta d^2 / 2.
struct TrustRegion : PolicyObjective {
  static constexpr Term term(int k) { return k == 1 || k == 2 ? Term::kShare : Term::kAny; }

  enum Kind : uint8_t { kTotalVariation, kBinaryKl, kDro };
  struct Params : PolicyObjective::Params {
    Kind kind;
    double beta;
  };

  template <class T, class V>
  class On : public Ratio<T, V> {
    using Token = typename Ratio<T, V>::Token;

   public:
    RLGUARD_INLINE explicit On(const Params& params)
        : Ratio<T, V>(params),
          kind_(params.kind),
          beta_(params.beta),
          cap_(params.dual_clip),
          fall_(params.clip_low),
          rise_(params.clip_high) {}

    template <class At>
    RLGUARD_INLINE Array<V, kTerms> terms(At& at) const {
      const V log_prob = overflowing_early<T>(V(at[0])), kl = -this->log_ratio(at);
      if (kind_ == kDro) {
        const V penalty = pull(at) * (at[0] - at[1]) * V(0.5);
        return {at[2] * V(-kPrescale) * at[3] * log_prob + penalty, V(0), V(0), kl};
      }
      const Token t = this->token(at);
      const V inside = one_if<V>(is_inside(at));
      return {t.weighted_cost * (min(t.ratio, cap_) * inside) * log_prob, V(1) - inside,
              only(t.ratio > cap_, inside), kl};
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_term(At& at, int term) const {
      if (term > 0) return scaled(-this->finite_log_ratio(at));
      if (kind_ != kDro) return exact_slope(at) * scaled(at[0]);
      return exact_cost(at) * scaled(at[0]) +
             exact_pull(at) * exact_difference(at[0], at[1]) * scaled(V(0.5));
    }

    template <class At>
    RLGUARD_INLINE V slope(At& at) const {
      if (kind_ == kDro) return at[2] * V(-kPrescale) * at[3] + pull(at);
      const Token t = this->token(at);
      return t.weighted_cost * only(is_inside(at), min(t.ratio, cap_));
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_slope(At& at) const {
      if (kind_ == kDro) return exact_cost(at) + exact_pull(at);
      const Token t = this->token(at);
      return only(is_inside(at), exact_cost(at) * this->exact(at, t, min(t.ratio, cap_)));
    }

   private:
    template <class At>
    RLGUARD_INLINE V pull(At& at) const {
      return at[3] * (beta_ * V(kPrescale)) * (at[0] - at[1]);
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_pull(At& at) const {
      return normalized(scaled(at[3]) * scaled(beta_) * exact_difference(at[0], at[1]));
    }

    /// A log-prob above 0 counts as 0.
    template <class At>
    RLGUARD_INLINE MaskOf<V> is_inside(At& at) const {
      const V lowest(-kNormalExponent<T>), now = min(V(at[0]), V(0)), old = min(V(at[1]), V(0));
      const MaskOf<V> rises = at[2] > V(0);
      const V limit = select(rises, rise_, fall_);
      if (kind_ == kTotalVariation) {
        const V change = exp_normal(max(now, lowest)) - exp_normal(max(old, lowest));
        return select(rises, change, -change) <= limit;
      }
      constexpr double kFloor = 1e-8;  // verl's.
      const Exponential<T, V> before(max(old, lowest));
      const V others = -before.minus_one();
      const V kl = only(old > lowest, before.value() * (old - now)) +
                   others * log((others + V(kFloor)) / (V(kFloor) - decay_minus_one<T>(now)));
      return kl <= limit || select(rises, now - old, old - now) <= V(0);
    }

    Kind kind_;
    V beta_, cap_, fall_, rise_;
  };
};

/// PPO with a fifth input, which is 1 at a few selected tokens. Clip-cov drops their loss, and
/// KL-cov adds beta |d| to it. pg_clipfrac is their share.
struct Covariance : PolicyObjective {
  static constexpr int kInputs = 5;
  static constexpr Term term(int k) {
    return k == 1 ? Term::kShare : k == 2 ? Term::kZero : Term::kAny;
  }

  struct Params : PolicyObjective::Params {
    double dropped, beta;  ///< One of them is 0.
  };

  template <class T, class V>
  class On : public Ppo::On<T, V> {
    using Base = Ppo::On<T, V>;

   public:
    RLGUARD_INLINE explicit On(const Params& params)
        : Base(params), dropped_(params.dropped), beta_(params.beta) {}

    template <class At>
    RLGUARD_INLINE Array<V, kTerms> terms(At& at) const {
      const Array<V, kTerms> ppo = Base::terms(at);
      return {ppo[0] * kept(at) + at[3] * (pull(at) * V(kPrescale)) * (at[0] - at[1]), at[4], V(0),
              ppo[3]};
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_term(At& at, int term) const {
      if (term > 0) return Base::exact_term(at, term);
      return only(kept(at) > V(0), Base::exact_term(at, 0)) +
             scaled(at[3]) * scaled(pull(at)) * exact_difference(at[0], at[1]);
    }

    template <class At>
    RLGUARD_INLINE V slope(At& at) const {
      return Base::slope(at) * kept(at) + at[3] * (pull(at) * V(kPrescale));
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_slope(At& at) const {
      return only(kept(at) > V(0), Base::exact_slope(at)) + scaled(at[3]) * scaled(pull(at));
    }

   private:
    template <class At>
    RLGUARD_INLINE V kept(At& at) const {
      return V(1) - dropped_ * at[4];
    }

    template <class At>
    RLGUARD_INLINE V pull(At& at) const {
      return at[4] * (only(at[0] > at[1], beta_) - only(at[0] < at[1], beta_));
    }

    V dropped_, beta_;
  };
};

/// Has PPO's inputs. Output: a finite score, by which Covariance's tokens are selected. It is each
/// token's term of the covariance of log-prob and advantage. With a band, it is as good as random
/// for a token in the band that PPO does not clip, and the lowest number for the others.
struct CovarianceScores : RowReduction {
  static constexpr int kInputs = 4;
  static constexpr int kOutputs = 1;
  static constexpr int kBehaviorInput = 1;

  struct Params : PolicyObjective::Params {
    bool has_band;
    double low, high;
  };
  template <class V>
  using State = Array<BigSum<V>, 2>;
  template <class V>
  using Plan = Array<V, 2>;  ///< Half of each mean.

  template <class Run, class V>
  RLGUARD_INLINE static State<V> reduce(const Params& /*params*/, const Plan<V>& /*plan*/,
                                        Run& run) {
    V log_probs(0), advantages(0);
    run.each([&](auto& at) {
      at.add(log_probs, at[0]);
      at.add(advantages, at[2]);
    });
    return {big_sum_of_input(run, 0, log_probs), big_sum_of_input(run, 2, advantages)};
  }

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& /*params*/, const State<W>& sums,
                                       Row<CovarianceScores, W>& row) {
    return {quotient(sums[0], W(2) * row.used), quotient(sums[1], W(2) * row.used)};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& halves, Run& run) {
    using T = typename Run::Real;
    const Ppo::On<T, V> ppo(params);
    const V half(0.5), low(params.low), high(params.high);
    run.each([&](auto& at) {
      const V term = (at[0] * half - halves[0]) * (at[2] * half - halves[1]) * V(4);
      if (!params.has_band) return at.put(0, within(term, V(kLargest<T> / 2)));
      // The distance to the nearest of a thousand marks across the band, and a little of the term
      // to part the ties.
      const V place = (term - low) * V(1021 / (params.high - params.low)) + V(0.381966);
      const V score = abs(place - nearest_integer(place)) + place * V(0x1p-26);
      const MaskOf<V> eligible = term > low && term < high && ppo.terms(at)[1] == V(0);
      at.put(0, select(eligible, -score, V(-kLargest<T>)));
    });
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using trust_regions = math::Joined<math::TokenLossFormulas<math::TrustRegion>,
                                   math::TokenLossFormulas<math::Covariance>,
                                   math::FormulaList<math::CovarianceScores>>;
}
