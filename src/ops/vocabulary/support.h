// The argument `support`: the only tokens that count in each row of logits.
#pragma once

#include "runtime/call.h"

namespace rlguard::ops {

class Support {
 public:
  Support(const Call& call, const Call::Optional& given, const Call::Optional& offsets,
          const Input& logits);

  bool is_given() const { return flags_.defined() || is_list(); }
  /// False on Meta, and where there are no logits.
  bool is_list() const { return ids_.defined(); }

  /// Of a list: `[..., K]`, rising, and all within the vocabulary.
  const at::Tensor& ids() const { return ids_; }
  /// Bool, for each logit or each of `ids`; there, false for padding and for a repeat.
  const at::Tensor& flags() const { return flags_; }
  /// Bool, for each logit.
  at::Tensor mask() const;

  /// Each row's token among `ids`; -1 if it is none of them, or if an id is out of range.
  at::Tensor places_of(const at::Tensor& tokens) const;
  /// Turns the culprit of a job on the listed logits into that among all logits. Its arguments are
  /// the logits, the support and the tokens.
  void relocate_culprit(const at::Tensor& health) const;

 private:
  void sort(const at::Tensor& ids);

  int64_t vocabulary_ = 0;
  at::Tensor ids_, flags_, wild_rows_;
};

}  // namespace rlguard::ops
