#include "rlguard/math/formulas/losses/preference.h"

#include <ATen/ops/cat.h>

#include "generated/losses.h"
#include "runtime/packing.h"

namespace rlguard::ops {
namespace {

using math::PairLoss;
enum PreferenceSaved : uint8_t { kTokenHealth, kPairs, kSlopes };

Job preference_job(const PreferenceLossCall& call) {
  using enum PreferenceLossCall::Kind;
  const Input &log_probs = call.log_probs, &reference = call.ref_log_probs;
  const std::string kind = c10::str("kind '", call.kind.text, "'");
  const bool stands_alone = call.kind.value == kSimpo || call.kind.value == kOrpo;
  if (stands_alone == reference.tensor.defined()) {
    call.refuse("ref_log_probs", (stands_alone ? "be left out for " : "be given for ") + kind,
                stands_alone ? "a tensor" : "none");
  }
  if (call.label_smoothing > 0 && call.kind.value != kDpo && call.kind.value != kSimpo)
    call.refuse("label_smoothing", "go with kind 'dpo' or 'simpo'", kind);
  Job job = packed(call, {.guard = call.guard(),
                          .float64 = has_float64({log_probs, reference}),
                          .mask = call.mask(log_probs),
                          .inputs = {log_probs, reference}});
  const c10::SymDimVector rows = row_sizes(job);
  if (rows.empty() || rows[0].maybe_as_int().value_or(0) % 2 != 0) {
    call.refuse("log_probs", "hold the chosen rows and then as many rejected ones",
                job.offsets.defined() ? c10::str(rows[0], " rows")
                                      : "shape " + shape_text(log_probs.tensor));
  }
  return job;
}

PairLoss::Params pair_params(const PreferenceLossCall& call, const Job& job) {
  const auto kind = static_cast<PairLoss::Kind>(call.kind.value);
  return {kind,
          call.beta,
          call.label_smoothing,
          kind == PairLoss::kSimpo ? call.margin : 0,
          job.guard.policy,
          largest_of(compute_dtype(job))};
}

/// The chosen (0) or rejected (1) half of a value for each row, flat.
at::Tensor side_of(const at::Tensor& rows, int side) {
  return rows.reshape({2, rows.numel() / 2})[side];
}

}  // namespace

Tensors forward(const PreferenceLossCall& call) {
  const Job whole = preference_job(call);
  const at::ScalarType dtype = compute_dtype(whole);
  const at::ScalarType wide = can_widen_sums(whole) ? at::kDouble : dtype;
  // A pair's loss applies the policy, so the sums are always those of the good tokens.
  Job rows = whole;
  rows.whole = &whole;
  if (rows.guard.policy == math::Policy::kPropagate) rows.guard.policy = math::Policy::kSkip;
  rows.row_outputs = {per_row(rows, wide), per_row(rows, wide)};
  rows.row_used = per_row(rows, wide);
  const at::Tensor health = run<math::RowDifference>(rows);

  const at::Tensor slopes = stacked_per_row(whole, 2);
  Job pairs{.guard = {.operation = whole.guard.operation},
            .float64 = wide == at::kDouble,
            .pooled = true};
  for (int k = 0; k < PairLoss::kRowOutputs; ++k)
    pairs.row_outputs.push_back(new_tensor(health, {}, dtype));
  if (!health.is_meta()) {
    for (const int side : {0, 1}) {
      for (const at::Tensor& field : {rows.row_outputs[0], rows.row_outputs[1], rows.row_used})
        pairs.inputs.push_back({side_of(field, side).unsqueeze(1)});
      pairs.saved_plans.append({side_of(slopes[0], side), side_of(slopes[1], side)});
    }
    pairs.row_inputs = {{health[kernels::kBad]}};
    const at::Tensor of_pairs = run<PairLoss>(pairs, pair_params(call, whole));
    health[kernels::kSaturated].copy_(of_pairs[kernels::kSaturated]);
  }
  const auto& out = pairs.row_outputs;
  return {out[0], {}, out[2], out[3], out[4], out[5], health, out[1], slopes};
}

Tensors backward(const PreferenceLossCall& call) {
  Job job = preference_job(call);
  const Tensors gradients{call.gradient_for(0, job.inputs[0]), call.gradient_for(1, job.inputs[1])};
  job.row_inputs = {call.gradient(0), {call.saved(kPairs)}};
  add_row_inputs(job, call.saved(kSlopes));
  skip_screening(job, call.saved(kTokenHealth), 2);
  return run_gradient<math::PreferenceGradient>(job, {}, gradients);
}

Tensors differentiable_backward(const PreferenceLossCall& call, UnitGradients /*unit*/) {
  const Job job = preference_job(call);
  const PairLoss::Params params = pair_params(call, job);
  const Composite batch(job);
  const at::Tensor counts = batch.row_sums(batch.used());
  const bool by_sums = params.kind == PairLoss::kDpo || params.kind == PairLoss::kHinge;
  const at::Tensor shares = by_sums ? counts.clamp_max(1) : counts.clamp_min(1).reciprocal();
  at::Tensor scores = batch.row_sums(batch.input(0).sub(batch.input(1))).mul(shares);
  at::Tensor by_mean = scores.new_ones({});
  if (params.kind == PairLoss::kOrpo) {
    const at::Tensor means = scores.clamp_max(PairLoss::kLikeliest), rest = means.expm1().neg();
    by_mean = rest.reciprocal().mul(scores.le(PairLoss::kLikeliest));
    scores = means.sub(rest.log());
  }

  const at::Tensor lead = side_of(scores, 0).sub(side_of(scores, 1));
  const at::Tensor z = params.kind == PairLoss::kOrpo ? lead : lead.mul(params.beta);
  at::Tensor slope =
      z.neg().add(params.margin).sigmoid().sub(params.label_smoothing).mul(-params.beta);
  if (params.kind == PairLoss::kIpo) slope = lead.sub(0.5 / params.beta).mul(2);
  if (params.kind == PairLoss::kHinge)
    slope = change_in(z).mul(0).sub(z.lt(1).to(z.dtype()), params.beta);

  const at::Tensor live = side_of(counts, 0).minimum(side_of(counts, 1)).gt(0);
  const auto of_rows = [&](const at::Tensor& chosen, const at::Tensor& rejected) {
    return at::cat({chosen.mul(live), rejected.mul(live)}).reshape_as(counts);
  };
  at::Tensor slopes = of_rows(slope, slope.neg()).mul(by_mean);
  if (params.kind == PairLoss::kOrpo)
    slopes = slopes.sub(of_rows(slope.new_ones({}), slope.new_zeros({})));
  const at::Tensor gradient = batch.spread(slopes.mul(shares).div(live.sum().clamp_min(1)))
                                  .mul(batch.read(call.gradient(0)));
  return {gradient, gradient.neg()};
}

}  // namespace rlguard::ops
