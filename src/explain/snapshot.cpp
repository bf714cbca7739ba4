#include "explain/snapshot.h"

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

void Snapshot::keep_state(const at::Generator& generator) {
  if (kept_.insert(generator.unsafeGetGeneratorImpl()).second)
    generators_.emplace_back(generator, generator.get_state());
}

}  // namespace rlguard::explanation
