// The policy losses in which each token has its own ratio.
#pragma once

#include "math/ratio.h"

namespace rlguard::math {

struct Ppo : PolicyObjective {
  template <class T, class V>
  class On : public Ratio<T, V> {
   public:
    RLGUARD_INLINE explicit On(const Params& params)
        : Ratio<T, V>(params), dual_clip_(params.dual_clip) {}

    template <class At>
    RLGUARD_INLINE Array<V, kTerms> terms(At& at) const {
      const auto t = this->token(at);
      const V clipped = clip(at);
      // Negative where the usual clip acts, and positive where the dual clip does.
      const V side = t.cost * (t.ratio - clipped);
      return {t.weighted_cost * clipped, one_if<V>(side < V(0)), one_if<V>(side > V(0)),
              -this->log_ratio(at)};
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_term(At& at, int term) const {
      if (term > 0) return scaled(-this->finite_log_ratio(at));
      return exact_cost(at) * this->exact(at, clip(at));
    }

    template <class At>
    RLGUARD_INLINE V slope(At& at) const {
      const auto t = this->token(at);
      return only(passes(at), t.weighted_cost * t.ratio);
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_slope(At& at) const {
      return only(passes(at), exact_term(at, 0));
    }

   private:
    template <class At>
    RLGUARD_INLINE V clip(At& at) const {
      const MaskOf<V> negative = at[2] < V(0);
      return clamp(this->token(at).ratio, only(negative, this->low),
                   select(negative, dual_clip_, this->high));
    }

    template <class At>
    RLGUARD_INLINE MaskOf<V> passes(At& at) const {
      return clip(at) == this->token(at).ratio && this->log_ratio(at) == at[0] - at[1];
    }

    V dual_clip_;
  };
};

/// CISPO, and REINFORCE as the case whose ratio is clipped to exactly 1.
struct Cispo : PolicyObjective {
  struct Params : PolicyObjective::Params {
    bool reinforce;
  };

  template <class T, class V>
  class On : public Ratio<T, V> {
   public:
    RLGUARD_INLINE explicit On(const Params& params)
        : Ratio<T, V>(params), reinforce_(params.reinforce) {}

    template <class At>
    RLGUARD_INLINE Array<V, kTerms> terms(At& at) const {
      const V clipped = reinforce_ ? V(0) : one_if<V>(!(clip(at) == this->token(at).ratio));
      // A log-prob above this could lift a slope that has underflowed.
      const V log_prob = select(abs(at[0]) > V(0x1p24), V(kNan), at[0]);
      return {slope(at) * log_prob, clipped, V(0), -this->log_ratio(at)};
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_term(At& at, int term) const {
      return term > 0 ? scaled(-this->finite_log_ratio(at)) : exact_slope(at) * scaled(at[0]);
    }

    template <class At>
    RLGUARD_INLINE V slope(At& at) const {
      return reinforce_ ? at[2] * V(-kLift) * at[3] : this->token(at).weighted_cost * clip(at);
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_slope(At& at) const {
      return reinforce_ ? exact_cost(at) : exact_cost(at) * this->exact(at, clip(at));
    }

   private:
    template <class At>
    RLGUARD_INLINE V clip(At& at) const {
      return clamp(this->token(at).ratio, this->low, this->high);
    }

    bool reinforce_;
  };
};

struct Sapo : PolicyObjective {
  template <class T, class V>
  class On : public Ratio<T, V> {
   public:
    RLGUARD_INLINE explicit On(const Params& params)
        : Ratio<T, V>(params), tau_pos_(params.tau_pos), tau_neg_(params.tau_neg) {}

    template <class At>
    RLGUARD_INLINE Array<V, kTerms> terms(At& at) const {
      return {this->token(at).weighted_cost * gate(at), V(0), V(0), -this->log_ratio(at)};
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_term(At& at, int term) const {
      return term > 0 ? scaled(-this->finite_log_ratio(at)) : exact_cost(at) * scaled(gate(at));
    }

    /// The sigmoid's slope is decay / (1 + decay)^2.
    template <class At>
    RLGUARD_INLINE V slope(At& at) const {
      const auto t = this->token(at);
      const V plain = t.weighted_cost * (t.ratio * decay(at) * bell(at));
      return select(exponent(at) < V(-Ratio<T, V>::kPlainRange), V(kNan), plain);
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_slope(At& at) const {
      const V ratio = this->token(at).ratio;
      return exact_cost(at) * scaled_exp<T>(exponent(at)) * this->exact(at, ratio) *
             scaled(bell(at));
    }

   private:
    template <class At>
    RLGUARD_INLINE V tau(At& at) const {
      return select(at[2] > V(0), tau_pos_, tau_neg_);
    }

    template <class At>
    RLGUARD_INLINE V exponent(At& at) const {
      return tau(at) * (V(1) - this->token(at).ratio);
    }

    template <class At>
    RLGUARD_INLINE V decay(At& at) const {
      return exp_normal(max(exponent(at), V(-kNormalExponent<T>)));
    }

    template <class At>
    RLGUARD_INLINE V gate(At& at) const {
      return V(4) / (tau(at) * (V(1) + decay(at)));
    }

    template <class At>
    RLGUARD_INLINE V bell(At& at) const {
      const V root = V(2) / (V(1) + decay(at));
      return only(!this->is_clamped(at), root * root);
    }

    V tau_pos_, tau_neg_;
  };
};

}  // namespace rlguard::math
