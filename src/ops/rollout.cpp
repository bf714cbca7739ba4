#include <ATen/ops/stack.h>
#include <fmt/format.h>

#include <cmath>

#include "ops/operator.h"
#include "ops/rejection_format.h"

namespace rlguard::ops {
namespace {

using Interval = math::CorrectionParams::Interval;

constexpr Range kFinitePositive{0, math::kLargest<float>, true, "finite and greater than 0"};

Job drift_job(const Call& call) {
  const Input log_probs = call.tensor("log_probs", Kinds::kFloating);
  const Input rollout = call.tensor_like("rollout_log_probs", Kinds::kFloating, log_probs);
  return packed(call, {.guard = call.guard(),
                       .float64 = has_float64({log_probs, rollout}),
                       .pooled = true,
                       .mask = call.mask(log_probs),
                       .inputs = {log_probs, rollout},
                       .group = call.group()});
}

math::DriftParams drift_params(const Call& call) {
  return {
      call.number("clamp", {0, 30, true, "greater than 0 and at most 30"}),
      call["veto"].isNone() ? -math::kInfinity : std::log(call.number("veto", kFinitePositive))};
}

void check_interval(const Call& call, std::string_view name, Interval interval) {
  if (interval.low >= 0 && interval.low <= interval.high && interval.low <= math::kLargest<float>)
    return;
  call.refuse(name, "have 0 <= low <= high",
              fmt::format("low {} and high {}", interval.low, interval.high));
}

void read_rules(const Call& call, math::CorrectionParams& params) {
  for (auto& scope : params.rules)
    std::ranges::fill(scope, Interval{-math::kInfinity, math::kInfinity});
  if (call["reject"].isNone()) return;
  const auto names = call["reject"].toListRef();
  const auto bounds = call["reject_bounds"].isNone() ? std::vector<double>()
                                                     : call["reject_bounds"].toDoubleVector();
  if (bounds.size() != 2 * names.size()) {
    call.refuse("reject_bounds", "hold a low and a high for each rule",
                fmt::format("{} numbers", bounds.size()));
  }
  for (size_t i = 0; i < names.size(); ++i) {
    const std::string& name = names[i].toStringRef();
    const size_t found = call.choice_of(
        "reject", name,
        {"token_k1", "token_k2", "token_k3", "seq_sum_k1", "seq_sum_k2", "seq_sum_k3",
         "seq_mean_k1", "seq_mean_k2", "seq_mean_k3", "seq_max_k2", "seq_max_k3"});
    const size_t statistic = name.back() - '1';
    const std::string what = fmt::format("reject['{}']", name);
    Interval given{bounds[2 * i], bounds[2 * i + 1]};
    const bool has_low = given.low != kNoLowBound;
    if (has_low && statistic > 0) call.refuse(what, "be one threshold", "a low and a high");
    if (!has_low && !(given.high >= (statistic == 0 ? 1 : 0))) {
      call.refuse(what, statistic == 0 ? "be at least 1, or a low and a high" : "be at least 0",
                  fmt::format("{}", given.high));
    }
    if (!has_low) given.low = statistic == 0 ? 1 / given.high : 0;
    check_interval(call, what, given);
    if (statistic == 0) given = {std::log(given.low), std::log(given.high)};
    Interval& rule = params.rules[found / math::CorrectionParams::kStatistics][statistic];
    rule = {std::max(rule.low, given.low), std::min(rule.high, given.high)};
    params.rejects = true;
  }
}

math::CorrectionParams correction_params(const Call& call) {
  math::CorrectionParams params{
      drift_params(call), call.choice("level", {"token", "sequence"}) == 1, !call["band"].isNone()};
  if (params.banded) {
    const std::vector<double> band = call["band"].toDoubleVector();
    if (band.size() != 2)
      call.refuse("band", "be a low and a high", fmt::format("{} numbers", band.size()));
    params.limits = params.kept = {band[0], band[1]};
    check_interval(call, "band", params.kept);
  } else {
    const double cap = call.bound("cap", kPositive);
    const bool has_floor = !call["floor"].isNone();
    params.kept = {has_floor ? call.number("floor", kNonNegative) : 0, cap};
    if (params.kept.low > std::min(cap, math::kLargest<float>)) {
      call.refuse("floor", fmt::format("be finite and at most cap ({})", cap),
                  fmt::format("{}", params.kept.low));
    }
    params.limits = {has_floor ? params.kept.low : 1 / cap, cap};
  }
  read_rules(call, params);
  return params;
}

Tensors correction(const Call& call) {
  Job job = drift_job(call);
  const math::CorrectionParams params = correction_params(call);
  const at::Tensor metrics = add_metrics(job, math::CorrectionMetrics::kRowOutputs);
  const at::Tensor health = run<math::CorrectionMetrics>(job, params);

  job.guard.reports = job.guard.raises = job.pooled = false;
  job.group = {};
  job.row_inputs = {call.flag("normalize") ? Input{job.row_outputs[0]} : constant(1)};
  job.row_outputs.clear();
  job.outputs = {per_position(job.data(), compute_dtype(job)), per_position(job.data(), at::kBool)};
  run<math::CorrectionWeights>(job, params);
  return {job.outputs[0], job.outputs[1], metrics, health};
}

Tensors metrics(const Call& call) {
  constexpr int kFused = math::RolloutMetrics::kRowOutputs;
  Job job = drift_job(call);
  const at::Tensor values = add_metrics(job, kFused, 2);
  job.row_kept = per_row(job, at::kLong);
  job.row_used = per_row(job, at::kLong);
  const at::Tensor health = run<math::RolloutMetrics>(job, drift_params(call));
  if (values.is_meta()) return {values, health};

  // The pool never sees a response that is bad throughout, so these two come from the counts.
  const auto put_share = [&](int k, const at::Tensor& part, const at::Tensor& whole) {
    values[k].copy_(part.minimum(whole)).div_(whole.clamp_min(1));
  };
  put_share(kFused, health[kernels::kBad], health[kernels::kKept]);
  const at::Tensor rows =
      job.group
          .gather(at::stack({job.row_used.lt(job.row_kept).sum(), job.row_kept.count_nonzero()}))
          .sum(0);
  put_share(kFused + 1, rows[0], rows[1]);
  return {values, health};
}

}  // namespace

Operators rollout_operators() {
  const std::string inputs = "Tensor log_probs, Tensor rollout_log_probs, Tensor? mask=None, *, ";
  const std::string rest = "float? veto=None, float clamp=20.0, str on_nonfinite='guard'" +
                           offsets_argument() + group_argument();
  return {
      {"rollout_correction",
       inputs +
           "str level='token', float? cap=2.0, float? floor=None, float[]? band=None, bool "
           "normalize=False, "
           "str[]? reject=None, float[]? reject_bounds=None, " +
           rest,
       "(Tensor value, Tensor valid, Tensor metrics, Tensor health)", correction},
      {"rollout_metrics", inputs + rest, "(Tensor metrics, Tensor health)", metrics},
  };
}

}  // namespace rlguard::ops
