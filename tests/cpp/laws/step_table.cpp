#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>

#include "backends/common/health_record.h"
#include "laws/step_references.h"
#include "laws/table.h"
#include "rlguard/screen.h"

namespace rlguard::test {
namespace {

using enum Argument::Extent;
using reference::ScanInputs;

Result result_of_loss(Loss out) {
  out.metrics["value"] = out.value;
  return {out.metrics, out.valid, out.health};
}

// Without `weights`, there are none.
struct PolicyInputs {
  Argument::Extent advantages = kFull;
  std::optional<Argument::Extent> weights = std::nullopt;
  bool on_policy = false;
};

Operation policy_row(std::string variant, PolicyLossOptions options,
                     const PolicyInputs& inputs = {}) {
  const bool geometric = options.kind == "gmpo" || options.kind == "vespo";
  const bool linear =
      std::set<std::string>{"cispo", "reinforce", "dppo_tv", "dppo_kl", "vespo"}.contains(
          options.kind);
  std::vector<Argument> arguments = {log_probs("log_probs", true)};
  if (!inputs.on_policy) arguments.push_back(log_probs("old_log_probs", false));
  arguments.push_back(
      {.name = "advantages", .extent = inputs.advantages, .may_be_integer = true, .spread = 2});
  if (inputs.weights) {
    arguments.push_back({.name = "weights",
                         .extent = *inputs.weights,
                         .may_be_integer = true,
                         .mean = geometric ? 0.5 : 2,
                         .spread = 0.4,
                         .domain = geometric ? Argument::kNotNegative : Argument::kAnySign});
    options.weights.emplace();
  }
  const auto run = [=](const Call& c) {
    PolicyLossOptions chosen = for_call(options, c);
    if (inputs.weights) chosen.weights = c.data.back();
    return result_of_loss(inputs.on_policy
                              ? policy_loss(c.data[0], std::nullopt, c.data[1], c.mask, chosen)
                              : policy_loss(c.data[0], c.data[1], c.data[2], c.mask, chosen));
  };
  return {
      .name = "policy_loss",
      .variant = std::move(variant),
      .arguments = arguments,
      .run = run,
      .reference =
          [=](const Problem& p) { return reference::policy_loss(p, options, inputs.on_policy); },
      .reach = geometric || options.kind == "gspo" ? Reach::kRow : Reach::kNoOther,
      .stay_zero =
          options.denominator.number() ? std::set<std::string>{"value"} : std::set<std::string>{},
      .behavior = "old_log_probs",
      .second_derivative = linear ? SecondDerivative::kZero : SecondDerivative::kSome,
      .takes_offsets = true,
      .returns_valid = options.reduction == "none"};
}

Operation kl_row(std::string variant, const KlOptions& options) {
  const auto run = [=](const Call& c) {
    return result_of_loss(kl_estimate(c.data[0], c.data[1], c.mask, for_call(options, c)));
  };
  return {.name = "kl_estimate",
          .variant = std::move(variant),
          .arguments = {log_probs("log_probs", true), log_probs("ref_log_probs", true)},
          .run = run,
          .reference = [=](const Problem& p) { return reference::kl_estimate(p, options); },
          .second_derivative = SecondDerivative::kSome,
          .takes_offsets = true,
          .returns_valid = options.reduction == "none"};
}

// On a grid, so that some lie on the clip's bound and some errors tie.
Argument state_values(std::string name, Argument::Extent extent = kFull) {
  return {.name = std::move(name),
          .extent = extent,
          .may_be_integer = true,
          .mean = 0.5,
          .step = 1.0 / 64};
}

Operation value_row(std::string variant, const ValueLossOptions& options) {
  std::vector<Argument> arguments = {state_values("values"), state_values("old_values"),
                                     state_values("returns")};
  arguments[0].differentiable = true;
  arguments[0].may_be_integer = arguments[1].may_be_integer = false;
  const auto run = [=](const Call& c) {
    return result_of_loss(
        value_loss(c.data[0], c.data[1], c.data[2], c.mask, for_call(options, c)));
  };
  return {.name = "value_loss",
          .variant = std::move(variant),
          .arguments = arguments,
          .run = run,
          .reference = [=](const Problem& p) { return reference::value_loss(p, options); },
          .second_derivative = SecondDerivative::kSome,
          .takes_offsets = true,
          .returns_valid = options.reduction == "none"};
}

Operation aggregate_row(std::string variant, const AggregateOptions& options) {
  const auto run = [=](const Call& c) {
    return result_of_loss(aggregate(c.data[0], c.mask, for_call(options, c)));
  };
  return {.name = "aggregate",
          .variant = std::move(variant),
          .arguments = {numbers("x")},
          .run = run,
          .reference = [=](const Problem& p) { return reference::aggregate(p, options); },
          .second_derivative = SecondDerivative::kZero,
          .takes_offsets = true,
          .returns_valid = options.reduction == "none"};
}

// An odd batch gets a last row that is masked out.
Operation preference_row(std::string variant, const PreferenceLossOptions& options) {
  std::vector<Argument> arguments = {log_probs("log_probs", true)};
  if (options.kind != "simpo" && options.kind != "orpo")
    arguments.push_back(log_probs("ref_log_probs", true));
  const auto run = [=](Call c) {
    const Shape shape = c.shape();
    const auto extend = [](at::Tensor& x) { x = at::cat({x, at::zeros_like(x.slice(0, 0, 1))}); };
    if (shape[0] % 2 == 1) {
      const bool has_mask = c.mask && c.mask->defined();
      c.mask = has_mask ? c.mask->expand(shape) : c.data[0].new_ones(shape, at::kBool);
      extend(*c.mask);
      std::ranges::for_each(c.data, extend);
    }
    const Loss out = preference_loss(c.data[0], c.data.size() > 1 ? c.data[1] : at::Tensor(),
                                     c.mask, for_call(options, c));
    const at::Tensor health = out.health.tensor().clone();
    const int64_t added_rows = c10::multiply_integers(shape.begin() + 1, shape.end() - 1);
    if (shape[0] % 2 == 1) health[kernels::kEmptyRows].sub_(added_rows);
    return result_of_loss({out.value, out.valid, out.metrics, Health(health)});
  };
  const auto formula = [=](const Problem& p) {
    const int64_t inner_rows = c10::multiply_integers(p.shape.begin() + 1, p.shape.end() - 1);
    return reference::preference_loss(p, options, inner_rows * ((p.shape[0] + 1) / 2));
  };
  return {.name = "preference_loss",
          .variant = std::move(variant),
          .arguments = arguments,
          .run = run,
          .reference = formula,
          .second_derivative = SecondDerivative::kSome,
          .returns_valid = false,
          .least_rank = 2};
}

Operation screen_row(std::string variant, const std::vector<Argument::Extent>& extents) {
  std::vector<Argument> arguments;
  for (const Argument::Extent extent : extents) {
    arguments.push_back(numbers(c10::str("tensors[", arguments.size(), "]"), false));
    arguments.back().extent = extent;
  }
  const auto run = [](const Call& c) -> Result {
    const Screened out = screen(c.data, c.mask, for_call(ScreenOptions{}, c));
    return {{}, out.valid, out.health};
  };
  return {.name = "screen",
          .variant = std::move(variant),
          .arguments = arguments,
          .run = run,
          .reference = [](const Problem&) { return Answer{}; },
          .takes_offsets = true};
}

std::optional<at::Tensor> flags(const Call& call, int64_t every) {
  if (every == 0) return std::nullopt;
  const at::Tensor& data = call.data[0];
  const at::Tensor indices =
      call.offsets ? call.padded_indices : at::arange(data.numel(), at::kLong);
  return indices.remainder(every).eq(0).view(data.sizes()).to(data.device());
}

Advantages run_scan(const Call& c, VtraceOptions o, const ScanInputs& inputs) {
  o.done = flags(c, inputs.flags.done_every);
  o.terminated = flags(c, inputs.flags.terminated_every);
  if (inputs.next_values) o.next_values = c.data.back();
  if (inputs.bootstrap) o.bootstrap = c.data.back();
  if (inputs.retrace) {
    return retrace(
        c.data[0], c.data[1], c.data[2], c.data[3], c.data[4], c.mask,
        {o.gamma, o.lam, o.done, o.terminated, o.dim, o.clamp, o.on_nonfinite, o.offsets});
  }
  if (inputs.log_probs) return vtrace(c.data[0], c.data[1], c.data[2], c.data[3], c.mask, o);
  if (inputs.values) {
    return gae(c.data[0], c.data[1], c.mask,
               {o.gamma, o.lam, o.done, o.terminated, o.next_values, o.bootstrap, o.dim,
                o.on_nonfinite, o.offsets, inputs.steps});
  }
  return discounted_returns(c.data[0], c.mask,
                            {o.gamma, o.done, o.bootstrap, o.dim, o.on_nonfinite, o.offsets});
}

// The inputs choose among the three recursions, whose options are all among V-trace's.
Operation scan_row(std::string variant, const VtraceOptions& options, const ScanInputs& inputs) {
  std::vector<Argument> arguments = {numbers("rewards", false)};
  if (inputs.values) arguments.push_back(state_values(inputs.retrace ? "q_values" : "values"));
  if (inputs.log_probs) {
    arguments.insert(arguments.end(),
                     {log_probs("log_probs", false), log_probs("behavior_log_probs", false)});
  }
  if (inputs.next_values) arguments.push_back(state_values("next_values"));
  if (inputs.bootstrap)
    arguments.push_back(state_values("bootstrap", options.dim == 0 ? kPerColumn : kPerRow));
  const auto run = [=](const Call& c) -> Result {
    const Advantages out = run_scan(c, for_call(options, c), inputs);
    return {{{"value", out.value}, {"returns", out.returns}}, out.valid, out.health};
  };
  return {.name = inputs.retrace     ? "retrace"
                  : inputs.log_probs ? "vtrace"
                  : inputs.values    ? "gae"
                                     : "discounted_returns",
          .variant = std::move(variant),
          .arguments = arguments,
          .run = run,
          .reference = [=](const Problem& p) { return reference::scan(p, options, inputs); },
          .rows = along(options.dim),
          .reach = Reach::kEarlierInRow,
          .behavior = "behavior_log_probs",
          .flags = inputs.flags,
          .takes_offsets = options.dim != 0};
}

std::vector<Argument> rollout_arguments() {
  return {log_probs("log_probs", false), log_probs("rollout_log_probs", false)};
}

Operation correction_row(std::string variant, const RolloutCorrectionOptions& options) {
  const auto run = [=](const Call& c) -> Result {
    RolloutCorrection out = rollout_correction(c.data[0], c.data[1], c.mask, for_call(options, c));
    out.metrics["value"] = out.value;
    return {out.metrics, out.valid, out.health};
  };
  const Reach unnormalized = options.level == "sequence" ? Reach::kRow : Reach::kNoOther;
  return {.name = "rollout_correction",
          .variant = std::move(variant),
          .arguments = rollout_arguments(),
          .run = run,
          .reference = [=](const Problem& p) { return reference::rollout_correction(p, options); },
          .reach = options.normalize ? Reach::kScope : unnormalized,
          .behavior = "rollout_log_probs",
          .takes_offsets = true};
}

Operation metrics_row(std::string variant, const RolloutMetricsOptions& options) {
  const auto run = [=](const Call& c) -> Result {
    const RolloutMetrics out = rollout_metrics(c.data[0], c.data[1], c.mask, for_call(options, c));
    return {out.metrics, {}, out.health};
  };
  return {.name = "rollout_metrics",
          .variant = std::move(variant),
          .arguments = rollout_arguments(),
          .run = run,
          .reference = [=](const Problem& p) { return reference::rollout_metrics(p, options); },
          .stay_zero = {"training/rollout_probs_diff_valid"},
          .behavior = "rollout_log_probs",
          .takes_offsets = true,
          .returns_valid = false};
}

std::vector<Operation> loss_variations() {
  return {
      policy_row("gspo_clamped", {.kind = "gspo", .reduction = "token_mean", .clamp = 0.06}),
      policy_row("gspo_on_policy", {.kind = "gspo", .reduction = "sum"}, {.on_policy = true}),
      policy_row("cispo_none", {.kind = "cispo", .clip_low = 1, .reduction = "none"}, {kPerRow}),
      policy_row(
          "sapo_none",
          {.kind = "sapo", .reduction = "none", .clamp = 0.75, .tau_pos = 0.01, .tau_neg = 3},
          {kFull, kFull}),
      policy_row("gmpo_none", {.kind = "gmpo", .reduction = "none"}, {kPerRow}),
      policy_row("gmpo_clamped", {.kind = "gmpo", .reduction = "seq_mean_token_sum", .clamp = 0.06},
                 {kFull, kColumn}),
      policy_row("gmpo_on_policy", {.kind = "gmpo"}, {.on_policy = true}),
      policy_row("reinforce_on_policy", {.kind = "reinforce"}, {kScalar, kFull, true}),
      policy_row("dppo_tv",
                 {.kind = "dppo_tv", .clip_low = 0.03, .clip_high = 0.05, .dual_clip = 1.5},
                 {kPerRow, kFull}),
      policy_row("dro", {.kind = "dro", .reduction = "none", .beta = 0.3}, {kFull, kFull}),
      policy_row("kl_cov", {.kind = "kl_cov", .beta = 0.7, .cov_share = 1}, {kFull, kPerRow}),
      policy_row("vespo", {.kind = "vespo", .clamp = 0.01}, {kPerRow}),
      policy_row("vespo_none", {.kind = "vespo", .reduction = "none"}, {kFull, kFull}),
      preference_row("smoothed", {.beta = 2, .label_smoothing = 0.1}),
      preference_row("ipo", {.kind = "ipo"}),
      preference_row("hinge", {.kind = "hinge", .beta = 0.5}),
      preference_row("simpo", {.kind = "simpo", .beta = 2.5}),
      preference_row("orpo", {.kind = "orpo"}),
      value_row("huber", {.huber = 0.75}),
      kl_row("k1", {.kind = "k1", .reduction = "none"}),
      kl_row("kl_capped", {.kind = "kl", .cap = 0.5, .straight_through = true}),
      kl_row("abs", {.kind = "abs", .cap = 0.5, .reduction = "sum"}),
      kl_row("mse", {.kind = "mse", .cap = 0.125, .reduction = "seq_mean_token_sum"}),
      kl_row("low_var_kl", {.kind = "low_var_kl", .cap = 0.3, .reduction = "none", .clamp = 0.75}),
      value_row("unclipped", {.clip = std::nullopt, .reduction = "seq_mean_token_mean"}),
      value_row("none", {.clip = 0.25, .reduction = "none"}),
      aggregate_row("default", {}),
      aggregate_row("none", {.reduction = "none"}),
  };
}

std::vector<Operation> other_variations() {
  return {
      screen_row("one", {kFull}),
      screen_row("eight", {kFull, kFull, kColumn, kFull, kScalar, kFull, kPerRow, kFull}),
      scan_row("done", {.gamma = 0.9},
               {.values = true, .bootstrap = true, .flags = {.done_every = 7}}),
      scan_row("time_limits", {.gamma = 0.9, .lam = 0.8},
               {.values = true,
                .next_values = true,
                .flags = {.done_every = 5, .terminated_every = 15}}),
      scan_row("terminated", {.lam = 0}, {.values = true, .flags = {.terminated_every = 7}}),
      scan_row("time_major", {.gamma = 0.9, .dim = 0},
               {.bootstrap = true, .flags = {.done_every = 11}}),
      scan_row("default", {}, {.values = true, .log_probs = true}),
      scan_row("time_major", {.gamma = 0.9, .dim = 0, .clamp = 0.75},
               {.values = true, .log_probs = true, .bootstrap = true, .flags = {.done_every = 11}}),
      correction_row("default", {}),
      correction_row("uncapped", {.cap = std::nullopt, .clamp = 0.75}),
      correction_row("token_band", {.band = {{0.6, 1.7}}, .normalize = true}),
      correction_row("sequence_band", {.level = "sequence", .band = {{0.1, 9}}, .veto = 0.25}),
      correction_row("sequence_floor",
                     {.level = "sequence", .cap = 5, .floor = 0.3, .normalize = true, .clamp = 3}),
      correction_row("several_rules", {.reject = {{"token_k1", 3, 0.4},
                                                  {"seq_max_k3", 1.5},
                                                  {"seq_mean_k2", 0.19},
                                                  {"seq_sum_k1", 50}},
                                       .clamp = 1.5}),
      metrics_row("clamped", {.clamp = 0.75}),
      scan_row("td", {.gamma = 0.9}, {.values = true, .bootstrap = true, .steps = 1}),
      scan_row("three_steps", {.gamma = 0.9, .lam = 0.8, .dim = 0},
               {.values = true,
                .next_values = true,
                .flags = {.done_every = 7, .terminated_every = 21},
                .steps = 3}),
      scan_row("four_steps", {.gamma = 0.99}, {.values = true, .steps = 4}),
      scan_row("steps_of_a_whole_pass", {.gamma = 0.99}, {.values = true, .steps = 16}),
      scan_row("steps_of_three_passes", {.gamma = 0.99, .lam = 0.95},
               {.values = true, .bootstrap = true, .flags = {.done_every = 50}, .steps = 35}),
  };
}

}  // namespace

std::vector<Operation> step_rows() {
  return {
      policy_row("default", {}),
      policy_row("row_means",
                 {.clip_high = 0.28, .dual_clip = 2, .reduction = "seq_mean_token_mean"},
                 {kPerRow, kFull}),
      policy_row("row_sums", {.reduction = "seq_mean_token_sum", .denominator = 12.5}, {kColumn}),
      policy_row("sum", {.clip_low = 0.1, .reduction = "sum", .clamp = 0.75}, {kScalar, kPerRow}),
      policy_row("none", {.dual_clip = 2, .reduction = "none"}, {kFull, kColumn}),
      policy_row("on_policy", {}, {.advantages = kPerRow, .on_policy = true}),
      policy_row("gspo", {.kind = "gspo", .clip_low = 0.05, .clip_high = 0.07}, {kPerRow}),
      policy_row("gspo_none",
                 {.kind = "gspo", .clip_low = 0.05, .dual_clip = 1.1, .reduction = "none"},
                 {kFull, kFull}),
      policy_row("cispo", {.kind = "cispo", .clip_high = 0.28}, {kFull, kPerRow}),
      policy_row("sapo", {.kind = "sapo"}),
      policy_row("gmpo", {.kind = "gmpo", .clip_low = 0.3, .clip_high = 0.4}, {kFull, kFull}),
      policy_row("dppo_kl", {.kind = "dppo_kl", .clip_low = 0.01, .clip_high = 0.02}),
      policy_row("reinforce", {.kind = "reinforce", .clamp = 0.75}, {kColumn}),

      kl_row("default", {}),
      kl_row("straight_through", {.kind = "k3+", .cap = 10, .reduction = "none"}),
      kl_row("k2", {.kind = "k2", .reduction = "seq_mean_token_mean"}),
      value_row("default", {}),
      preference_row("dpo", {}),
      aggregate_row("row_means", {.reduction = "seq_mean_token_mean"}),
      screen_row("three", {kFull, kFull, kPerRow}),

      scan_row("plain", {.gamma = 0.99, .lam = 0.95}, {.values = true}),
      scan_row(
          "episodes", {.gamma = 0.9, .lam = 0.8, .dim = 0},
          {.values = true, .bootstrap = true, .flags = {.done_every = 33, .terminated_every = 11}}),
      scan_row("default", {}, {}),
      scan_row("episodes",
               {.gamma = 0.9, .lam = 0.95, .rho_bar = 1.5, .c_bar = 0.9, .rho_pg_bar = 2},
               {.values = true,
                .log_probs = true,
                .next_values = true,
                .flags = {.done_every = 13, .terminated_every = 39}}),
      scan_row("episodes", {.gamma = 0.9, .lam = 0.95},
               {.values = true,
                .log_probs = true,
                .next_values = true,
                .flags = {.done_every = 13, .terminated_every = 39},
                .retrace = true}),

      correction_row("token", {.floor = 0.4,
                               .normalize = true,
                               .reject = {{"token_k3", 0.5}, {"seq_mean_k1", 1.1}},
                               .veto = 0.2}),
      correction_row("sequence", {.level = "sequence"}),
      metrics_row("veto", {.veto = 0.25}),
  };
}

const std::vector<Operation>& variations() {
  static const std::vector<Operation> table = [] {
    std::vector<Operation> rows = loss_variations();
    std::ranges::move(other_variations(), std::back_inserter(rows));
    std::ranges::move(core_variations(), std::back_inserter(rows));
    std::ranges::move(density_variations(), std::back_inserter(rows));
    std::ranges::move(vocabulary_variations(), std::back_inserter(rows));
    return rows;
  }();
  return table;
}

}  // namespace rlguard::test
