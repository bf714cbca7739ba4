// Log-densities, for each element or summed over a sample's.
//
// A density has kInputs, kGradients and domain(k), and for a position `at`:
//
//   plain<T>(at)  its value, or if that is not finite...
//   exact<T>(at)  ... the same as a Scaled
//   put_gradients(run, largest)  from the incoming gradient, which is the last input
#pragma once

#include "rlguard/math/exponential.h"
#include "rlguard/math/scaled_sum.h"
#include "rlguard/math/token_loss.h"

namespace rlguard::math {

inline constexpr double kHalfLogTwoPi = 0.91893853320467274;

/// Inputs: x, and for the gradient the incoming one.
template <bool kGradient>
struct Log1mexp : Map {
  static constexpr int kInputs = kGradient ? 2 : 1;
  static constexpr int kOutputs = 1;
  static constexpr double kSkipped = kGradient ? 0 : kNan;

  RLGUARD_INLINE static constexpr Domain domain(int k) {
    return k == 0 ? Domain::kNegative : Domain::kUnchecked;
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& /*params*/, const Plan<V>& /*plan*/, Run& run) {
    run.each([&](auto& at) {
      using T = typename Run::Real;
      const Exponential<T, V> e(max(V(at[0]), V(-kNormalExponent<T>)));
      const V power = with_underflow<T>(V(at[0]), e.value());
      if constexpr (kGradient) {
        at.put(0, at[1] * power / e.minus_one());
      } else {
        // Where 1 - power is rounded, the last term is what that lost.
        const MaskOf<V> near = power > V(0.5);
        const V rest = select(near, -e.minus_one(), V(1) - power);
        at.put(0, log(rest) + unless(near, (V(1) - rest) - power));
      }
    });
  }
};

/// Inputs: u, loc, scale. The squash adds -log(1 - tanh(u)^2) = 2 (|u| - log 2 + log(1 +
/// e^(-2|u|))), which cannot cancel.
struct TanhNormal {
  static constexpr int kInputs = 3, kGradients = 3;

  RLGUARD_INLINE static constexpr Domain domain(int k) {
    return k == 2 ? Domain::kPositive : Domain::kFinite;
  }

  template <class T, class At, class V = LanesOf<At>>
  RLGUARD_INLINE static V plain(At& at) {
    const V z = (at[0] - at[1]) / at[2];
    return (V(2) * abs(at[0]) - V(0.5) * z * z) + small_terms<T>(at);
  }

  template <class T, class At, class V = LanesOf<At>>
  RLGUARD_INLINE static Scaled<V> exact(At& at) {
    const Scaled<V> z = normalized(exact_difference(at[0], at[1]) / scaled(at[2]));
    return scaled(abs(at[0])) * scaled(V(2)) - z * z * scaled(V(0.5)) + scaled(small_terms<T>(at));
  }

  template <class Run, class V = typename Run::Lanes>
  RLGUARD_INLINE static void put_gradients(Run& run, double limit) {
    const V half(0.5), largest(limit);
    run.each([&](auto& at) {
      const V size = abs(at[0]);
      const V difference = at[0] - at[1];
      const MaskOf<V> fits = is_finite(difference);
      const V z =
          select(fits, difference, at[0] * half - at[1] * half) / at[2] * select(fits, V(1), V(2));
      // The two terms that can be huge meet at a quarter of their size.
      const MaskOf<V> live = abs(V(4) * (size * half - (z * half) * (z * V(0.25)))) <= largest;
      const V incoming = at[3] * one_if<V>(live);
      const V pull = incoming * only(live, z);
      const V minus_one = decay_minus_one<typename Run::Real>(V(-2) * size);
      const V tanh_size = -minus_one / (V(2) + minus_one);
      // A subnormal z has too few digits to be divided again.
      const MaskOf<V> tiny = abs(z) < V(kSmallestNormal<typename Run::Real>);
      const V prescaled = incoming * (difference * V(0x1p60) / at[2]) / at[2] * V(0x1p-60);
      const V of_loc = select(tiny && is_finite(prescaled), prescaled, pull / at[2]);
      at.put(0, incoming * V(2) * select(at[0] < V(0), -tanh_size, tanh_size) - of_loc);
      at.put(1, of_loc);
      const V early = of_loc * only(live, z) - incoming / at[2];
      at.put(2, select(is_finite(early), early, (pull * only(live, z) - incoming) / at[2]));
    });
  }

 private:
  template <class T, class At, class V = LanesOf<At>>
  RLGUARD_INLINE static V small_terms(At& at) {
    const V decay = exp_normal(max(V(-2) * abs(at[0]), V(-kNormalExponent<T>)));
    return V(2) * log(V(1) + decay) - log(at[2]) - V(kHalfLogTwoPi + 2 * kLogOfTwo);
  }
};

/// e^x for |x| <= 20, where its square times an ordinary gradient stays normal; NaN beyond.
template <class V>
RLGUARD_INLINE V modest_exp(V x) {
  return select(abs(x) <= V(20), exp_normal(x), V(kNan));
}

/// The base of a density D that has `slopes<T>(at, incoming)` and `exact_slopes<T>(at)`.
template <class D>
struct WithSlopes {  // NOLINT(bugprone-crtp-constructor-accessibility): all is static.
  RLGUARD_INLINE static constexpr Domain domain(int /*k*/) { return Domain::kFinite; }

  template <class Run, class V = typename Run::Lanes>
  RLGUARD_INLINE static void put_gradients(Run& run, double limit) {
    using T = typename Run::Real;
    const V largest(limit);
    V probe(0);
    run.each([&](auto& at) RLGUARD_ALWAYS {
      const Array<V, D::kGradients> slopes = D::template slopes<T>(at, V(at[D::kInputs]));
      V sum = slopes[0];
      repeat<D::kGradients>([&](int k) {
        at.put(k, slopes[k]);
        if (k > 0) sum = sum + slopes[k];
      });
      if (limit < kInfinity) sum = sum + unless(abs(D::template plain<T>(at)) <= largest, V(kNan));
      at.add(probe, sum);
    });
    if (!any(!is_finite(probe))) return;
    run.each_rarely([&](auto& at) {
      const MaskOf<V> live = abs(value_of(D::template exact<T>(at))) <= largest;
      const V incoming = at[D::kInputs] * one_if<V>(live);
      const auto plain = D::template slopes<T>(at, incoming);
      const auto exact = D::template exact_slopes<T>(at);
      repeat<D::kGradients>(
          [&](int k) { at.put(k, finite_or_exact(plain[k], exact[k] * scaled(incoming))); });
    });
  }
};

/// Inputs: x, loc, log_scale. The scale itself is never formed, since it may underflow.
struct Normal : WithSlopes<Normal> {
  static constexpr int kInputs = 3, kGradients = 3;

  template <class T, class At, class V = LanesOf<At>>
  RLGUARD_INLINE static V plain(At& at) {
    const V z = (at[0] - at[1]) * modest_exp(-at[2]);
    return V(-0.5) * z * z - (at[2] + V(kHalfLogTwoPi));
  }

  template <class T, class At, class V = LanesOf<At>>
  RLGUARD_INLINE static Scaled<V> exact(At& at) {
    const Scaled<V> z = exact_z<T>(at);
    return z * z * scaled(V(-0.5)) - scaled(at[2] + V(kHalfLogTwoPi));
  }

  template <class T, class At, class V>
  RLGUARD_INLINE static Array<V, 3> slopes(At& at, V incoming) {
    const V inverse = modest_exp(-at[2]), difference = at[0] - at[1], z = difference * inverse;
    const V of_loc = (incoming * (inverse * inverse)) * difference;
    return {-of_loc, of_loc, incoming * (z * z - V(1))};
  }

  template <class T, class At, class V = LanesOf<At>>
  RLGUARD_INLINE static Array<Scaled<V>, 3> exact_slopes(At& at) {
    const Scaled<V> z = exact_z<T>(at), of_loc = z * scaled_exp<T>(-at[2]);
    return {-of_loc, of_loc, z * z - scaled(V(1))};
  }

 private:
  template <class T, class At, class V = LanesOf<At>>
  RLGUARD_INLINE static Scaled<V> exact_z(At& at) {
    return normalized(exact_difference(at[0], at[1]) * scaled_exp<T>(-at[2]));
  }
};

/// Input: log_scale.
struct NormalEntropy {
  static constexpr int kInputs = 1, kGradients = 1;

  RLGUARD_INLINE static constexpr Domain domain(int /*k*/) { return Domain::kFinite; }

  template <class T, class At, class V = LanesOf<At>>
  RLGUARD_INLINE static V plain(At& at) {
    return at[0] + V(kHalfLogTwoPi + 0.5);
  }

  template <class T, class At>
  RLGUARD_INLINE static auto exact(At& at) {
    return scaled(plain<T>(at));
  }

  template <class Run, class V = typename Run::Lanes>
  RLGUARD_INLINE static void put_gradients(Run& run, double /*limit*/) {
    run.each([&](auto& at) { at.put(0, at[1]); });
  }
};

/// Inputs: p_loc, p_log_scale, q_loc, q_log_scale. Gradients: all but that of q_loc, which is minus
/// the first. With y the log of the variances' ratio, it is (e^y - 1 - y + z^2) / 2.
struct NormalKl : WithSlopes<NormalKl> {
  static constexpr int kInputs = 4, kGradients = 3;

  template <class T, class At, class V = LanesOf<At>>
  RLGUARD_INLINE static V plain(At& at) {
    const V z = (at[0] - at[2]) * inverse(at);
    return variance_ratio<T>(at).remainder(V(0.5)) + V(0.5) * z * z;
  }

  template <class T, class At, class V = LanesOf<At>>
  RLGUARD_INLINE static Scaled<V> exact(At& at) {
    const Scaled<V> z = exact_z<T>(at), half = scaled(V(0.5));
    const Scaled<V> far = exact_excess<T>(at) * half - exact_difference(at[1], at[3]);
    const Scaled<V> near = scaled(variance_ratio<T>(at).remainder(V(0.5)));
    return select_fields<V>(is_near(at), near, far) + z * z * half;
  }

  template <class T, class At, class V>
  RLGUARD_INLINE static Array<V, 3> slopes(At& at, V incoming) {
    const V factor = inverse(at), difference = at[0] - at[2], z = difference * factor;
    const V excess = variance_ratio<T>(at).minus_one() + factor * V(0);
    return {(incoming * (factor * factor)) * difference, incoming * excess,
            -(incoming * excess + incoming * z * z)};
  }

  template <class T, class At, class V = LanesOf<At>>
  RLGUARD_INLINE static Array<Scaled<V>, 3> exact_slopes(At& at) {
    const Scaled<V> z = exact_z<T>(at), excess = exact_excess<T>(at);
    return {z * scaled_exp<T>(-at[3]), excess, -(excess + z * z)};
  }

 private:
  template <class At, class V = LanesOf<At>>
  RLGUARD_INLINE static MaskOf<V> is_near(At& at) {
    return abs(at[1] - at[3]) <= V(40);
  }

  /// Of q's scale; NaN where the plain formulas do not hold.
  template <class At, class V = LanesOf<At>>
  RLGUARD_INLINE static V inverse(At& at) {
    return select(is_near(at), modest_exp(-at[3]), V(kNan));
  }

  template <class T, class At, class V = LanesOf<At>>
  RLGUARD_INLINE static Exponential<T, V> variance_ratio(At& at) {
    return Exponential<T, V>(only(is_near(at), V(2) * (at[1] - at[3])));
  }

  /// e^y - 1.
  template <class T, class At, class V = LanesOf<At>>
  RLGUARD_INLINE static Scaled<V> exact_excess(At& at) {
    const Scaled<V> root = scaled_exp<T>(at[1] - at[3]);
    return select_fields<V>(is_near(at), scaled(variance_ratio<T>(at).minus_one()),
                            root * root - scaled(V(1)));
  }

  template <class T, class At, class V = LanesOf<At>>
  RLGUARD_INLINE static Scaled<V> exact_z(At& at) {
    return normalized(exact_difference(at[0], at[2]) * scaled_exp<T>(-at[3]));
  }
};

template <class D>
struct Density : Map {
  static constexpr int kInputs = D::kInputs;
  static constexpr int kOutputs = 1;
  static constexpr double kSkipped = kNan;

  RLGUARD_INLINE static constexpr Domain domain(int k) { return D::domain(k); }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& /*params*/, const Plan<V>& /*plan*/, Run& run) {
    using T = typename Run::Real;
    put_saturated(
        run, [](auto& at) RLGUARD_ALWAYS { return D::template plain<T>(at); },
        [](auto& at) { return D::template exact<T>(at); });
  }
};

/// Row outputs: the sum; 1, or 0 if it saturated.
template <class D>
struct DensitySum : RowReduction {
  static constexpr int kInputs = D::kInputs;
  static constexpr int kRowOutputs = 2;
  template <class V>
  using State = BigSum<V>;

  RLGUARD_INLINE static constexpr Domain domain(int k) { return D::domain(k); }

  template <class Run, class V>
  RLGUARD_INLINE static BigSum<V> reduce(const Params& /*params*/, const Plan<V>& /*plan*/,
                                         Run& run) {
    using T = typename Run::Real;
    V plain(0);
    run.each([&](auto& at) RLGUARD_ALWAYS { at.add(plain, D::template plain<T>(at)); });
    return big_sum(run, plain, [](auto& at) {
      const V term = D::template plain<T>(at);
      return select_fields<V>(is_finite(term), scaled(term), D::template exact<T>(at));
    });
  }

  template <class T, class W>
  RLGUARD_INLINE static void finish(const Params& /*params*/, const BigSum<W>& sum,
                                    Row<DensitySum, W>& row) {
    row.out[0] = saturate<T>(quotient(sum, W(1)), row.saturated);
    row.out[1] = W(1) - row.saturated;
  }
};

template <class D>
struct DensityGradient : Map {
  static constexpr int kInputs = D::kInputs + 1;
  static constexpr int kOutputs = D::kGradients;

  struct Params {
    double largest;  ///< A position whose value is beyond this gets no gradient.
  };

  RLGUARD_INLINE static constexpr Domain domain(int k) {
    return k < D::kInputs ? D::domain(k) : Domain::kUnchecked;
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& /*plan*/, Run& run) {
    D::put_gradients(run, params.largest);
  }
};

template <class D>
using DensityFormulas = FormulaList<Density<D>, DensitySum<D>, DensityGradient<D>>;

}  // namespace rlguard::math

namespace rlguard::formulas {
using densities =
    math::Joined<math::FormulaList<math::Log1mexp<false>, math::Log1mexp<true>>,
                 math::DensityFormulas<math::TanhNormal>, math::DensityFormulas<math::Normal>,
                 math::DensityFormulas<math::NormalEntropy>, math::DensityFormulas<math::NormalKl>>;
}
