#include "monitor/history.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "runtime/tensor_list.h"

namespace rlguard::monitor {
namespace {

/// The halvings that bring GradScaler's first scale down to 1.
constexpr int64_t kExcusedOverflows = 16;
/// Until a first reward comes, gradients may be mere rounding, or a small bonus's.
constexpr double kNegligiblePeak = 1e-3;
/// About the most that rewards of order 1 give.
constexpr double kOrdinaryPeak = 10;

/// More than one element lies well beyond the usual peak, or the only one does.
at::Tensor has_grown(const Readings& now, const at::Tensor& usual) {
  return at::where(now.nonzero.gt(1), now.runner_up, now.peak).gt(usual.mul(2));
}

/// Bool: just two tensors are chosen, with the sizes of a layer's weight and its bias.
at::Tensor is_one_layer(const at::Tensor& chosen, const at::Tensor& sizes) {
  const at::Tensor other = chosen.logical_not();
  const at::Tensor weight = sizes.masked_fill(other, 0).max();
  const at::Tensor bias = sizes.masked_fill(other, math::kInfinity).min();
  return chosen.sum().eq(2).logical_and(weight.gt(bias)).logical_and(weight.fmod(bias).eq(0));
}

}  // namespace

History::History(const SentinelOptions& options)
    : rule_(Rule::of(options)),
      warmup_(options.warmup.value_or(rule_->usual_warmup())),
      patience_(options.patience),
      memory_(at::zeros({0, rule_->width()}, at::kDouble)),
      seen_(at::zeros({0}, at::kLong)),
      faults_(at::zeros({}, at::kLong)),
      failures_(at::zeros({}, at::kLong)),
      surges_(at::zeros({}, at::kLong)) {
  TORCH_CHECK_VALUE(warmup_ >= 1, "Sentinel: warmup must be at least 1, but got ", warmup_);
  TORCH_CHECK_VALUE(patience_ >= 1, "Sentinel: patience must be at least 1, but got ", patience_);
}

void History::fit(int64_t count, at::Device device) {
  memory_ = ops::sent(memory_.to(ops::widest_dtype(device)), device);
  for (at::Tensor* counts : {&seen_, &faults_, &failures_, &surges_})
    *counts = ops::sent(*counts, device);
  if (const int64_t more = count - seen_.size(0); more > 0) {
    memory_ = at::cat({memory_, memory_.new_zeros({more, rule_->width()})});
    seen_ = at::cat({seen_, seen_.new_zeros({more})});
  }
}

at::Tensor History::first_real(const Readings& now, const at::Tensor& sites) const {
  const at::Tensor usual = rule_->usual_peak(memory_, seen_).index_select(0, sites);
  const at::Tensor negligible =
      usual.gt(0).logical_and(usual.lt(kNegligiblePeak)).logical_and(now.peak.gt(0));
  const at::Tensor grown = negligible.logical_and(has_grown(now, usual));
  // A reward reaches most tensors, and a flip one.
  const at::Tensor from_nothing = negligible.logical_and(grown.sum().mul(2).ge(negligible.sum()))
                                      .logical_and(now.peak.gt(usual.mul(8)))
                                      .logical_and(now.peak.le(kHugePeak));
  // An entropy bonus alone may give more than that, so there the evidence must be stronger.
  const at::Tensor known = seen_.index_select(0, sites).ge(warmup_).logical_and(now.peak.gt(0));
  const auto count_sites = [&](const at::Tensor& chosen) {
    return largest_by_site(chosen.unsqueeze(1).to(usual.scalar_type()), sites).sum();
  };
  const at::Tensor risen = count_sites(known.logical_and(has_grown(now, usual.mul(2))));
  const at::Tensor together = risen.ge(2).logical_and(risen.mul(2).ge(count_sites(known)));
  return from_nothing.logical_or(known.logical_and(together)
                                     .logical_and(now.peak.gt(usual.mul(2)))
                                     .logical_and(now.peak.le(kOrdinaryPeak)));
}

at::Tensor History::largest_by_site(const at::Tensor& rows, const at::Tensor& sites) const {
  return rows.new_zeros({seen_.size(0), rows.size(1)})
      .scatter_reduce_(0, sites.unsqueeze(1).expand_as(rows), rows, "amax");
}

Readings History::without_copies(const Readings& now, const at::Tensor& sites,
                                 const at::Tensor& is_repeat) const {
  const at::Tensor each = rule_->features(now);
  const at::Tensor earlier =
      largest_by_site(each.masked_fill(is_repeat.unsqueeze(1), 0), sites).index_select(0, sites);
  // The slack is for the rounding of a clip in half precision.
  const at::Tensor is_copy = each.le(earlier.mul(1.05)).all(1).logical_and(is_repeat);
  const auto cleared = [&](const at::Tensor& x) { return x.masked_fill(is_copy, 0); };
  return {cleared(now.peak), cleared(now.runner_up), cleared(now.norm), cleared(now.nonzero),
          now.size};
}

Assessment History::assess(const Readings& now, const at::Tensor& sites,
                           const at::Tensor& is_first_real) const {
  const at::Tensor seen = seen_.index_select(0, sites), memory = memory_.index_select(0, sites);
  const at::Tensor idle = now.peak.eq(0);
  const at::Tensor early = seen.lt(warmup_).logical_or(idle).logical_or(is_first_real);
  std::vector<at::Tensor> results;
  at::Tensor misshapen = idle.new_zeros({}), fails_shape = misshapen, beyond_bounds = misshapen;
  for (const Trial& trial : rule_->trials(now, memory, seen)) {
    const auto [warning, fault] = trial.levels;
    const at::Tensor reach = trial.reach.masked_fill(trial.waits ? early : idle, math::kInfinity);
    // NaN, which a bad loss scale makes, fails.
    const at::Tensor distance =
        trial.value.sub(trial.centre).abs().div(reach).nan_to_num(math::kInfinity);
    const at::Tensor faulty = distance.gt(fault);
    if (trial.test != kPeakTest) misshapen = misshapen.logical_or(faulty);
    if (trial.test == kGapTest || trial.test == kCrestTest)
      fails_shape = fails_shape.logical_or(faulty);
    if (!trial.waits) beyond_bounds = beyond_bounds.logical_or(faulty);
    const at::Tensor span = at::where(faulty, reach.mul(fault), reach.mul(warning));
    results.push_back(at::stack(
        {at::where(faulty, int64_t{kFault}, distance.gt(warning).to(distance.scalar_type())),
         at::full_like(distance, int64_t{trial.test}), distance.div(fault), trial.centre.sub(span),
         trial.centre.add(span)}));
  }
  const at::Tensor all = at::stack(results);
  const at::Tensor gravity = all.select(1, 0).add(all.select(1, 2).atan().div(2));
  const at::Tensor worst = all.gather(0, gravity.argmax(0).expand({1, all.size(1), -1}))[0];

  // A change in training moves many elements, and to sizes that gradients have.
  const at::Tensor usual = rule_->usual_peak(memory, seen), at_fault = worst[0].eq(int64_t{kFault});
  const at::Tensor grown = at::where(at_fault, has_grown(now, usual),
                                     has_grown(now, usual.mul(2)).logical_and(seen.ge(warmup_)));
  const at::Tensor lone = now.peak.gt(usual).logical_and(grown.any().logical_not());
  // If it moves only a few, as a first reward does in the last layer, the backward pass spreads it
  // to a whole tensor elsewhere, or at least to the same layer's bias.
  const at::Tensor concentrated = rule_->is_concentrated(now, memory);
  const at::Tensor spikes = concentrated.logical_and(now.peak.gt(usual.mul(2)));
  const at::Tensor spread =
      grown.logical_and(concentrated.logical_not()).logical_and(now.nonzero.gt(kFewElements));
  const at::Tensor few =
      spikes.logical_and(spread.any().logical_or(is_one_layer(spikes, now.size)).logical_not());
  const at::Tensor huge = now.peak.gt(usual.mul(8).clamp_min(kHugePeak)).logical_and(fails_shape);
  const at::Tensor garbled = at_fault.logical_and(lone.logical_or(few)
                                                      .logical_or(huge)
                                                      .logical_or(beyond_bounds)
                                                      .logical_or(now.peak.gt(absurd_peak(usual))));
  return {worst[0].to(at::kLong),
          worst[1].to(at::kLong),
          worst[2],
          worst[3],
          worst[4],
          misshapen,
          garbled};
}

at::Tensor History::excuse_overflow(const at::Tensor& level) const {
  return level.masked_fill(
      level.eq(int64_t{kNonfinite}).logical_and(failures_.lt(kExcusedOverflows)),
      int64_t{kOverflow});
}

at::Tensor History::advance(const Readings& now, const at::Tensor& sites,
                            const at::Tensor& is_first_real, const Outcome& outcome) {
  const at::Tensor& level = outcome.level;
  const at::Tensor passes = level.le(int64_t{kWarning}), faulty = level.eq(int64_t{kFault});
  const at::Tensor garbled = faulty.logical_and(outcome.garbled);
  const at::Tensor nonfinite =
      level.eq(int64_t{kOverflow}).logical_or(level.eq(int64_t{kNonfinite}));
  // With sparse rewards the real gradients never make a streak, since tiny ones come between them.
  surges_ = surges_.add(faulty.logical_xor(garbled).logical_and(outcome.misshapen.logical_not()));
  const at::Tensor recurs = surges_.ge(patience_);

  const at::Tensor each = rule_->features(now);
  const at::Tensor harmless =
      rule_->is_harmless(now, memory_.index_select(0, sites), seen_.index_select(0, sites))
          .logical_and(faulty);
  const at::Tensor usable = now.peak.gt(0)
                                .logical_and(each.isfinite().all(1))
                                .logical_and(passes.logical_or(recurs).logical_or(harmless));
  // A tensor that was observed twice counts once, with its larger features.
  const auto by_site = [&](const at::Tensor& rows) { return largest_by_site(rows, sites); };
  // The warm-up begins again with a tensor's first real gradient.
  const at::Tensor wakes =
      by_site(is_first_real.logical_and(passes).unsqueeze(1).to(each.scalar_type())).gt(0);
  memory_ = memory_.masked_fill(wakes, 0);
  seen_ = seen_.masked_fill(wakes.squeeze(1), 0);
  const at::Tensor enters = by_site(usable.unsqueeze(1).to(each.scalar_type())).gt(0);
  const at::Tensor features = by_site(at::where(usable.unsqueeze(1), each, 0));

  // A step with no gradient, or a nonfinite one, says nothing of whether a change has lasted.
  faults_ = faults_.add(faulty.logical_xor(garbled))
                .masked_fill(passes.logical_and(outcome.has_gradient), 0);
  const at::Tensor fails = garbled.logical_or(nonfinite);
  failures_ = at::where(fails, failures_.add(1), failures_.masked_fill(outcome.has_gradient, 0));
  // Even where no scale is given, a GradScaler may be searching for one.
  const at::Tensor stops =
      failures_.ge(nonfinite.mul(kExcusedOverflows).add(patience_)).logical_and(fails);
  const at::Tensor restarts = faults_.ge(patience_);
  const at::Tensor is_new = restarts.logical_or(recurs);
  faults_ = faults_.masked_fill(is_new, 0);
  surges_ = surges_.masked_fill(is_new, 0);
  memory_ = at::where(enters, rule_->remember(features, memory_, seen_), memory_)
                .masked_fill(restarts, 0);
  seen_ = seen_.add(enters.squeeze(1)).masked_fill(restarts, 0);
  return is_new.to(at::kLong).masked_fill(stops, int64_t{kStop});
}

void History::save(StateDict& state, int64_t count) {
  fit(count, seen_.device());
  state["rule"] = tensor_of({rule_->identity()});
  state["memory"] = memory_.cpu().to(at::kDouble);
  state["seen"] = seen_;
  state["streaks"] = at::stack({faults_, failures_, surges_});
}

void History::load(const SealedState& state, int64_t count) {
  const std::vector<std::string> rule = state.texts("rule");
  TORCH_CHECK_VALUE(rule == std::vector{rule_->identity()},
                    "Sentinel: state must be that of the rule ", rule_->identity(), ", but got ",
                    c10::Join(" ", rule));
  const at::Tensor memory = state.tensor("memory", at::kDouble, {count, rule_->width()});
  const at::Tensor seen = state.tensor("seen", at::kLong, {count});
  const at::Tensor streaks = state.tensor("streaks", at::kLong, {3});
  std::tie(memory_, seen_, faults_, failures_, surges_) =
      std::tuple(memory, seen, streaks[0], streaks[1], streaks[2]);
}

}  // namespace rlguard::monitor
