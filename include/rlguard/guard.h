// One object that keeps faulty gradients away from the weights of any training loop.
#pragma once

#include "rlguard/sentinel.h"

namespace rlguard {

/// Watches the gradients of an optimizer's parameters while the backward pass makes them, and so
/// before any clip. Call its `step` in place of the optimizer's.
class RLGUARD_API Guard {
 public:
  /// `model` is a torch::nn::Module, or a holder of or pointer to one. The optimizer must outlive
  /// this, and keep the parameters that it has now.
  template <class Model, class Optimizer>
  Guard(const Model& model, Optimizer& optimizer, const SentinelOptions& options = {})
      : Guard(
            detail::module_of(model).named_parameters(), detail::module_of(model).buffers(),
            [&optimizer] { return parameters_of(optimizer); }, [&optimizer] { optimizer.step(); },
            options) {}
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;
  Guard(Guard&&) = default;
  Guard& operator=(Guard&&) = default;
  ~Guard() = default;

  /// Steps the optimizer and gives true, unless a gradient is nonfinite or corrupt, which it
  /// reports. A lasting fault or a nonfinite weight throws FaultError. `loss_scale` is what the
  /// loss was multiplied by; an overflow is then skipped in silence. It waits for the device.
  bool step(const NumberOrTensor& loss_scale = {});

  /// Counters for a logger, such as "rlguard/skipped_step".
  std::map<std::string, double> metrics() const;

  /// Takes the hooks off, as the destructor does. `step` then only steps.
  void remove();

  StateDict state_dict() const;
  /// Refuses a damaged or mismatched state, and then changes nothing.
  void load_state_dict(const StateDict& state);
  void save(torch::serialize::OutputArchive& archive) const;
  void load(torch::serialize::InputArchive& archive);

 private:
  Guard(const NamedTensors& weights, std::vector<at::Tensor> buffers,
        std::function<std::vector<at::Tensor>()> parameters, std::function<void()> step,
        const SentinelOptions& options);

  template <class Optimizer>
  static std::vector<at::Tensor> parameters_of(const Optimizer& optimizer) {
    std::vector<at::Tensor> all;
    for (const auto& group : optimizer.param_groups())
      all.insert(all.end(), group.params().begin(), group.params().end());
    return all;
  }

  class Core;
  std::shared_ptr<Core> core_;
};

}  // namespace rlguard
