#include "rlguard/sentinel.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <cmath>
#include <cstdlib>
#include <mutex>
#include <unordered_map>

#include "api/parameters.h"
#include "core/services.h"
#include "explain/observer.h"
#include "monitor/observations.h"
#include "runtime/call.h"
#include "runtime/health.h"
#include "runtime/late_reports.h"
#include "runtime/report.h"

namespace rlguard {

using namespace monitor;

namespace monitor {

/// The mode, or else why there is none.
struct ModeChoice {
  std::string mode, complaint;

  explicit ModeChoice(const std::optional<std::string>& given) {
    const char* variable = std::getenv("RLGUARD_SENTINEL");
    mode = given.value_or(variable != nullptr && *variable != 0 ? variable : "log");
    for (const char* known : {"off", "log", "skip", "raise", "debug"}) {
      if (mode == known) return;
    }
    complaint =
        c10::str(given ? "mode" : "RLGUARD_SENTINEL",
                 " must be one of 'off', 'log', 'skip', 'raise', 'debug', but got '", mode, "'");
  }
};

}  // namespace monitor

namespace {

constexpr int64_t kSentinelVersion = 1;
/// In steps. A host is seldom so far ahead of its device.
constexpr size_t kSharedLag = 2;

/// Where the check's own arithmetic is no part of the caller's.
struct PlainTorch {
  c10::NoGradGuard no_grad;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

at::Tensor scale_on(at::Device device, const NumberOrTensor& loss_scale) {
  const auto options = at::TensorOptions(device).dtype(ops::widest_dtype(device));
  double scale = loss_scale.number().value_or(1);
  if (const auto given = loss_scale.tensor(); given && given->defined()) {
    TORCH_CHECK_VALUE(given->numel() == 1,
                      "Sentinel: loss_scale must have one element, but got shape ", given->sizes());
    if (!given->is_cpu()) {
      const at::Tensor there = given->reshape({}).to(options);
      return there.masked_fill(there.le(0).logical_or(there.isinf()), math::kNan);
    }
    scale = given->item<double>();
  }
  TORCH_CHECK_VALUE(std::isfinite(scale) && scale > 0,
                    "Sentinel: loss_scale must be finite and greater than 0, but got ", scale);
  return at::scalar_tensor(scale, options);
}

}  // namespace

class Sentinel::Core {
 public:
  Core(const NamedTensors& parameters, const SentinelOptions& options)
      : choice_(options.mode), reporter_(options.reporter), history_(options) {
    for (const auto& [name, parameter] : parameters.items("parameters")) {
      TORCH_CHECK_TYPE(parameter.defined(), "Sentinel: ", name,
                       " must be a tensor, but got an undefined one");
      TORCH_CHECK_VALUE(site_of(name) == std::ssize(parameters_),
                        "Sentinel: each parameter must have its own name, but got '", name,
                        "' twice");
      parameters_.push_back(parameter);
    }
    TORCH_CHECK_VALUE(!parameters_.empty(),
                      "Sentinel: parameters must hold a tensor, but got none");
    join(options.group);
  }

  const std::string& mode() const { return choice_.mode; }
  const std::vector<at::Tensor>& parameters() const { return parameters_; }

  /// A rank that was refused alone, or checked nothing, would leave the others waiting.
  void join(const Group& group) {
    const std::vector<std::string> complaints = group.gather(choice_.complaint);
    const std::vector<std::string> modes = group.gather(choice_.mode);
    for (size_t rank = 0; rank < modes.size(); ++rank) {
      TORCH_CHECK_VALUE(complaints[rank].empty(), "Sentinel: ", complaints[rank],
                        modes.size() > 1 ? c10::str(" on rank ", rank) : "");
    }
    TORCH_CHECK_VALUE(std::ranges::count(modes, mode()) == std::ssize(modes),
                      "Sentinel: mode must be the same on all ranks, but got ",
                      c10::Join(", ", modes));
    group_ = group;
  }

  void observe(const NamedTensors& gradients, bool replace) {
    if (mode() == "off" || explanation::is_replaying()) return;
    const PlainTorch plain;
    const std::scoped_lock lock(mutex_);
    std::vector<Sighting> sightings;
    for (const auto& [name, gradient] : gradients.items("gradients")) {
      if (replace) observations_.discard(site_of(name));
      if (gradient.defined())
        sightings.push_back(sighting(site_of(name), gradient, gradient.device()));
    }
    if (!sightings.empty()) ops::refuse_capture("Sentinel", sightings[0].gradient.device());
    observations_.add(sightings);
  }

  Verdict check(const std::vector<at::Tensor>& gradients, const NumberOrTensor& loss_scale) {
    TORCH_CHECK_VALUE(gradients.size() == parameters_.size(),
                      "Sentinel: gradients must hold one for each of the ", parameters_.size(),
                      " parameters, but got ", gradients.size());
    // Ranks may have taken their shares of the parameters since this was made.
    for (size_t k = 0; k < gradients.size() && !group_.name().has_value(); ++k) {
      TORCH_CHECK_VALUE(!gradients[k].defined() || gradients[k].numel() == parameters_[k].numel(),
                        "Sentinel: gradients[", k, "] must have the ", parameters_[k].numel(),
                        " elements of ", names_[k], ", but got shape ", gradients[k].sizes());
    }
    const PlainTorch plain;
    const std::scoped_lock lock(mutex_);
    const auto some = std::ranges::find_if(gradients, &at::Tensor::defined);
    const at::Device device = (some != gradients.end() ? *some : parameters_[0]).device();
    const at::Tensor scale = scale_on(device, loss_scale);
    if (mode() == "off") {
      const at::Tensor record = at::zeros({kVerdictWords}, scale.options().dtype(at::kLong));
      record[kStep].fill_(step_);
      return verdict_of(record, Health(ops::empty_health(device)));
    }

    ops::refuse_capture("Sentinel", device);
    std::vector<at::Tensor> dense;
    std::vector<Sighting> unseen, again;
    for (int64_t site = 0; site < std::ssize(gradients); ++site) {
      Sighting next = sighting(site, gradients[site], device);
      dense.push_back(next.gradient);
      if (observations_.has(site)) next.role = kRepeat;
      (next.role == kRepeat ? again : unseen).push_back(std::move(next));
    }
    observations_.add(unseen);
    observations_.add(again);
    const bool scaled = loss_scale.number() || loss_scale.tensor().value_or(at::Tensor()).defined();
    Verdict verdict = decide(std::exchange(observations_, {}), scale, scaled);
    if (mode() == "skip")
      ops::rescale(dense, verdict.record[kLevel].lt(int64_t{kFault}).to(scale.scalar_type()));
    reports_.post(verdict.record);
    deliver(raises() || device.is_cpu());
    return verdict;
  }

  void set_step(int64_t step) {
    const std::scoped_lock lock(mutex_);
    step_ = step;
  }

  void flush() {
    const std::scoped_lock lock(mutex_);
    deliver(true);
  }

  StateDict state_dict() {
    const std::scoped_lock lock(mutex_);
    StateDict state{{"names", tensor_of(names_)},
                    {"sizes", sizes()},
                    {"step", at::scalar_tensor(step_, at::kLong)}};
    history_.save(state, std::ssize(names_));
    return sealed(state, kSentinelVersion);
  }

  void load_state_dict(const StateDict& given) {
    const SealedState state("Sentinel", given, kSentinelVersion,
                            {"names", "sizes", "step", "rule", "memory", "seen", "streaks"});
    const std::scoped_lock lock(mutex_);
    const std::vector<std::string> names = state.texts("names");
    const int64_t count = std::ssize(parameters_);
    TORCH_CHECK_VALUE(given.at("sizes").numel() == count && std::ssize(names) >= count,
                      "Sentinel: state must be that of ", count, " parameters, but got ",
                      given.at("sizes").numel());
    const at::Tensor sizes = state.tensor("sizes", at::kLong, {count});
    for (int64_t k = 0; k < count; ++k) {
      const int64_t size = sizes.const_data_ptr<int64_t>()[k];
      TORCH_CHECK_VALUE(names[k] == names_[k] && size == parameters_[k].numel(),
                        "Sentinel: state must be that of ", names_[k], " with ",
                        parameters_[k].numel(), " elements, but got ", names[k], " with ", size);
    }
    const auto step = state.tensor("step", at::kLong, {}).item<int64_t>();
    history_.load(state, std::ssize(names));
    step_ = step;
    observations_ = {};
    names_ = names;
    sites_.clear();
    for (int64_t site = 0; site < std::ssize(names); ++site) sites_.emplace(names[site], site);
  }

 private:
  bool raises() const { return mode() == "raise" || mode() == "debug"; }

  /// Parameters come first, and activations as they appear.
  int64_t site_of(const std::string& name) {
    TORCH_CHECK_VALUE(name.find('\0') == std::string::npos,
                      "Sentinel: a name must hold no null character");
    const auto [entry, is_new] = sites_.emplace(name, names_.size());
    if (is_new) names_.push_back(name);
    return entry->second;
  }

  Sighting sighting(int64_t site, const at::Tensor& gradient, at::Device device) const {
    const bool is_activation = site >= std::ssize(parameters_);
    Sighting next{site, is_activation ? names_[site] : api::gradient_name(names_[site], gradient),
                  api::elements_of(gradient, device), is_activation ? kActivation : kParameter};
    ops::check_type("Sentinel", next.name, ops::Kinds::kFloating, next.gradient);
    return next;
  }

  at::Tensor sizes() const {
    std::vector<int64_t> sizes(parameters_.size());
    std::ranges::transform(parameters_, sizes.begin(), &at::Tensor::numel);
    return ops::sent(sizes, at::kCPU);
  }

  Verdict decide(Observations seen, const at::Tensor& scale, bool scaled) {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    history_.fit(std::ssize(names_), scale.device());
    seen.judge(history_, scale);
    const at::Tensor own = seen.record();
    own[kRank].fill_(group_.rank());
    own[kRanks].fill_(group_.size());
    own[kStep].fill_(step_++);
    const at::Tensor flags = at::stack(
        {seen.readings().peak.gt(0).any(), seen.misshapen(), seen.garbled(), seen.has_own_fault()});
    const at::Tensor all = group_.gather(at::cat({own, flags.to(at::kLong)}));

    // After a reduction, one rank's fault is everyone's.
    const at::Tensor gravity = all.select(1, kLevel).add(all.select(1, -1), kNonfinite);
    const at::Tensor record =
        all.index_select(0, gravity.argmax().view({1}))[0].slice(0, 0, kVerdictWords);
    if (scaled) record[kLevel].copy_(history_.excuse_overflow(record[kLevel]));
    record[kTest].masked_fill_(scale.isnan().logical_and(record[kLevel].eq(int64_t{kFault})),
                               int64_t{kScaleTest});
    const at::Tensor anywhere = all.slice(1, kVerdictWords).any(0);
    record[kSequel].copy_(
        history_.advance(seen.readings(), seen.sites(), seen.first_real(),
                         {record[kLevel], anywhere[0], anywhere[1], anywhere[2]}));
    return verdict_of(record, seen.health());
  }

  void deliver(bool wait) {
    const auto act = [&](const at::Tensor& record) {
      const int64_t* words = record.const_data_ptr<int64_t>();
      const int64_t level = words[kLevel];
      if (words[kSequel] == kStop || (level >= kFault && raises()))
        throw FaultError(describe_verdict(record));
      if (level == kWarning || level >= kFault || mode() == "debug")
        ops::report(reporter_, describe_verdict(record, true));
    };
    // Ranks must all stop at the same step, so none acts on a record just because it has arrived.
    wait || group_.size() == 1 ? reports_.deliver(wait, act)
                               : reports_.deliver_all_but(kSharedLag, act);
  }

  ModeChoice choice_;
  Reporter reporter_;
  Group group_;
  std::vector<at::Tensor> parameters_;
  std::vector<std::string> names_;
  std::unordered_map<std::string, int64_t> sites_;
  History history_;
  Observations observations_;
  ops::LateReports reports_;
  int64_t step_ = 0;
  std::recursive_mutex mutex_;  ///< A reporter may call back.
};

Sentinel::Sentinel(const NamedTensors& parameters, const SentinelOptions& options)
    : core_(std::make_shared<Core>(parameters, options)) {}

Verdict Sentinel::check(const NumberOrTensor& loss_scale) {
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& parameter : core_->parameters()) gradients.push_back(parameter.grad());
  return check_gradients(gradients, loss_scale);
}

Verdict Sentinel::check_gradients(const std::vector<at::Tensor>& gradients,
                                  const NumberOrTensor& loss_scale) {
  return core_->check(gradients, loss_scale);
}

void Sentinel::observe(const NamedTensors& gradients, bool replace) {
  core_->observe(gradients, replace);
}

void Sentinel::watch(const std::string& name, const at::Tensor& activation) {
  if (mode() == "off" || !activation.requires_grad()) return;
  activation.register_hook([name, weak = std::weak_ptr(core_)](const at::Tensor& gradient) {
    if (const auto core = weak.lock()) core->observe({{name, gradient}}, false);
  });
}

void Sentinel::join(const Group& group) { core_->join(group); }
void Sentinel::set_step(int64_t step) { core_->set_step(step); }
void Sentinel::flush() { core_->flush(); }
const std::string& Sentinel::mode() const { return core_->mode(); }
StateDict Sentinel::state_dict() const { return core_->state_dict(); }
void Sentinel::load_state_dict(const StateDict& state) { core_->load_state_dict(state); }
void Sentinel::save(torch::serialize::OutputArchive& archive) const {
  write(archive, state_dict());
}
void Sentinel::load(torch::serialize::InputArchive& archive) { load_state_dict(read(archive)); }

}  // namespace rlguard
