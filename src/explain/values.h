// Reads tensors for `explain`, out of sight of autograd and of the observer.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "rlguard/math/magnitudes.h"

namespace rlguard::explanation {

/// Operations in its scope are not recorded, cast, differentiated or counted as writes.
class Unobserved {
  at::DisableRecordFunctionGuard unrecorded_;
  c10::NoGradGuard no_grad_;
  c10::impl::ExcludeDispatchKeyGuard below_{c10::autocast_dispatch_keyset |
                                            c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

/// Dense, with memory of its own, and of no subclass.
bool is_plain(const at::Tensor& tensor);
/// Plain, with elements of a floating dtype that the scan kernels take.
bool is_readable(const at::Tensor& tensor);

template <class Use>
void each_tensor(const c10::IValue& value, Use use) {
  if (value.isTensor() && value.toTensor().defined()) use(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) {
    if (item.isTensor() && item.toTensor().defined()) use(item.toTensor());
  }
}

/// What one scan says of some tensors.
struct Summary {
  math::Magnitudes sizes{};
  double count = 0;
  double epsilon = 0;  ///< Of the coarsest dtype.

  static Summary of(const at::Tensor& tensor);
  void add(const Summary& other);

  bool has_nan() const { return sizes.faults[0] > 0; }
  bool has_inf() const { return sizes.faults[1] + sizes.faults[2] > 0; }
  double bad() const { return sizes.faults[0] + sizes.faults[1] + sizes.faults[2]; }
  /// As in an attention mask, or in logits with bans.
  bool has_only_neg_inf() const { return bad() == sizes.faults[2]; }
  double peak() const { return std::abs(sizes.peak); }
  double norm() const { return peak() * std::sqrt(sizes.energy); }
};

/// Puts ordinary values in place of the bad ones.
void repair(const at::Tensor& tensor);

}  // namespace rlguard::explanation
