#include "rlguard/running_stats.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>

#include "generated/running_stats.h"
#include "monitor/saved_state.h"
#include "ops/running_stats_format.h"

namespace rlguard {

RunningStats::RunningStats(at::IntArrayRef shape, const RunningStatsOptions& options) {
  TORCH_CHECK_VALUE(std::ranges::all_of(shape, [](int64_t size) { return size >= 0; }),
                    "RunningStats: shape must have no negative size, but got ", shape);
  TORCH_CHECK_VALUE(options.dtype == at::kDouble || options.dtype == at::kFloat,
                    "RunningStats: dtype must be float64 or float32, but got ",
                    c10::getDtypeNames(options.dtype).first);
  // The state must stay writable outside inference mode, wherever it was made.
  const c10::InferenceMode ordinary(false);
  const auto on_device = at::TensorOptions().device(options.device);
  count_ = at::zeros(shape, on_device.dtype(at::kLong));
  mean_ = at::zeros(shape, on_device.dtype(options.dtype));
  var_ = at::zeros(shape, on_device.dtype(options.dtype));
}

RunningStats::RunningStats(const RunningStats& other)
    : count_(other.count_.clone()), mean_(other.mean_.clone()), var_(other.var_.clone()) {}

RunningStats& RunningStats::operator=(const RunningStats& other) {
  return *this = RunningStats(other);
}

Health RunningStats::update(const at::Tensor& x, const Mask& mask, const GuardOptions& options) {
  return Health(std::get<0>(
      ops::call_running_stats_update(mean_, var_, count_, x, mask, options.on_nonfinite)));
}

void RunningStats::merge(const RunningStats& other) {
  ops::call_running_stats_merge(mean_, var_, count_, other.mean_, other.var_, other.count_);
}

Guarded RunningStats::normalize(const at::Tensor& x, const Mask& mask,
                                const RunningNormalizeOptions& options) const {
  // Backward needs the state as it is now, and an update may come first.
  const auto now = [&](const at::Tensor& state) {
    return x.defined() && x.requires_grad() ? state.clone() : state;
  };
  const auto [value, valid, health] = ops::call_running_stats_normalize(
      now(mean_), now(var_), now(count_), x, mask, options.eps, options.clip, options.on_nonfinite);
  return {value, valid, Health(health)};
}

RunningStats& RunningStats::to(at::Device device) {
  std::tie(count_, mean_, var_) = std::tuple(count_.to(device), mean_.to(device), var_.to(device));
  return *this;
}

RunningStats::StateDict RunningStats::state_dict() const {
  return {{"version", at::scalar_tensor(ops::kRunningStatsVersion, at::kLong)},
          {"count", count_.clone()},
          {"mean", mean_.clone()},
          {"var", var_.clone()}};
}

void RunningStats::load_state_dict(const StateDict& state) {
  const int64_t version = monitor::version_of("RunningStats", state, {"count", "mean", "var"});
  const auto here = [&](const char* key) { return state.at(key).to(mean_.device()); };
  ops::call_running_stats_load(mean_, var_, count_, here("mean"), here("var"), here("count"),
                               version);
}

void RunningStats::save(torch::serialize::OutputArchive& archive) const {
  monitor::write(archive, state_dict());
}

void RunningStats::load(torch::serialize::InputArchive& archive) {
  load_state_dict(monitor::read(archive));
}

}  // namespace rlguard
