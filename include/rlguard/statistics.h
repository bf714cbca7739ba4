#pragma once

#include "rlguard/types.h"

namespace rlguard {

struct StatsOptions {
  std::optional<int64_t> dim = std::nullopt;  ///< `std::nullopt`: over all positions.
  double correction = 1;
  std::string on_nonfinite = "guard";
  Offsets offsets = std::nullopt;
  Group group = {};  ///< Over the positions of all its ranks.
};

/// Every field is 0 where nothing was used. `sum`, `mean`, `var` and `std` are differentiable.
struct Stats {
  at::Tensor count;  ///< int64.
  at::Tensor sum;
  at::Tensor mean;
  at::Tensor var;  ///< 0 unless count > correction.
  at::Tensor std;
  at::Tensor min;
  at::Tensor max;
  Health health;
  double correction = 1;  ///< As it was given.
};

/// Statistics of the used positions, from one read of the data.
RLGUARD_API Stats masked_stats(const at::Tensor& x, const Mask& mask = {},
                               const StatsOptions& options = {});

struct MeanOptions {
  std::optional<int64_t> dim = std::nullopt;  ///< `std::nullopt`: over all positions.
  std::string on_nonfinite = "guard";
  Offsets offsets = std::nullopt;
  Group group = {};  ///< Over the positions of all its ranks.
};

/// The mean of the used positions, or 0 if there is none. Differentiable.
RLGUARD_API Reduced masked_mean(const at::Tensor& x, const Mask& mask = {},
                                const MeanOptions& options = {});

struct PearsonOptions {
  std::string on_nonfinite = "guard";
  Group group = {};  ///< Over the positions of all its ranks.
};

/// The correlation over all used positions; 0 where either side is constant. Differentiable.
RLGUARD_API Reduced pearson(const at::Tensor& x, const at::Tensor& y, const Mask& mask = {},
                            const PearsonOptions& options = {});

}  // namespace rlguard
