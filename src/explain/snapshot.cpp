#include "explain/snapshot.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "explain/values.h"

namespace rlguard::explanation {

Snapshot::~Snapshot() {
  const Unobserved unobserved;
  for (const auto& [bytes, copy] : bytes_) {
    if (bytes.storage().nbytes() >= copy.nbytes()) bytes.copy_(copy);
  }
  for (size_t k = 0; k < leaves_.size(); ++k) leaves_[k].mutable_grad() = gradients_[k];
  for (auto& [generator, state] : generators_) generator.set_state(state);
}

void Snapshot::keep_values(const at::Tensor& tensor) {
  if (!is_plain(tensor) || !kept_.insert(tensor.storage().unsafeGetStorageImpl()).second) return;
  const at::Tensor bytes = tensor.new_empty({0}, at::kByte).set_(tensor.storage());
  bytes_.emplace_back(bytes, bytes.clone());
}

void Snapshot::keep_gradient(const at::Tensor& leaf) {
  if (!kept_.insert(leaf.unsafeGetTensorImpl()).second) return;
  leaves_.push_back(leaf);
  gradients_.push_back(std::exchange(leaf.mutable_grad(), {}));
}

void Snapshot::keep_gradients_behind(const at::Tensor& result) {
  results_.push_back(result);
  std::vector nodes{result.grad_fn().get()};
  while (!nodes.empty()) {
    torch::autograd::Node* node = nodes.back();
    nodes.pop_back();
    if (node == nullptr || !kept_.insert(node).second) continue;
    if (const auto* end = dynamic_cast<torch::autograd::AccumulateGrad*>(node))
      keep_gradient(end->variable);
    for (const auto& edge : node->next_edges()) nodes.push_back(edge.function.get());
  }
}

void Snapshot::keep_state(const at::Generator& generator) {
  if (kept_.insert(generator.unsafeGetGeneratorImpl()).second)
    generators_.emplace_back(generator, generator.get_state());
}

}  // namespace rlguard::explanation
