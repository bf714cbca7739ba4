// The operands of a back end's `draw`.
//
// They are those of math::PlanDraws, which `draw` runs first. One more row input is an int64 random
// number. Three more row outputs are an int64 token, and in the compute type its log-prob and the
// floor, below which top-k and top-p kept no logit.
#pragma once

#include "backends/common/launch.h"
#include "rlguard/math/formulas/vocabulary/sample.h"

namespace rlguard::kernels {

inline constexpr int kRandomInput = math::PlanDraws::kRowInputs;
inline constexpr int kTokenOutput = math::PlanDraws::kRowOutputs;
inline constexpr int kLogProbOutput = kTokenOutput + 1;
inline constexpr int kFloorOutput = kTokenOutput + 2;

/// A row that has been planned.
template <class T>
class RowDraw {
 public:
  RLGUARD_INLINE RowDraw(const Launch& launch, const RowIndex& row)
      : launch_(launch), row_(row), plan_(math::from_fields<math::Draw<T>>([&](int k) {
          return element<T>(launch.row_outputs[k]);
        })) {}

  RLGUARD_INLINE const math::Draw<T>& plan() const { return plan_; }

  /// In [0, 1).
  RLGUARD_INLINE double uniform() const {
    return static_cast<double>(element<int64_t>(launch_.row_inputs[kRandomInput])) /
           static_cast<double>(math::kRandomRange);
  }

  RLGUARD_INLINE void write_drawn(int64_t token, T logit, double total, T floor) const {
    const auto wide = math::map_fields<math::Draw<double>, T>(plan_, [](T x) { return double{x}; });
    write(token, static_cast<T>(wide.log_prob(logit, total)), floor);
  }

  /// For a row that is not random, whose temperature is also its log-prob.
  RLGUARD_INLINE void write_planned() const {
    write(static_cast<int64_t>(plan_.token), plan_.temperature, plan_.high);
  }

 private:
  template <class Stored>
  RLGUARD_INLINE Stored& element(const Operand& operand) const {
    return static_cast<Stored*>(operand.data)[row_.offset(operand.strides)];
  }

  RLGUARD_INLINE void write(int64_t token, T log_prob, T floor) const {
    element<T>(launch_.row_outputs[kFloorOutput]) = floor;
    element<int64_t>(launch_.row_outputs[kTokenOutput]) = token;
    element<T>(launch_.row_outputs[kLogProbOutput]) = log_prob;
  }

  const Launch& launch_;
  RowIndex row_;
  math::Draw<T> plan_;
};

}  // namespace rlguard::kernels
