// The smallest driver: it maps one position, which is its own run.
#pragma once

#include "rlguard/math/guard.h"

namespace rlguard::math {

template <class F, class T>
struct Single {
  using Real = T;
  using Lanes = T;

  template <class... Inputs>
  RLGUARD_INLINE Single(const typename F::Params& params, const PlanOf<F, T>& plan, Inputs... given)
      : inputs{{given...}},
        valid(fault_probe<F, T>(inputs, T(kStandIn)) == 0),
        value(static_cast<T>(bad_fill<F>(Policy::kSkip))) {
    if (valid) F::map(params, plan, *this);
  }

  template <class Body>
  RLGUARD_INLINE void each(Body body) {
    body(*this);
  }
  template <class Body>
  RLGUARD_INLINE void each_rarely(Body body) {
    body(*this);
  }

  RLGUARD_INLINE T operator[](int k) const { return inputs[k]; }
  RLGUARD_INLINE void add(T& sum, T x) const { sum += x; }
  RLGUARD_INLINE void clamped(bool /*mask*/) const {}
  RLGUARD_INLINE void saturated(bool /*mask*/) const {}
  RLGUARD_INLINE void put(int k, T x) { value = k == 0 ? x : value; }

  Array<T, F::kInputs> inputs;
  bool valid;
  T value;  ///< Output 0.
};

}  // namespace rlguard::math
