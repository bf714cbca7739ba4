// A token loss from two plain functions of one token's inputs. See docs/extending.md.
#pragma once

#include "rlguard/math/token_loss.h"

namespace rlguard::math {

/// `Loss` has kInputs, kTerms, Params and these, for any lane type V:
///
///   terms(params, V inputs...) -> Array<V, kTerms>  the loss, then its metrics
///   slope(params, V inputs...) -> V                 the loss's derivative in the first input
///
/// Sums of the terms cannot overflow, but a term that itself does saturates the result.
template <class Loss>
struct Simple {
  static constexpr int kInputs = Loss::kInputs;
  static constexpr int kTerms = Loss::kTerms;
  using Params = typename Loss::Params;

  static constexpr Term term(int /*k*/) { return Term::kAny; }

  template <class T, class V>
  class On {
   public:
    RLGUARD_INLINE explicit On(const Params& params) : params_(params) {}

    template <class At>
    RLGUARD_INLINE Array<V, kTerms> terms(At& at) const {
      Array<V, kTerms> all = plain_terms(at, Inputs());
      all[0] = all[0] * V(kPrescale);
      return all;
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_term(At& at, int term) const {
      return scaled(plain_terms(at, Inputs())[term]);
    }

    template <class At>
    RLGUARD_INLINE V slope(At& at) const {
      return plain_slope(at, Inputs()) * V(kPrescale);
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_slope(At& at) const {
      return scaled(plain_slope(at, Inputs()));
    }

   private:
    using Inputs = std::make_integer_sequence<int, kInputs>;

    template <class At, int... kInput>
    RLGUARD_INLINE Array<V, kTerms> plain_terms(At& at,
                                                std::integer_sequence<int, kInput...>) const {
      return Loss::terms(params_, V(at[kInput])...);
    }

    template <class At, int... kInput>
    RLGUARD_INLINE V plain_slope(At& at, std::integer_sequence<int, kInput...>) const {
      return Loss::slope(params_, V(at[kInput])...);
    }

    Params params_;
  };
};

}  // namespace rlguard::math
