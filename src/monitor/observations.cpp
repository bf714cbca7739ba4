#include "monitor/observations.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include "runtime/health.h"

namespace rlguard::monitor {

using ops::Magnitudes;

void Observations::add(const std::vector<Sighting>& sightings) {
  if (sightings.empty()) return;
  std::vector<at::Tensor> gradients(sightings.size());
  std::ranges::transform(sightings, gradients.begin(), &Sighting::gradient);
  const Magnitudes found = ops::scan_norms(gradients);
  sizes_.push_back(found.sizes);
  counts_.push_back(found.counts);
  for (const Sighting& sighting : sightings) {
    labels_.push_back(ops::label_of("Sentinel", sighting.name, sighting.gradient, false));
    sites_.push_back(sighting.site);
    lengths_.push_back(sighting.gradient.numel());
    roles_.push_back(sighting.role);
    present_.resize(std::max(std::ssize(present_), sighting.site + 1));
    present_[sighting.site] = true;
    if (sighting.role != kRepeat) elements_ += sighting.gradient.numel();
  }
  if (sites_.size() > room_ && sightings[0].role != kRepeat) thin_out();
}

void Observations::discard(int64_t site) {
  if (!has(site)) return;
  present_[site] = false;
  for (size_t k = 0; k < sites_.size(); ++k) {
    if (sites_[k] == site && std::exchange(roles_[k], kDiscarded) != kDiscarded)
      elements_ -= lengths_[k];
  }
}

void Observations::thin_out() {
  std::map<std::string, int64_t> numbers;
  std::vector<int64_t> kinds;
  Observations thinned;
  for (size_t k = 0; k < sites_.size(); ++k) {
    const std::string key = std::to_string(sites_[k]).append(
        reinterpret_cast<const char*>(&labels_[k]), sizeof labels_[k]);
    const auto [entry, is_new] = numbers.emplace(key, numbers.size());
    kinds.push_back(entry->second);
    thinned.roles_.resize(numbers.size());
    thinned.roles_[entry->second] = roles_[k];
    if (!is_new) continue;
    thinned.labels_.push_back(labels_[k]);
    thinned.sites_.push_back(sites_[k]);
    thinned.lengths_.push_back(lengths_[k]);
  }
  const Magnitudes all = joined(sizes_[0].options());
  const at::Tensor gravity =
      all.sizes[Magnitudes::kPeak].abs().masked_fill(all.bad().gt(0), math::kInfinity);
  const at::Tensor ids = ops::sent(kinds, gravity.device());
  const auto by_kind = [&](const at::Tensor& x, const char* reduction) {
    return x.new_zeros({std::ssize(numbers)}).scatter_reduce_(0, ids, x, reduction, false);
  };
  const at::Tensor lesser = gravity.lt(by_kind(gravity, "amax").index_select(0, ids));
  const at::Tensor chosen =
      by_kind(at::arange(ids.numel(), ids.options()).masked_fill(lesser, INT64_MAX), "amin");
  thinned.sizes_ = {all.sizes.index_select(1, chosen)};
  thinned.counts_ = {all.counts.index_select(1, chosen)};
  thinned.present_ = std::move(present_);
  thinned.elements_ = elements_;
  thinned.room_ += 2 * numbers.size();
  *this = std::move(thinned);
}

Magnitudes Observations::joined(const at::TensorOptions& options) {
  for (at::Tensor& sizes : sizes_) sizes = sizes.to(options);
  for (at::Tensor& counts : counts_) counts = counts.to(options.device());
  Magnitudes all{at::cat(sizes_, 1), at::cat(counts_, 1)};
  device_roles_ = ops::sent(roles_, options.device());
  if (std::ranges::count(roles_, kDiscarded) == 0) return all;
  const at::Tensor discarded = device_roles_.eq(int64_t{kDiscarded});
  return {all.sizes.masked_fill(discarded, 0), all.counts.masked_fill(discarded, 0)};
}

void Observations::judge(const History& history, const at::Tensor& loss_scale) {
  found_ = joined(loss_scale.options());
  found_.sizes.slice(0, Magnitudes::kPeak, Magnitudes::kRunnerUp + 1).div_(loss_scale);
  readings_ = {found_.sizes[Magnitudes::kPeak].abs(), found_.sizes[Magnitudes::kRunnerUp],
               found_.norm(), found_.counts[Magnitudes::kNonzero].to(loss_scale.scalar_type()),
               ops::sent(lengths_, loss_scale.device()).to(loss_scale.scalar_type())};
  device_sites_ = ops::sent(sites_, loss_scale.device());
  const at::Tensor is_repeat = device_roles_.eq(int64_t{kRepeat});
  if (roles_.back() == kRepeat) {
    readings_ = history.without_copies(readings_, device_sites_, is_repeat);
    // A clip or a reduction spreads a NaN, which is to be counted once.
    const at::Tensor is_known = found_.bad().masked_fill(is_repeat, 0).any();
    found_.faults().masked_fill_(is_repeat.logical_and(is_known), 0);
  }
  first_real_ = history.first_real(readings_, device_sites_);
  assessment_ = history.assess(readings_, device_sites_, first_real_);

  // An activation's gradient varies too much for a finite one to stop a step by itself.
  const at::Tensor limits =
      at::where(device_roles_.eq(int64_t{kActivation}), int64_t{kWarning}, int64_t{kFault});
  levels_ = assessment_.level.minimum(limits).masked_fill(found_.bad().gt(0), int64_t{kNonfinite});
  own_faults_ = levels_.ge(int64_t{kFault}).logical_and(is_repeat.logical_not());
}

Health Observations::health() const {
  return Health(ops::list_health(found_, elements_, [&](size_t k) { return labels_[k]; }));
}

at::Tensor Observations::record() const {
  const at::Tensor nonfinite = found_.bad().gt(0);
  const at::Tensor level = assessment_.level.masked_fill(nonfinite, int64_t{kNonfinite});
  // Activations were seen in the order of the backward pass, so the first at fault shows where
  // things went wrong. A repeat only shows what became of an earlier fault.
  const at::Tensor origin =
      device_roles_.eq(int64_t{kActivation}).logical_and(level.ge(int64_t{kFault}));
  const at::Tensor outranked = device_roles_.eq(int64_t{kRepeat}).logical_and(has_own_fault());
  const at::Tensor step_level = levels_.masked_fill(outranked, 0).max();
  const at::Tensor gravity = assessment_.excess.atan()
                                 .div(2)
                                 .masked_fill(nonfinite, 0)
                                 .add(level)
                                 .masked_fill(outranked, 0)
                                 .masked_fill(origin, kNonfinite + 1);
  const at::Tensor chosen = gravity.argmax().view({1});

  const at::Tensor& test = assessment_.test;
  const at::Tensor kind = found_.counts[Magnitudes::kFirstFault];
  const at::Tensor value =
      at::where(test.eq(int64_t{kNormTest}).logical_or(test.eq(int64_t{kJumpTest})), readings_.norm,
                found_.sizes[Magnitudes::kPeak])
          .masked_fill(kind.eq(int64_t{math::kIsNan}), math::kNan)
          .masked_fill(kind.eq(int64_t{math::kIsPosInf}), math::kInfinity)
          .masked_fill(kind.eq(int64_t{math::kIsNegInf}), -math::kInfinity);
  const at::Tensor zeros = level.new_zeros({}).expand_as(level);
  static_assert(kLevel == 0 && kTest == 4 && kIndex == 5 && kValue == 7 && kVerdictLabel == 10);
  const at::Tensor each =
      at::stack({step_level.expand_as(level), zeros, zeros, zeros,
                 test.masked_fill(nonfinite, int64_t{kFiniteTest}),
                 at::where(nonfinite, found_.counts[Magnitudes::kFirstFaultIndex],
                           found_.counts[Magnitudes::kPeakIndex]),
                 zeros, words_of(value), words_of(assessment_.low), words_of(assessment_.high)});
  return at::cat({each.index_select(1, chosen).view({-1}),
                  ops::pick_label(chosen, labels_.size(), [&](size_t k) { return labels_[k]; })});
}

}  // namespace rlguard::monitor
