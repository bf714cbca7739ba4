// One call of a formula on tensors.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <string_view>

#include "backends/common/backend.h"
#include "backends/common/launch.h"
#include "rlguard/group.h"

namespace rlguard::ops {

using Tensors = std::vector<at::Tensor>;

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
struct FaultContext {
  struct Flags {
    at::Tensor values;
    int argument;
  };
  c10::SmallVector<Flags, 1> unchecked;  ///< See kernels::UncheckedFlags.
  /// On the host: a wide mask that the first job is to check, so that it is read only once.
  at::Tensor unchecked_mask;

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
  FaultContext* faults = nullptr;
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
  c10::SmallVector<at::Tensor, 8> row_outputs;
  c10::SmallVector<at::Tensor, kernels::kMaxSavedPlanFields> saved_plans;
  at::Tensor row_kept;
  at::Tensor row_used;
  at::Tensor pool_used;
  /// For ragged rows of 1-dimensional data; see kernels::Geometry.
  at::Tensor offsets;
  at::Tensor order;
  bool unchecked_offsets = false;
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
  bool draws = false;  ///< See backends/common/draws.h.

  c10::ArrayRef<FaultContext::Flags> unchecked() const {
    return guard.faults != nullptr ? guard.faults->unchecked : c10::ArrayRef<FaultContext::Flags>();
  }
  int ranks() const { return group.name().has_value() ? static_cast<int>(group.size()) : 0; }

  const at::Tensor& data() const { return inputs[0].tensor; }
  int64_t row_dim() const { return dim >= 0 ? dim : std::max<int64_t>(data().dim() - 1, 0); }
};

/// math::kStandIn if input `k` may hold it, or else NaN.
double stand_in_of(const Job& job, int k);

}  // namespace rlguard::ops
