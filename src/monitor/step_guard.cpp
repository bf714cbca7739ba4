#include "monitor/step_guard.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <cstdlib>

#include "monitor/saved_state.h"
#include "monitor/verdict.h"
#include "runtime/health.h"
#include "runtime/report.h"

namespace rlguard::monitor {
namespace {

constexpr int64_t kGuardVersion = 1, kStepsBetweenWeightChecks = 100;
/// A larger buffer is a table or a queue, and too dear to copy at every step.
constexpr int64_t kLargestBuffer = int64_t{1} << 16;
/// Of the guard's own keys, beside the Sentinel's.
constexpr std::string_view kOwnPrefix = "guard_";

SentinelOptions silenced(SentinelOptions options) {
  options.reporter = [](const std::string&) {};
  return options;
}

bool has_mode_variable() {
  const char* variable = std::getenv("RLGUARD_SENTINEL");
  return variable != nullptr && *variable != 0;
}

std::string in_our_name(std::string_view message) {
  return fmt::format("rlguard{}", message.substr(message.find(':')));
}

std::vector<std::string> names_of(const NamedTensors& parameters) {
  std::vector<std::string> names;
  for (const auto& item : parameters.items("parameters")) names.push_back(item.first);
  return names;
}

std::vector<at::Tensor> worth_keeping(std::vector<at::Tensor> buffers) {
  std::erase_if(buffers, [](const at::Tensor& buffer) {
    return !buffer.defined() || buffer.numel() > kLargestBuffer || buffer.is_meta() ||
           buffer.layout() != at::kStrided || !buffer.is_floating_point() ||
           buffer.element_size() == 1;
  });
  return buffers;
}

bool are_alike(const std::vector<at::Tensor>& first, const std::vector<at::Tensor>& second) {
  return std::ranges::equal(first, second, [](const at::Tensor& a, const at::Tensor& b) {
    return a.sizes() == b.sizes() && a.dtype() == b.dtype() && a.device() == b.device();
  });
}

}  // namespace

StepGuard::StepGuard(const NamedTensors& parameters, const SentinelOptions& options)
    : options_(options),
      sentinel_(parameters, silenced(options)),
      names_(names_of(parameters)),
      only_reports_(sentinel_.mode() == "log" && (options.mode || has_mode_variable())) {}

void StepGuard::follow(const NamedTensors& parameters) {
  const auto step = sentinel_.state_dict().at("step").item<int64_t>();
  sentinel_ = Sentinel(parameters, silenced(options_));
  sentinel_.set_step(step);
  names_ = names_of(parameters);
}

auto StepGuard::judge(const std::vector<at::Tensor>& gradients, const NumberOrTensor& loss_scale)
    -> Weights {
  news_.clear();
  stops_ = false;
  // What was seen of a parameter that has no gradient now has been thrown away.
  std::vector<NamedTensors::Item> dropped;
  for (size_t k = 0; k < std::min(gradients.size(), names_.size()); ++k) {
    if (!gradients[k].defined()) dropped.emplace_back(names_[k], at::Tensor());
  }
  sentinel_.observe(dropped, /*replace=*/true);

  int64_t level = kFault;
  try {
    const Verdict verdict = sentinel_.check_gradients(gradients, loss_scale);
    sentinel_.flush();
    level = verdict.record[kLevel].item<int64_t>();
    if (level >= kFault) news_ = in_our_name(verdict.str());
  } catch (const FaultError& error) {
    news_ = in_our_name(error.what());
    stops_ = true;
  }
  const bool skips = level >= kOverflow && !only_reports_;
  ++counts_[kSteps];
  counts_[kSkippedSteps] += skips ? 1 : 0;
  counts_[kStreak] = skips ? counts_[kStreak] + 1 : 0;
  counts_[kOverflows] += level == kOverflow ? 1 : 0;
  counts_[kNearAlarms] += level == kWarning ? 1 : 0;
  if (level >= kFault) return kAll;
  if (sentinel_.mode() == "off" || steps_to_weights_-- > 0) return kNone;
  steps_to_weights_ = kStepsBetweenWeightChecks - 1;
  return kTrained;
}

void StepGuard::check_weights(const NamedTensors& weights) const {
  const std::vector<NamedTensors::Item> named = weights.items("weights");
  std::vector<at::Tensor> tensors;
  int64_t elements = 0;
  for (const auto& [name, weight] : named)
    elements += tensors.emplace_back(weight.detach()).numel();
  const Health health(ops::health_across(
      options_.group, ops::list_health(ops::scan_norms(tensors), elements, [&](size_t k) {
        return ops::label_of("rlguard", named[k].first, tensors[k], false);
      })));
  const auto bad = health.bad().item<int64_t>();
  if (bad == 0) return;
  const std::string text = health.str();
  throw FaultError(
      fmt::format("{}, and {} of the model's weights in all {} not finite, so the run cannot go "
                  "on. Resume from "
                  "a checkpoint whose weights are finite",
                  text.substr(0, text.rfind(';')), bad, bad == 1 ? "is" : "are"));
}

void StepGuard::keep(const std::vector<at::Tensor>& buffers) {
  const c10::NoGradGuard no_grad;
  const std::vector<at::Tensor> small = worth_keeping(buffers);
  if (!are_alike(small, kept_)) {
    kept_.clear();
    for (const at::Tensor& buffer : small) kept_.push_back(at::empty_like(buffer));
  }
  if (!kept_.empty()) at::_foreach_copy_(kept_, small);
}

void StepGuard::restore(const std::vector<at::Tensor>& buffers) const {
  const c10::NoGradGuard no_grad;
  const std::vector<at::Tensor> small = worth_keeping(buffers);
  if (!are_alike(small, kept_)) return;
  // Any other change may be the user's own, such as a checkpoint that was loaded.
  for (size_t k = 0; k < small.size(); ++k) {
    if (kept_[k].isfinite().all().gt(small[k].isfinite().all()).item<bool>())
      small[k].copy_(kept_[k]);
  }
}

bool StepGuard::conclude(const std::vector<at::Tensor>& buffers) {
  const bool passes = counts_[kStreak] == 0;
  passes ? keep(buffers) : restore(buffers);
  if (stops_) throw FaultError(news_);
  if (!news_.empty())
    ops::report(options_.reporter, only_reports_ ? news_ : news_ + "; the step was skipped");
  return passes;
}

Monitor::Counters StepGuard::metrics() const {
  return {{"rlguard/skipped_step", counts_[kStreak] > 0 ? 1 : 0},
          {"rlguard/skipped_steps_in_a_row", counts_[kStreak]},
          {"rlguard/total_steps", counts_[kSteps]},
          {"rlguard/total_skipped_steps", counts_[kSkippedSteps]},
          {"rlguard/total_overflows", counts_[kOverflows]},
          {"rlguard/total_near_alarms", counts_[kNearAlarms]}};
}

StateDict StepGuard::state_dict() const {
  StateDict state = sentinel_.state_dict();
  for (const auto& [key, tensor] :
       sealed({{"counts", ops::sent(counts_, at::kCPU)}}, kGuardVersion))
    state[std::string(kOwnPrefix) + key] = tensor;
  return state;
}

void StepGuard::load_state_dict(const StateDict& state) {
  StateDict own;
  for (const auto& [key, tensor] : state) {
    if (key.starts_with(kOwnPrefix)) own[key.substr(kOwnPrefix.size())] = tensor;
  }
  const at::Tensor counts =
      SealedState("Guard", own, kGuardVersion, {"counts"}).tensor("counts", at::kLong, {kCounts});
  sentinel_.load_state_dict(state);
  std::copy_n(counts.const_data_ptr<int64_t>(), kCounts, counts_.begin());
  steps_to_weights_ = 0;
}

}  // namespace rlguard::monitor
