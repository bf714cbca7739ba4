#pragma once

#include <ATen/core/Generator.h>

#include "rlguard/types.h"

namespace rlguard {

struct L2NormalizeOptions {
  int64_t dim = -1;
  std::string on_nonfinite = "guard";
  Offsets offsets = std::nullopt;
};

/// Unit vectors along `dim`, in the dtype of `x`. A zero vector gives 0, with zero gradient.
RLGUARD_API Guarded l2_normalize(const at::Tensor& x, const Mask& mask = {},
                                 const L2NormalizeOptions& options = {});

struct NormcOptions {
  std::optional<at::Generator> generator = std::nullopt;
};

/// Fills `weight` with Gaussian draws, scaled so that each index of dimension 0 has norm `std`.
RLGUARD_API at::Tensor normc_(const at::Tensor& weight, double std = 1.0,
                              const NormcOptions& options = {});

struct WhitenOptions {
  std::optional<int64_t> dim = std::nullopt;  ///< `std::nullopt`: over all positions.
  double eps = 1e-8;
  double correction = 1;
  bool center = true;  ///< False adds the mean back.
  std::string on_nonfinite = "guard";
  Offsets offsets = std::nullopt;
  Group group = {};  ///< Over the positions of all its ranks.
};

/// `(x - mean) / sqrt(var + eps)` over the used positions. Differentiable.
RLGUARD_API Guarded whiten(const at::Tensor& x, const Mask& mask = {},
                           const WhitenOptions& options = {});

struct GroupNormalizeOptions {
  std::string baseline = "mean";  ///< Or "leave_one_out", for RLOO.
  bool scale = true;              ///< False leaves out the division.
  double eps = 1e-6;
  std::string on_nonfinite = "guard";
};

/// GRPO advantages, `(score - baseline) / (sample std + eps)`, in consecutive groups of one size.
/// Equal scores and a group of one give exactly 0. No gradient.
RLGUARD_API Guarded group_normalize(const at::Tensor& scores, int64_t groups,
                                    const GroupNormalizeOptions& options = {});

/// The same, with one integer id per score, of any value and in any order.
RLGUARD_API Guarded group_normalize(const at::Tensor& scores, const at::Tensor& groups,
                                    const GroupNormalizeOptions& options = {});

}  // namespace rlguard
