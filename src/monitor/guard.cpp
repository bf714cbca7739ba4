#include "rlguard/guard.h"

#include "monitor/saved_state.h"
#include "monitor/step_guard.h"

namespace rlguard {

class Guard::Core {
 public:
  Core(const NamedTensors& weights, std::vector<at::Tensor> buffers,
       std::function<std::vector<at::Tensor>()> parameters, std::function<void()> step,
       const SentinelOptions& options)
      : weights_(weights.items("weights")),
        buffers_(std::move(buffers)),
        parameters_(std::move(parameters)),
        step_(std::move(step)),
        trained_(named(parameters_())),
        shared_(trained_, options) {
    shared_.keep(buffers_);
    for (const auto& [name, parameter] : trained_) {
      if (!parameter.requires_grad()) continue;
      // With no gradient so far, those of earlier backward passes have been thrown away.
      const auto observe = [this, &own = name, &owner = parameter](const at::Tensor& gradient) {
        shared_.sentinel().observe({{own, gradient}}, !owner.grad().defined());
      };
      hooks_.emplace_back(parameter, parameter.register_hook(observe));
    }
  }
  Core(const Core&) = delete;
  Core& operator=(const Core&) = delete;
  ~Core() { remove(); }

  monitor::StepGuard& shared() { return shared_; }

  bool step(const NumberOrTensor& loss_scale) {
    if (!is_removed_ && !passes(loss_scale)) return false;
    step_();
    return true;
  }

  void remove() {
    for (const auto& [parameter, hook] : std::exchange(hooks_, {})) parameter.remove_hook(hook);
    is_removed_ = true;
  }

 private:
  using Items = std::vector<NamedTensors::Item>;

  /// A parameter that the model lacks is called by its place, and joins the weights.
  Items named(const std::vector<at::Tensor>& parameters) {
    Items items;
    for (const at::Tensor& parameter : parameters) {
      const auto found = std::ranges::find_if(
          weights_, [&](const NamedTensors::Item& item) { return item.second.is_same(parameter); });
      items.push_back(
          found != weights_.end()
              ? *found
              : weights_.emplace_back(c10::str("parameters[", items.size(), "]"), parameter));
    }
    std::erase_if(weights_, [](const auto& item) { return !item.second.is_floating_point(); });
    return items;
  }

  bool passes(const NumberOrTensor& loss_scale) {
    std::vector<at::Tensor> gradients;
    for (const at::Tensor& parameter : parameters_()) gradients.push_back(parameter.grad());
    TORCH_CHECK_VALUE(gradients.size() == trained_.size(), "Guard: the optimizer must keep its ",
                      trained_.size(), " parameters, but now has ", gradients.size(),
                      "; make a new Guard");
    using enum monitor::StepGuard::Weights;
    if (const auto due = shared_.judge(gradients, loss_scale); due != kNone)
      shared_.check_weights(due == kAll ? weights_ : trained_);
    return shared_.conclude(buffers_);
  }

  Items weights_;
  std::vector<at::Tensor> buffers_;
  std::function<std::vector<at::Tensor>()> parameters_;
  std::function<void()> step_;
  Items trained_;
  monitor::StepGuard shared_;
  std::vector<std::pair<at::Tensor, unsigned>> hooks_;
  bool is_removed_ = false;
};

Guard::Guard(const NamedTensors& weights, std::vector<at::Tensor> buffers,
             std::function<std::vector<at::Tensor>()> parameters, std::function<void()> step,
             const SentinelOptions& options)
    : core_(std::make_shared<Core>(weights, std::move(buffers), std::move(parameters),
                                   std::move(step), options)) {}

bool Guard::step(const NumberOrTensor& loss_scale) { return core_->step(loss_scale); }
std::map<std::string, double> Guard::metrics() const { return core_->shared().metrics(); }
void Guard::remove() { core_->remove(); }
StateDict Guard::state_dict() const { return core_->shared().state_dict(); }
void Guard::load_state_dict(const StateDict& state) { core_->shared().load_state_dict(state); }
void Guard::save(torch::serialize::OutputArchive& archive) const {
  monitor::write(archive, state_dict());
}
void Guard::load(torch::serialize::InputArchive& archive) {
  load_state_dict(monitor::read(archive));
}

}  // namespace rlguard
