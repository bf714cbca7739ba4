// Operations on logits, whose last dimension is the vocabulary. -inf, or the dtype's lowest finite
// value, is a banned token. Masks, `valid` and healths have one entry for each row.
#pragma once

#include <ATen/core/Generator.h>

#include "rlguard/types.h"

namespace rlguard {

/// A skipped row is NaN, and a masked one 0.
struct TokenLogProbs {
  at::Tensor value;
  at::Tensor entropy;  ///< Undefined if it was switched off.
  at::Tensor valid;
  Health health;
};

struct TokenLogProbsOptions {
  NumberOrTensor temperature = 1.0;  ///< A greedy row is scored at 1.
  int64_t ignore_index = -100;       ///< Masks out its row.
  bool entropy = true;
  /// Backward writes the gradient over the logits.
  bool inplace_backward = false;
  std::string on_nonfinite = "guard";
  /// Each of its ranks holds a part of every row's logits, and all get the whole row's results.
  Group group = {};
  /// This rank's first token and the size of the vocabulary. By default the parts are equal.
  std::optional<std::pair<int64_t, int64_t>> shard = std::nullopt;
};

/// The log-prob of each row's token, and the row's entropy. Both are differentiable in the logits.
RLGUARD_API TokenLogProbs token_log_probs(const at::Tensor& logits, const at::Tensor& tokens,
                                          const Mask& mask = {},
                                          const TokenLogProbsOptions& options = {});

struct LinearTokenLogProbsOptions {
  std::optional<at::Tensor> bias = std::nullopt;
  NumberOrTensor temperature = 1.0;
  int64_t ignore_index = -100;
  bool entropy = true;
  /// The rows whose logits exist at one time; by default, 2^26 logits' worth.
  std::optional<int64_t> chunk_size = std::nullopt;
  std::string on_nonfinite = "guard";
};

/// The same for the logits `hidden @ weight.T + bias`, which never exist all at once.
RLGUARD_API TokenLogProbs linear_token_log_probs(const at::Tensor& hidden, const at::Tensor& weight,
                                                 const at::Tensor& tokens, const Mask& mask = {},
                                                 const LinearTokenLogProbsOptions& options = {});

/// KL(p || q) for each row. Differentiable in both, any number of times.
RLGUARD_API Guarded categorical_kl(const at::Tensor& p_logits, const at::Tensor& q_logits,
                                   const Mask& mask = {}, const GuardOptions& options = {});

/// The Jensen-Shannon divergence, likewise.
RLGUARD_API Guarded categorical_js(const at::Tensor& p_logits, const at::Tensor& q_logits,
                                   const Mask& mask = {}, const GuardOptions& options = {});

struct Sampled {
  at::Tensor value;     ///< int64, always in range.
  at::Tensor log_prob;  ///< After the filters; 0 in a greedy row, and NaN in one that is not valid.
  at::Tensor valid;
  Health health;
};

/// Each of the first four is a number or one value per row.
struct SampleOptions {
  NumberOrTensor temperature = 1.0;     ///< At most 0 is greedy.
  NumberOrTensor top_k = std::nullopt;  ///< 0 and -1 keep all.
  NumberOrTensor top_p = std::nullopt;
  NumberOrTensor min_p = std::nullopt;
  std::optional<at::Generator> generator = std::nullopt;
  int64_t fallback_token = 0;  ///< For a row that is not valid.
  std::string on_nonfinite = "guard";
};

/// Draws a token from each row.
RLGUARD_API Sampled sample(const at::Tensor& logits, const SampleOptions& options = {});

}  // namespace rlguard
