#include "explain/explainer.h"

#include <c10/core/InferenceMode.h>

#include "explain/report.h"

namespace rlguard::explanation {

Plan Explainer::next_plan() const {
  Plan plan;
  if (runs_.empty()) return plan;
  const Trace& first = runs_[0];
  if (runs_.size() == 2) plan.spared = suspect(cleared_).key;
  for (size_t k = 0; k < first.suspects.size(); ++k) {
    const Event& event = first.events[suspect(k).event];
    if (plan.spared) {
      if (k == cleared_) continue;
      plan.rivals.insert(suspect(k).key);
      if (suspect(k).tensor.defined()) plan.repaired.push_back(suspect(k).tensor);
      continue;
    }
    plan.examined.insert(event.key);
    if (event.forward >= 0) plan.examined.insert(first.events[event.forward].key);
  }
  return plan;
}

bool Explainer::begin_run() {
  TORCH_CHECK_VALUE(
      !c10::InferenceMode::is_enabled(),
      "explain: it runs a backward pass, so it must be called outside inference mode");
  if (!answer_) observer_ = std::make_unique<Observer>(model_, next_plan());
  return !answer_;
}

bool Explainer::end_failed_run(const std::string& error) {
  if (!observer_) return false;
  Trace trace = observer_->finish_early();
  if (trace.suspects.empty()) return false;
  constexpr size_t kQuoted = 100;
  if (runs_.empty()) {
    error_ = error.substr(0, error.find('\n'));
    if (error_.size() > kQuoted) error_ = error_.substr(0, error_.rfind(' ', kQuoted)) + " ...";
  }
  conclude(std::move(trace));
  return true;
}

void Explainer::conclude(Trace trace) {
  observer_.reset();
  if (runs_.empty()) {
    for (auto& [event, result] : trace.results) result = result.cpu();
    runs_.push_back(std::move(trace));
    return;
  }
  const size_t suspects = runs_[0].suspects.size();
  bool is_known = suspects == 1;
  if (runs_.size() == 1) {
    const Trace& second = runs_.emplace_back(std::move(trace));
    if (const std::optional<Difference> difference = compare(runs_[0], second)) {
      answer_ = report(*difference);
    } else if (suspects == 0) {
      answer_.emplace();
    }
    for (Trace& run : runs_) run.results.clear();
  } else {
    const bool spoils = runs_[0].loss_is_finite ? !trace.suspects.empty() : !trace.loss_is_finite;
    is_known = spoils || ++cleared_ + 1 == suspects;
  }
  if (is_known && !answer_) answer_ = report(suspect(cleared_), runs_[0], runs_[1], model_);
  if (answer_ && !error_.empty()) answer_->cause += ". The step then raised: " + error_;
}

}  // namespace rlguard::explanation

namespace rlguard {

Explanation explain(const std::function<at::Tensor()>& step, const NamedTensors& parameters,
                    const NamedTensors& buffers) {
  explanation::Explainer explainer({parameters.items("parameters"), buffers.items("buffers")});
  while (explainer.begin_run()) {
    try {
      const at::Tensor loss = step();
      const bool retains = explainer.observer()->take_loss(loss);
      if (loss.requires_grad()) loss.backward({}, retains);
      explainer.end_run();
    } catch (const std::exception& error) {
      if (!explainer.end_failed_run(error.what())) throw;
    }
  }
  return explainer.answer();
}

}  // namespace rlguard
