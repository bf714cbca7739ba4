// The objectives that are no policy gradient: KL estimates, the value loss, a user's own loss.
#pragma once

#include "rlguard/math/exponential.h"
#include "rlguard/math/scaled_sum.h"
#include "rlguard/math/simple_loss.h"

namespace rlguard::math {

/// Inputs: log_probs, ref_log_probs.
struct Kl {
  static constexpr int kInputs = 2;
  static constexpr int kTerms = 1;

  static constexpr Term term(int /*k*/) { return Term::kAny; }

  enum Kind : uint8_t { kK1, kAbs, kK2, kK3 };
  struct Params {
    Kind kind;
    bool straight_through;
    double cap;  ///< Infinite for none.
    double clamp;
  };

  /// Only k3 is clamped.
  RLGUARD_INLINE static double unclamped_range(const Params& params) {
    return params.kind == kK3 ? params.clamp : kInfinity;
  }

  template <class T, class V>
  class On {
   public:
    RLGUARD_INLINE explicit On(const Params& params)
        : kind_(params.kind),
          straight_through_(params.straight_through),
          has_cap_(params.cap < kInfinity),
          cap_(params.cap),
          limit_(unclamped_range(params)) {}

    template <class At>
    RLGUARD_INLINE MaskOf<V> is_clamped(At& at) const {
      return abs(at[0] - at[1]) > limit_;
    }

    template <class At>
    RLGUARD_INLINE Array<V, 1> terms(At& at) const {
      const V prescaled = estimate(at, V(kPrescale));
      return {has_cap_ ? within(prescaled, cap_ * V(kPrescale)) : prescaled};
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_term(At& at, int /*term*/) const {
      const Scaled<V> x = exact_difference(at[0], at[1]);
      Scaled<V> value = x;
      if (kind_ == kAbs) value.mantissa = abs(x.mantissa);
      if (kind_ == kK2) value = x * x * scaled(V(0.5));
      if (kind_ == kK3) value = scaled(k3(at).remainder());
      return select_fields<V>(is_capped(at), scaled(within(value_of(value), cap_)), value);
    }

    template <class At>
    RLGUARD_INLINE V slope(At& at) const {
      return plain_slope(at) * V(kPrescale);
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_slope(At& at) const {
      const V plain = plain_slope(at);
      return select_fields<V>(is_finite(plain), scaled(plain), exact_difference(at[0], at[1]));
    }

   private:
    template <class At>
    RLGUARD_INLINE Exponential<T, V> k3(At& at) const {
      const V y = at[1] - at[0];
      return Exponential<T, V>(kIsUnclamped<At> ? y : within(y, limit_));
    }

    template <class At>
    RLGUARD_INLINE V estimate(At& at, V scale) const {
      const V x = at[0] - at[1];
      if (kind_ == kK3) return k3(at).remainder(scale);
      if (kind_ == kK2) return x * (scale * V(0.5)) * x;
      return (kind_ == kAbs ? abs(x) : x) * scale;
    }

    template <class At>
    RLGUARD_INLINE MaskOf<V> is_capped(At& at) const {
      return abs(estimate(at, V(1))) > cap_;
    }

    template <class At>
    RLGUARD_INLINE V plain_slope(At& at) const {
      const V x = at[0] - at[1];
      if (straight_through_) return x;
      V slope = kind_ == kK2 ? x : V(1);
      if (kind_ == kAbs) slope = one_if<V>(x > V(0)) - one_if<V>(x < V(0));
      if (kind_ == kK3) slope = -k3(at).minus_one();
      return unless_clamped(*this, at, has_cap_ ? only(!is_capped(at), slope) : slope);
    }

    Kind kind_;
    bool straight_through_, has_cap_;
    V cap_, limit_;
  };
};

/// Inputs: values, old_values, returns. Terms: the loss, vf_clipfrac.
struct ClippedValueLoss {
  static constexpr int kInputs = 3;
  static constexpr int kTerms = 2;

  static constexpr Term term(int k) { return k == 1 ? Term::kShare : Term::kAny; }

  struct Params {
    double clip;   ///< Infinite for none.
    double huber;  ///< Likewise. Beyond an error of this size, the loss grows linearly.
  };

  template <class T, class V>
  class On {
   public:
    RLGUARD_INLINE explicit On(const Params& params)
        : has_clip_(params.clip < kInfinity), clip_(params.clip), huber_(params.huber) {}

    template <class At>
    RLGUARD_INLINE Array<V, 2> terms(At& at) const {
      const auto penalty = [&](V error) RLGUARD_ALWAYS {
        const V slope = within(error, huber_);
        return slope * V(kPrescale) * (error - V(0.5) * slope);
      };
      if (!has_clip_) return {penalty(at[0] - at[2]), V(0)};
      return {penalty(select(clip_is_worse(at), clipped_error(at), at[0] - at[2])),
              one_if<V>(clip_is_worse(at))};
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_term(At& at, int /*term*/) const {
      const Scaled<V> clipped =
          select_fields<V>(is_finite(clipped_error(at)), scaled(clipped_error(at)),
                           exact_difference(at[1] + move(at), at[2]));
      const Scaled<V> error =
          select_fields<V>(clip_is_worse(at), clipped, exact_difference(at[0], at[2]));
      const Scaled<V> slope = limited(error);
      return slope * (error - slope * scaled(V(0.5)));
    }

    template <class At>
    RLGUARD_INLINE V slope(At& at) const {
      const V slope = within(at[0] - at[2], huber_) * V(kPrescale);
      return has_clip_ ? unless(clip_is_worse(at), slope) : slope;
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_slope(At& at) const {
      return only(!clip_is_worse(at), limited(exact_difference(at[0], at[2])));
    }

   private:
    RLGUARD_INLINE Scaled<V> limited(const Scaled<V>& error) const {
      const V plain = value_of(error);
      return select_fields<V>(abs(plain) > huber_, scaled(within(plain, huber_)), error);
    }

    template <class At>
    RLGUARD_INLINE V move(At& at) const {
      return within(at[0] - at[1], clip_);
    }

    /// In this order, since adding the move to a large old value would round it away.
    template <class At>
    RLGUARD_INLINE V clipped_error(At& at) const {
      return (at[1] - at[2]) + move(at);
    }

    /// The return lies on the value's side of the midpoint. Comparing the two errors' sizes would
    /// fail where they round alike.
    template <class At>
    RLGUARD_INLINE MaskOf<V> clip_is_worse(At& at) const {
      const V sum = (at[0] - at[2]) + clipped_error(at);
      const V change = at[0] - at[1];
      return abs(change) > clip_ && select(change > V(0), sum, -sum) < V(0);
    }

    bool has_clip_;
    V clip_, huber_;
  };
};

/// Input: the loss per token.
struct GivenLoss {
  static constexpr int kInputs = 1;
  static constexpr int kTerms = 1;
  struct Params {};

  template <class V>
  RLGUARD_INLINE static Array<V, 1> terms(const Params& /*params*/, V x) {
    return {x};
  }

  template <class V>
  RLGUARD_INLINE static V slope(const Params& /*params*/, V /*x*/) {
    return V(1);
  }
};
using Identity = Simple<GivenLoss>;

}  // namespace rlguard::math

namespace rlguard::formulas {
using penalties =
    math::Joined<math::TokenLossFormulas<math::Kl>, math::TokenLossFormulas<math::ClippedValueLoss>,
                 math::TokenLossFormulas<math::Identity>>;
}
