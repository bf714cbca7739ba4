// For second derivatives: a job's operands in ATen operations, which autograd can follow.
#pragma once

#include "core/job.h"

namespace rlguard::ops {

/// Rows lie along the last dimension. Nothing here reads a tensor's memory, which one inside a
/// `torch.func` transform does not have.
class Composite {
 public:
  using Domain = math::Domain (*)(int);

  explicit Composite(Job job, Domain domain = math::Formula::domain, int behavior_input = -1);

  /// Lined up with the data, in the compute type, and `fill` at the positions that are not used.
  at::Tensor read(const Input& input, double fill = 0) const;
  at::Tensor input(int k, double fill = 0) const { return read(job_.inputs[k], fill); }
  /// 1 or 0.
  at::Tensor used() const { return read(constant(1)); }

  at::Tensor row_sums(const at::Tensor& x) const;
  /// From the shape of those sums to one that broadcasts over the data.
  at::Tensor spread(const at::Tensor& rows) const;
  /// Over the used positions, at each position.
  at::Tensor row_means(const at::Tensor& x) const;

 private:
  at::Tensor aligned(const Input& input) const;

  Job job_;
  at::Tensor rows_;  ///< Of each position of a packed batch.
  at::Tensor used_;
};

/// 0, with the derivatives of `x`.
inline at::Tensor change_in(const at::Tensor& x) { return x.sub(x.detach()); }

/// The gradient for `incoming`, which broadcasts over `unit`, the one for an incoming 1.
at::Tensor scaled_gradient(const at::Tensor& unit, const at::Tensor& incoming);

/// The row of each of the first `positions` of a packed batch, whatever the offsets hold.
at::Tensor rows_of_positions(const at::Tensor& offsets, int64_t positions);

}  // namespace rlguard::ops
