// What `token_log_probs` shares with its form that makes the logits itself.
#pragma once

#include "generated/vocabulary.h"
#include "ops/vocabulary/support.h"
#include "rlguard/math/token_scoring.h"
#include "runtime/logit_rows.h"

namespace rlguard::ops {

/// All rows of a call. Its logits may be a stand-in that has only their shape and dtype. If the
/// support is a list, the job's logits are just those.
class TokenScoring {
 public:
  template <class C>
  TokenScoring(const C& call, const Input& logits)
      : call_(call),
        ignore_index_(call.ignore_index),
        entropy_(call.entropy),
        scale_(call.logit_scale),
        softcap_(call.softcap),
        support_(call, call.support, call.support_offsets, logits) {
    read(logits, call.tokens, call.temperature);
  }

  /// Reads the arguments of a vocabulary that is split across ranks.
  void share_vocabulary(const std::optional<std::vector<int64_t>>& shard);

  /// The results, in the schema's order, with all but the health allocated and set as row outputs.
  Tensors add_results();
  /// Runs the job, or some of its rows, and gives their health.
  at::Tensor score(Job rows) const;
  /// Given the health of all rows, names the culprit and raises if the policy asks.
  void conclude(const at::Tensor& health) const;

  /// Turns the job into that of the gradient. If the temperature, which is autograd's input `k`,
  /// needs one too, the job gets a row output for that.
  void add_incoming_gradients(int k);
  /// Fills in that row output for some or all of the rows, while their logits still stand.
  void differentiate_temperature(const Job& rows) const;
  void differentiate_logits(const Job& rows, const at::Tensor& gradient) const;
  /// Undefined if none is needed.
  at::Tensor temperature_gradient(int k) const;

  Job& job() { return job_; }
  const Support& support() const { return support_; }

  enum Result : uint8_t { kValue, kEntropy, kValid, kHealth };

 private:
  void read(const Input& logits, const Input& tokens, const Setting& given_temperature);
  math::TokenLogProbParams params() const;
  bool is_adjusted() const { return job_.inputs.size() > 1; }

  const Call& call_;
  int64_t ignore_index_;
  bool entropy_;
  double scale_, softcap_;
  Support support_;
  Job job_;
  Job labelled_;  ///< Has the arguments as they were given.
  Input temperature_;
  Group group_;
  at::ScalarType dtype_;  ///< Of the results.
  int64_t first_token_ = 0;
};

/// A ban by the lowest value of a narrower dtype must stay a ban when it is widened.
inline at::Tensor with_infinite_bans(const at::Tensor& bias) {
  return bias.masked_fill(bias.eq(-largest_of(bias.scalar_type())), -math::kInfinity);
}

}  // namespace rlguard::ops
