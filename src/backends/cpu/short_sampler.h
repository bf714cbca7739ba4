// Draws from short rows, with one in each lane. Every logit is tried as the floor.
#pragma once

#include "backends/cpu/target.h"
#include "backends/cpu/vector_pair.h"
#include "rlguard/math/formulas/vocabulary/sample.h"

namespace rlguard::cpu::RLGUARD_TARGET {

template <class T>
class ShortSampler {
 public:
  HWY_FLATTEN static void draw(const math::SampleParams& params, ShortDraws<T>& draws) {
    static_assert(std::extent_v<decltype(draws.plan)> == math::kDrawFields);
    for (int row = 0; row < draws.rows; row += 2 * kLanes<T>) filter(params, draws, row);
    for (int row = 0; row < draws.rows; row += kLanes<double>) pick(draws, row);
  }

 private:
  using V = VectorPair<T>;

  /// Fills in the weights of what is kept, and the floors.
  HWY_INLINE static void filter(const math::SampleParams& params, ShortDraws<T>& draws, int row) {
    const auto load = [&](const T* column) HWY_ATTR {
      return V(Lanes<T>::load(column + row), Lanes<T>::load(column + row + kLanes<T>));
    };
    const auto store = [&](V x, T* column) HWY_ATTR {
      x.first.store(column + row);
      x.second.store(column + row + kLanes<T>);
    };
    const auto plan =
        math::from_fields<math::Draw<V>>([&](int k) HWY_ATTR { return load(draws.plan[k]); });
    V floor(-math::kInfinity);
    const auto reweigh = [&](auto weight_of) HWY_ATTR {
      V total(0);
      for (int i = 0; i < draws.tokens; ++i) {
        const V weight = only(load(draws.logits[i]) >= floor, weight_of(i));
        store(weight, draws.weights[i]);
        total = total + weight;
      }
      return total;
    };
    // It adds in the order of `reweigh`, so the lowest logit with any weight reaches the total.
    const auto raise_floor = [&](MaskPair<T> applies, V wanted) HWY_ATTR {
      for (int j = 0; j < draws.tokens; ++j) {
        const V edge = load(draws.logits[j]);
        V reached(0);
        for (int i = 0; i < draws.tokens; ++i)
          reached = reached + only(load(draws.logits[i]) >= edge, load(draws.weights[i]));
        floor = select(applies && reached >= wanted, max(floor, edge), floor);
      }
    };
    if (any(plan.top_k > V(0))) {
      reweigh([](int /*i*/) HWY_ATTR { return V(1); });
      raise_floor(plan.top_k > V(0), plan.top_k);
    }
    const math::DrawWeights<T, V> weight_of(params, plan);
    const V total = reweigh([&](int i) HWY_ATTR { return weight_of(load(draws.logits[i])); });
    if (any(plan.top_p < V(1))) {
      raise_floor(plan.top_p < V(1), plan.top_p * total);
      reweigh([&](int i) HWY_ATTR { return load(draws.weights[i]); });
    }
    store(select(plan.is_random(), floor, plan.high), draws.floors);
  }

  /// In float64, so that a rare token is drawn as often as it should be.
  HWY_INLINE static void pick(ShortDraws<T>& draws, int row) {
    Wide total(0);
    for (int i = 0; i < draws.tokens; ++i) total = total + load_wide(draws.weights[i] + row);
    const Wide wanted = Wide::load(draws.randoms + row) * Wide(1.0 / math::kRandomRange) * total;
    Wide before(0), token(0), logit(0);
    for (int i = 0; i < draws.tokens; ++i) {
      const Wide weight = load_wide(draws.weights[i] + row);
      const LaneMask<double> takes = weight > Wide(0) && (before < wanted || before == Wide(0));
      token = select(takes, Wide(i), token);
      logit = select(takes, load_wide(draws.logits[i] + row), logit);
      before = before + weight;
    }
    const auto plan = math::from_fields<math::Draw<Wide>>(
        [&](int k) HWY_ATTR { return load_wide(draws.plan[k] + row); });
    store_wide(select(plan.is_random(), token, plan.token), draws.drawn + row);
    store_wide(select(plan.is_random(), plan.log_prob(logit, total), plan.temperature),
               draws.log_probs + row);
  }
};

}  // namespace rlguard::cpu::RLGUARD_TARGET
