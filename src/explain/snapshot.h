// All that a run of a step changes, to be put back afterwards.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <unordered_set>
#include <vector>

namespace rlguard::explanation {

/// Each `keep` counts only the first time that it is given the same thing.
class Snapshot {
 public:
  Snapshot() = default;
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;
  ~Snapshot();

  /// All of the tensor's storage.
  void keep_values(const at::Tensor& tensor);
  /// Leaves the leaf with no gradient meanwhile.
  void keep_gradient(const at::Tensor& leaf);
  /// Those of all the leaves that `result` was computed from.
  void keep_gradients_behind(const at::Tensor& result);
  void keep_state(const at::Generator& generator);

  const std::vector<at::Tensor>& leaves() const { return leaves_; }

 private:
  std::unordered_set<const void*> kept_;
  std::vector<std::pair<at::Tensor, at::Tensor>> bytes_;
  std::vector<at::Tensor> leaves_, gradients_;
  std::vector<at::Tensor> results_;  ///< So that the addresses of their nodes stay theirs.
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
};

}  // namespace rlguard::explanation
