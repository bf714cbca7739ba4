// What `token_log_probs` shares with its form that makes the logits itself.
#pragma once

#include "generated/vocabulary.h"
#include "rlguard/math/formulas/vocabulary/token_log_probs.h"
#include "runtime/logit_rows.h"

namespace rlguard::ops {

/// All rows of a call. Its logits may be a stand-in that has only their shape and dtype.
class TokenScoring {
 public:
  template <class C>
  TokenScoring(const C& call, const Input& logits)
      : call_(call), ignore_index_(call.ignore_index), entropy_(call.entropy) {
    read(logits, call.tokens, call.temperature);
  }

  /// Reads the arguments of a vocabulary that is split across ranks.
  void share_vocabulary(const std::optional<std::vector<int64_t>>& shard);

  /// The results, in the schema's order, with all but the health allocated and set as row outputs.
  Tensors add_results();
  /// Turns the job into that of the gradient. If the temperature, which is autograd's input `k`,
  /// needs one too, the job gets a row output for that.
  void add_incoming_gradients(int k);
  /// Fills in that row output for some or all of the rows, while their logits still stand.
  void differentiate_temperature(const Job& rows) const;
  /// Undefined if none is needed.
  at::Tensor temperature_gradient(int k) const;

  Job& job() { return job_; }
  math::TokenLogProbParams params() const;

  enum Result : uint8_t { kValue, kEntropy, kValid, kHealth };

 private:
  void read(const Input& logits, const Input& tokens, const Setting& given_temperature);

  const Call& call_;
  int64_t ignore_index_;
  bool entropy_;
  Job job_;
  Input temperature_;
  Group group_;
  at::ScalarType dtype_;  ///< Of the results.
  int64_t first_token_ = 0;
};

}  // namespace rlguard::ops
