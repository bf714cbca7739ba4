// One call of a formula on tensors, and the choice of a back end for it.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <string_view>

#include "kernels/backend.h"
#include "kernels/catalog.h"
#include "kernels/launch.h"
#include "rlguard/group.h"

namespace rlguard::ops {

/// An undefined tensor reads as `fill`. A tensor of lower rank than the data lines up with its
/// leading dimensions, and dimensions of size 1 broadcast.
struct Input {
  at::Tensor tensor;
  const char* name = nullptr;  ///< Needed if a bad value can be found in it.
  double fill = 0;
  bool per_row = false;       ///< In a packed batch: it holds one value for each row.
  uint8_t inserted_dims = 0;  ///< A bit for each dimension that the argument itself lacks.

  /// Lines the tensor up with the data. Lower dimensions must be inserted first.
  void insert_dim(int64_t dim) {
    tensor = tensor.unsqueeze(dim);
    if (dim < kernels::Label::kMaxRank) inserted_dims |= 1 << dim;
  }
};

inline Input constant(double value) { return {{}, nullptr, value}; }

/// What all the jobs of one call share.
struct Oversight {
  struct Flags {
    at::Tensor values;
    int argument;
  };
  c10::SmallVector<Flags, 1> doubted;  ///< See kernels::DoubtedFlags.

  bool guards = false;  ///< The policy is "guard", and this is the forward pass.
  int log = 0;          ///< See kernels::FaultLogEntry, for this and the next.
  bool any_is_most = false;
  bool noted = false;  ///< A kernel has that in hand.
};

/// How an operation treats bad values.
struct Guard {
  std::string_view operation;
  math::Policy policy = math::Policy::kSkip;
  bool raises = false;
  bool reports = true;  ///< False in backward passes, which make no health.
  Oversight* oversight = nullptr;
};

/// `inputs[0]` gives the data's shape. Row operands have that shape without `dim`, or one element
/// if rows are pooled. Undefined outputs are not written.
struct Job {
  Guard guard;
  bool float64 = false;
  int64_t dim = -1;  ///< Not negative, or -1 for the last.
  bool pooled = false;
  /// Set if the results would be the same with rows of any other length, but for what
  /// "skip_row" drops. Only then may there be a `row_used`.
  bool by_position = false;
  at::Tensor mask;
  c10::SmallVector<Input, kernels::kMaxInputs> inputs;
  c10::SmallVector<at::Tensor, kernels::kMaxOutputs> outputs;
  at::Tensor valid;
  c10::SmallVector<Input, kernels::kMaxRowInputs> row_inputs;
  c10::SmallVector<at::Tensor, 6> row_outputs;
  c10::SmallVector<at::Tensor, kernels::kMaxSavedPlanFields> saved_plans;
  at::Tensor row_kept;
  at::Tensor row_used;
  at::Tensor pool_used;
  /// For ragged rows of 1-dimensional data; see kernels::Geometry.
  at::Tensor offsets;
  at::Tensor order;
  bool doubts_offsets = false;
  /// If `inputs[0]` is a reshaped argument, the argument: culprits are named by its indices.
  at::Tensor shown;
  /// If this is some of the rows of a larger job, that job: the health takes its shapes.
  const Job* whole = nullptr;
  /// Its ranks reduce the pool together, or else each row, of which each rank then holds a part.
  Group group;
  /// Of a row that ranks share; culprits are named by their place in it.
  std::optional<int64_t> shared_length;

  /// Clear if the formula's kBehaviorInput is no sampler's own report.
  bool has_stand_ins = true;

  c10::ArrayRef<Oversight::Flags> doubted() const {
    return guard.oversight != nullptr ? guard.oversight->doubted
                                      : c10::ArrayRef<Oversight::Flags>();
  }
  int ranks() const { return group.name().has_value() ? static_cast<int>(group.size()) : 0; }

  const at::Tensor& data() const { return inputs[0].tensor; }
  int64_t row_dim() const { return dim >= 0 ? dim : std::max<int64_t>(data().dim() - 1, 0); }
};

/// math::kStandIn as input `k` would hold it, or NaN.
double stand_in_of(const Job& job, int k);

/// Null for the portable back end.
const kernels::Backend* backend_for(const at::Tensor& data);

/// False on a device, and where a test has made the CPU stand in for one.
bool reads_without_waiting(const at::Tensor& tensor);

struct FormulaInfo {
  int index;
  bool counts_rows;
  bool recurs;
  int behavior_input;
  bool draws;  ///< See kernels/draws.h.
};

at::Tensor run_formula(FormulaInfo formula, const Job& job, const void* params);

/// Throws NonFiniteError if the policy is "raise" and a value was bad.
void raise_if_asked(const Guard& guard, const at::Tensor& health);

/// Runs F on the back end for the data's device. Returns the health, unless the guard wants none.
template <class F>
at::Tensor run(const Job& job, const typename F::Params& params = {}) {
  return run_formula({kernels::Catalog::index_of<F>(), F::kCountsRows, F::kRecurs,
                      F::kBehaviorInput, std::is_same_v<F, math::PlanDraws>},
                     job, &params);
}

}  // namespace rlguard::ops
