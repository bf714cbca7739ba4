#pragma once

#include <ATen/core/Tensor.h>

#include <iosfwd>
#include <stdexcept>
#include <string>

#include "rlguard/export.h"

namespace rlguard {

/// Thrown under `on_nonfinite = "raise"`. The message names the argument and the index.
class RLGUARD_API NonFiniteError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Thrown by "guard", a Sentinel or a Monitor to stop a run. Catching its base catches every
/// complaint about values.
class RLGUARD_API FaultError : public NonFiniteError {
 public:
  using NonFiniteError::NonFiniteError;
};

/// What an operation found in its inputs: one small int64 tensor on their device.
///
/// Each field is a 0-dim tensor that counts positions, so reading one does not wait for the device.
/// Only `str()` and printing do.
class RLGUARD_API Health {
 public:
  /// Nothing seen yet: the start of a sum, on any device.
  Health();
  /// Wraps the health tensor that an `rlguard::` operator returned.
  explicit Health(at::Tensor record);

  at::Tensor kept() const;           ///< Kept by the mask.
  at::Tensor used() const;           ///< Kept, and not skipped.
  at::Tensor bad() const;            ///< Kept, with a bad value: the sum of the next four.
  at::Tensor nan() const;            ///< The first bad argument there is NaN.
  at::Tensor pos_inf() const;        ///< ... is +inf.
  at::Tensor neg_inf() const;        ///< ... is -inf.
  at::Tensor out_of_domain() const;  ///< ... is finite, but outside the operation's domain.
  at::Tensor clamped() const;        ///< Log-ratios cut by the `clamp` option.
  at::Tensor saturated() const;      ///< Results too large for their dtype.
  at::Tensor empty_rows() const;     ///< Rows in which nothing was used.
  at::Tensor ok() const;             ///< Bool: nothing was bad or saturated.

  /// For example "masked_log_ratio: log_q[3, 17] is nan; 2 of 4096 kept positions skipped".
  std::string str() const;

  const at::Tensor& tensor() const { return record_; }

  /// Adds the counts and keeps the earlier culprit.
  Health operator+(const Health& later) const;
  Health& operator+=(const Health& later) { return *this = *this + later; }

 private:
  at::Tensor record_;
};

RLGUARD_API std::ostream& operator<<(std::ostream& out, const Health& health);

}  // namespace rlguard
