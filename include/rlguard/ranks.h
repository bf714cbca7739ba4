// Results of many ranks as one. Every rank of the group makes each call, and all get the same bits.
#pragma once

#include "rlguard/losses.h"
#include "rlguard/running_stats.h"
#include "rlguard/statistics.h"

namespace rlguard {

/// Metrics that are means over `count` things.
struct Means {
  Metrics metrics;
  at::Tensor count;
};

/// Of a Loss, the metrics and the health are merged. A bare tensor is summed.
using Mergeable = std::variant<Health*, Stats*, RunningStats*, Loss*, Means*, at::Tensor*>;

/// Replaces each item by that of all ranks together, with one collective and no gradient. Every
/// rank gives the same kinds and shapes, in the same order.
RLGUARD_API void merge_across(const std::vector<Mergeable>& items, const Group& group);

struct DenominatorOptions {
  std::string reduction = "token_mean";
  bool averaged =
      true;  ///< The ranks average their gradients, so the count is divided by their number.
  std::vector<at::Tensor> offsets = {};  ///< One for each mask, if they are packed.
};

/// The `denominator` that makes the losses of all micro-batches on all ranks add up to the whole
/// batch's. Each mask has the full shape of its batch; the `valid` of `screen` leaves out bad
/// values.
RLGUARD_API at::Tensor global_denominator(const std::vector<at::Tensor>& masks, const Group& group,
                                          const DenominatorOptions& options = {});

}  // namespace rlguard
