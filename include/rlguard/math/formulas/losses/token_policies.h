// The policy losses in which each token has its own ratio.
#pragma once

#include "rlguard/math/ratio.h"

namespace rlguard::math {

struct Ppo : PolicyObjective {
  static constexpr Term term(int k) { return k == 1 || k == 2 ? Term::kShare : Term::kAny; }

  template <class T, class V>
  class On : public Ratio<T, V> {
    using Token = typename Ratio<T, V>::Token;

   public:
    RLGUARD_INLINE explicit On(const Params& params)
        : Ratio<T, V>(params),
          dual_clip_(params.dual_clip),
          has_dual_clip_(params.dual_clip < kInfinity) {}

    template <class At>
    RLGUARD_INLINE Array<V, kTerms> terms(At& at) const {
      const auto t = this->token(at);
      const V clipped = clip(at, t);
      // Negative where the usual clip acts, and positive where the dual clip does.
      const V side = t.cost * (t.ratio - clipped);
      return {t.weighted_cost * clipped, one_if<V>(side < V(0)),
              has_dual_clip_ ? one_if<V>(side > V(0)) : V(0), -this->log_ratio(at)};
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_term(At& at, int term) const {
      if (term > 0) return scaled(-this->finite_log_ratio(at));
      const Token t = this->token(at);
      return exact_cost(at) * this->exact(at, t, clip(at, t));
    }

    template <class At>
    RLGUARD_INLINE V slope(At& at) const {
      const auto t = this->token(at);
      return unless_clamped(*this, at, t.weighted_cost * only(clip(at, t) == t.ratio, t.ratio));
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_slope(At& at) const {
      const Token t = this->token(at);
      return only(clip(at, t) == t.ratio && !this->is_clamped(at), exact_term(at, 0));
    }

   private:
    template <class At>
    RLGUARD_INLINE V clip(At& at, const Token& t) const {
      const MaskOf<V> negative = at[2] < V(0);
      return clamp(t.ratio, only(negative, this->low), select(negative, dual_clip_, this->high));
    }

    V dual_clip_;
    bool has_dual_clip_;
  };
};

/// CISPO, and REINFORCE as the case whose ratio is clipped to exactly 1.
struct Cispo : PolicyObjective {
  static constexpr Term term(int k) {
    return k == 1 ? Term::kShare : k == 2 ? Term::kZero : Term::kAny;
  }

  struct Params : PolicyObjective::Params {
    bool reinforce;
  };

  template <class T, class V>
  class On : public Ratio<T, V> {
    using Token = typename Ratio<T, V>::Token;

   public:
    RLGUARD_INLINE explicit On(const Params& params)
        : Ratio<T, V>(params), reinforce_(params.reinforce) {}

    template <class At>
    RLGUARD_INLINE Array<V, kTerms> terms(At& at) const {
      const V log_prob = overflowing_early<T>(V(at[0]));
      if (reinforce_) return {slope(at) * log_prob, V(0), V(0), -this->log_ratio(at)};
      const Token t = this->token(at);
      return {t.weighted_cost * clip(t) * log_prob, unless(clip(t) == t.ratio, V(1)), V(0),
              -this->log_ratio(at)};
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_term(At& at, int term) const {
      return term > 0 ? scaled(-this->finite_log_ratio(at)) : exact_slope(at) * scaled(at[0]);
    }

    template <class At>
    RLGUARD_INLINE V slope(At& at) const {
      if (reinforce_) return at[2] * V(-kPrescale) * at[3];
      const Token t = this->token(at);
      return t.weighted_cost * clip(t);
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_slope(At& at) const {
      if (reinforce_) return exact_cost(at);
      const Token t = this->token(at);
      return exact_cost(at) * this->exact(at, t, clip(t));
    }

   private:
    RLGUARD_INLINE V clip(const Token& t) const { return clamp(t.ratio, this->low, this->high); }

    bool reinforce_;
  };
};

struct Sapo : PolicyObjective {
  static constexpr Term term(int k) { return k == 1 || k == 2 ? Term::kZero : Term::kAny; }

  template <class T, class V>
  class On : public Ratio<T, V> {
    using Token = typename Ratio<T, V>::Token;

   public:
    RLGUARD_INLINE explicit On(const Params& params)
        : Ratio<T, V>(params), tau_pos_(params.tau_pos), tau_neg_(params.tau_neg) {}

    template <class At>
    RLGUARD_INLINE Array<V, kTerms> terms(At& at) const {
      const Token t = this->token(at);
      return {t.weighted_cost * gate(at, t).value(), V(0), V(0), -this->log_ratio(at)};
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_term(At& at, int term) const {
      if (term > 0) return scaled(-this->finite_log_ratio(at));
      return exact_cost(at) * scaled(gate(at, this->token(at)).value());
    }

    template <class At>
    RLGUARD_INLINE V slope(At& at) const {
      const Token t = this->token(at);
      const Gate g = gate(at, t);
      const V plain = unless_clamped(*this, at, t.weighted_cost * (t.ratio * g.decay * g.bell()));
      return select(g.exponent < V(-kPlainRange), V(kNan), plain);
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_slope(At& at) const {
      const Token t = this->token(at);
      const Gate g = gate(at, t);
      return exact_cost(at) * scaled_exp<T>(g.exponent) * this->exact(at, t, t.ratio) *
             scaled(only(!this->is_clamped(at), g.bell()));
    }

   private:
    /// 4 / tau times the sigmoid 1 / (1 + decay). Its slope in the ratio is decay * bell.
    struct Gate {
      V tau, exponent, decay;

      RLGUARD_INLINE V value() const { return V(4) / (tau * (V(1) + decay)); }
      RLGUARD_INLINE V bell() const {
        const V root = V(2) / (V(1) + decay);
        return root * root;
      }
    };

    template <class At>
    RLGUARD_INLINE Gate gate(At& at, const Token& t) const {
      const V tau = select(at[2] > V(0), tau_pos_, tau_neg_);
      const V exponent = tau * (V(1) - t.ratio);
      return {tau, exponent, exp_normal(max(exponent, V(-kNormalExponent<T>)))};
    }

    V tau_pos_, tau_neg_;
  };
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using token_policies =
    math::Joined<math::TokenLossFormulas<math::Ppo>, math::TokenLossFormulas<math::Cispo>,
                 math::TokenLossFormulas<math::Sapo>>;
}
