// Merges several results across ranks with one collective.
#pragma once

#include <vector>

#include "rlguard/group.h"

namespace rlguard::ops {

struct MergeItem {
  /// The Python package names them in this order.
  enum Kind : uint8_t {
    kHealth,
    kStats,    ///< count, mean, std, var, sum, min, max.
    kRunning,  ///< count, mean, var.
    kMeans,    ///< count, and then the means.
    kSum,
  };

  Kind kind;
  std::vector<at::Tensor> tensors;  ///< An undefined health has seen nothing.
  double correction = 0;
  std::string names;  ///< Of the means, in one text.
};

/// Replaces the tensors by new ones, of the same dtypes and on the same devices. It waits for
/// the collective, to see that all ranks brought the same items.
void merge_across(std::vector<MergeItem>& items, const Group& group);

}  // namespace rlguard::ops
