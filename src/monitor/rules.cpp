#include "monitor/rules.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

namespace rlguard::monitor {
namespace {

using Levels = std::pair<double, double>;

Levels checked(const char* name, Levels levels) {
  TORCH_CHECK_VALUE(
      levels.first > 0 && levels.first <= levels.second && std::isfinite(levels.second),
      "Sentinel: ", name, " must be finite, with 0 < warning <= fault, but got ", levels.first,
      " and ", levels.second);
  return levels;
}

/// Compares the peak with the runner-up (the gap), with the root mean square of the other nonzero
/// elements (the crest), and with earlier peaks. The first two do not depend on the gradient's
/// scale. Each may pass its record in the window by a margin; docs/sentinel.md says how those were
/// chosen.
class Shape final : public Rule {
 public:
  explicit Shape(const SentinelOptions& options)
      : levels_(checked("levels", options.levels.value_or(Levels{0.8, 1}))),
        window_(options.window) {
    TORCH_CHECK_VALUE(window_ >= kBlocks, "Sentinel: window must be at least ", kBlocks,
                      ", but got ", window_);
  }

  std::string identity() const override { return c10::str("'shape' with a window of ", window_); }
  int64_t width() const override { return kFeatures * kBlocks; }
  int64_t usual_warmup() const override { return 32; }

  std::vector<Trial> trials(const Readings& now, const at::Tensor& memory,
                            const at::Tensor& seen) const override {
    const at::Tensor records = memory.view({-1, kFeatures, kBlocks}).amax(2).t();
    // A record of few steps is soon broken, and so is the shape of a few elements.
    const at::Tensor slack = seen.clamp(1, window_).to(memory.scalar_type()).rsqrt().mul(8).add(1);
    const at::Tensor shape_slack = now.nonzero.reciprocal().mul(8).pow(4).add(1).mul(slack);
    const auto trial = [&](Test test, const at::Tensor& reach, const at::Tensor& applies) {
      return Trial{test, now.peak, at::zeros_like(now.peak),
                   at::where(applies, reach, math::kInfinity), levels_};
    };
    const at::Tensor rest = rest_of(now);
    const auto [gap_margin, leniency] = margins(now, records, recent_peak(memory, seen), rest);
    const at::Tensor crest_margin =
        at::full_like(rest, kCrestMargin).masked_fill(now.peak.gt(records[2]), kNewPeakCrestMargin);
    // One or two elements have no shape, so the peak is all there is to test.
    const at::Tensor peak_margin =
        at::full_like(rest, kPeakMargin).masked_fill(now.size.le(2), kScalarPeakMargin);
    const at::Tensor has_shape = now.runner_up.gt(0).logical_and(records[0].gt(0));
    return {trial(kGapTest,
                  records[0]
                      .mul(shape_slack)
                      .mul(gap_margin)
                      .clamp_min(kUsualGap)
                      .mul(leniency)
                      .mul(now.runner_up),
                  has_shape),
            trial(kCrestTest, records[1].mul(shape_slack).mul(crest_margin).mul(leniency).mul(rest),
                  has_shape),
            trial(kPeakTest, records[2].mul(slack).mul(peak_margin), records[2].gt(0)),
            {kGapTest,
             now.peak,
             at::zeros_like(now.peak),
             now.runner_up.mul(1e6)
                 .clamp_min(kHugePeak)
                 .minimum(now.runner_up.mul(kImpossibleGap))
                 .masked_fill(now.nonzero.lt(kManyElements), math::kInfinity),
             {1, 1},
             /*waits=*/false},
            {kPeakTest,
             now.peak,
             at::zeros_like(now.peak),
             absurd_peak(records[2]).masked_fill(records[2].eq(0), math::kInfinity),
             {1, 1},
             /*waits=*/false}};
  }

  at::Tensor usual_peak(const at::Tensor& memory, const at::Tensor& /*seen*/) const override {
    return memory.view({-1, kFeatures, kBlocks}).select(1, 2).amax(1);
  }

  at::Tensor features(const Readings& now) const override {
    const auto over = [&](const at::Tensor& other) {
      return at::where(now.runner_up.gt(0), now.peak.div(other), 0);
    };
    // A flip that passed during the warm-up would blind every test for a whole window.
    const at::Tensor gap = over(now.runner_up);
    const at::Tensor absurd = gap.gt(kAbsurdGap).logical_and(now.nonzero.ge(kManyElements));
    return at::stack({gap.masked_fill(absurd, math::kInfinity), over(rest_of(now)), now.peak}, 1);
  }

  at::Tensor is_concentrated(const Readings& now, const at::Tensor& memory) const override {
    const at::Tensor crest = memory.view({-1, kFeatures, kBlocks}).select(1, 1).amax(1);
    return crest.gt(0)
        .logical_and(now.runner_up.gt(0))
        .logical_and(now.peak.gt(crest.mul(1.5).mul(rest_of(now))));
  }

  /// As a small network converges, one unit may come to stand out further and further. Learning
  /// that from the first alarm spares the next ones.
  at::Tensor is_harmless(const Readings& now, const at::Tensor& memory,
                         const at::Tensor& seen) const override {
    const at::Tensor records = memory.view({-1, kFeatures, kBlocks}).amax(2);
    return features(now)
        .le(records.mul(3))
        .all(1)
        .logical_and(now.nonzero.le(kFewElements))
        .logical_and(now.peak.mul(8).le(recent_peak(memory, seen)));
  }

  /// The window is a ring of blocks, each with the records of its steps.
  at::Tensor remember(const at::Tensor& features, const at::Tensor& memory,
                      const at::Tensor& seen) const override {
    const int64_t length = block_length();
    const at::Tensor count = seen.view({-1, 1, 1});
    const at::Tensor current =
        at::arange(kBlocks, seen.options()).eq(count.floor_divide(length).remainder(kBlocks));
    const at::Tensor blocks = memory.view({-1, kFeatures, kBlocks});
    const at::Tensor raised =
        blocks.masked_fill(count.remainder(length).eq(0), 0).maximum(features.unsqueeze(2));
    return at::where(current, raised, blocks).view_as(memory);
  }

 private:
  static constexpr int64_t kFeatures = 3, kBlocks = 16;
  static constexpr double kUsualGap = 3.9, kGapMargin = 1.35, kCrestMargin = 2.25, kPeakMargin = 8;
  static constexpr double kNewPeakCrestMargin = 1.75, kScalarPeakMargin = 6;
  static constexpr double kAbsurdGap = 1e4, kImpossibleGap = 1e12, kManyElements = 16;

  int64_t block_length() const { return (window_ - 1) / kBlocks + 1; }

  /// The record of the last two blocks.
  at::Tensor recent_peak(const at::Tensor& memory, const at::Tensor& seen) const {
    const at::Tensor last = seen.sub(1).floor_divide(block_length()).unsqueeze(1);
    const at::Tensor blocks = last.sub(at::arange(2, seen.options())).remainder(kBlocks);
    return memory.view({-1, kFeatures, kBlocks}).select(1, 2).gather(1, blocks).amax(1);
  }

  /// The gap's margin, and a factor for both limits of shape. The small tensors of classic RL's
  /// networks have outliers of their own, but none of an unusual size.
  static std::pair<at::Tensor, at::Tensor> margins(const Readings& now, const at::Tensor& records,
                                                   const at::Tensor& recent,
                                                   const at::Tensor& rest) {
    const auto small_and_within = [&](const at::Tensor& high, double span) {
      return now.nonzero.le(kFewElements)
          .logical_and(now.peak.le(high))
          .logical_and(now.peak.mul(span).ge(high));
    };
    // The few units that a ReLU leaves alive have sums that may all but cancel.
    const at::Tensor dead_units =
        small_and_within(records[2].div(4), 512).logical_and(now.nonzero.lt(now.size.mul(0.9)));
    const at::Tensor ordinary = small_and_within(recent, 16)
                                    .logical_and(now.peak.lt(records[1].mul(rest).mul(1.75)))
                                    .logical_and(dead_units.logical_not());
    // So do those of saturated tanh units, which leaves the one that is not. Such a gap has a heavy
    // tail, so the higher its record, the further the next one will be.
    const at::Tensor heavy_tail = small_and_within(records[2], 2048)
                                      .logical_and(now.nonzero.gt(32))
                                      .logical_and(now.nonzero.le(64));
    const at::Tensor ones = at::ones_like(recent);
    return {ones.masked_fill(now.peak.le(records[2].mul(2)), kGapMargin).masked_fill(ordinary, 2),
            at::where(heavy_tail, records[0].div(2).clamp(1, 2), ones).masked_fill(dead_units, 2)};
  }

  /// Under a very high peak the subtraction is all rounding, so the runner-up, a bound, stands in.
  static at::Tensor rest_of(const Readings& now) {
    const at::Tensor energy = now.norm.div(now.peak).square().sub(1);
    return at::where(energy.gt(1e-4), energy.div(now.nonzero.sub(1)).sqrt().mul(now.peak),
                     now.runner_up);
  }

  Levels levels_;
  int64_t window_;
};

/// torch_npu's version 3: the squared peak against its moving average. All of it is done in square
/// roots, so nothing overflows.
class NpuPeak final : public Rule {
 public:
  explicit NpuPeak(const SentinelOptions& options)
      : levels_(checked("levels", options.levels.value_or(Levels{1e4, 1e6}))) {}

  std::string identity() const override { return "'npu_peak'"; }
  int64_t width() const override { return 1; }
  int64_t usual_warmup() const override { return 1; }

  std::vector<Trial> trials(const Readings& now, const at::Tensor& memory,
                            const at::Tensor& seen) const override {
    return {{kAverageTest,
             now.peak,
             at::zeros_like(now.peak),
             usual_peak(memory, seen),
             {std::sqrt(levels_.first), std::sqrt(levels_.second)}}};
  }

  at::Tensor usual_peak(const at::Tensor& memory, const at::Tensor& seen) const override {
    const at::Tensor weight =
        at::pow(kDecay, seen.clamp_min(1).to(memory.scalar_type())).neg().add(1);
    return memory.select(1, 0).div(weight.sqrt());
  }

  at::Tensor features(const Readings& now) const override { return now.peak.unsqueeze(1); }

  at::Tensor remember(const at::Tensor& features, const at::Tensor& memory,
                      const at::Tensor& seen) const override {
    return at::where(seen.unsqueeze(1).eq(0), features,
                     memory.mul(std::sqrt(kDecay)).hypot(features.mul(std::sqrt(1 - kDecay))));
  }

 private:
  static constexpr double kDecay = 0.99;
  Levels levels_;
};

/// torch_npu's version 2: the norm against fixed bounds, and its jump against its range so far.
/// Memory: the last norm, the least and the greatest.
class NpuNorm final : public Rule {
 public:
  explicit NpuNorm(const SentinelOptions& options)
      : levels_(checked("levels", options.levels.value_or(Levels{1e4, 1e6}))),
        jump_levels_(checked("jump_levels", options.jump_levels)) {}

  std::string identity() const override { return "'npu_norm'"; }
  int64_t width() const override { return 3; }
  int64_t usual_warmup() const override { return 100; }

  std::vector<Trial> trials(const Readings& now, const at::Tensor& memory,
                            const at::Tensor& /*seen*/) const override {
    const at::Tensor range = memory.select(1, 2).sub(memory.select(1, 1));
    return {
        {kNormTest, now.norm, at::zeros_like(now.norm), at::ones_like(now.norm), levels_, false},
        {kJumpTest, now.norm, memory.select(1, 0), range.masked_fill(range.eq(0), math::kInfinity),
         jump_levels_}};
  }

  at::Tensor usual_peak(const at::Tensor& memory, const at::Tensor& /*seen*/) const override {
    return memory.select(1, 2);
  }

  at::Tensor features(const Readings& now) const override { return now.norm.unsqueeze(1); }

  at::Tensor remember(const at::Tensor& features, const at::Tensor& memory,
                      const at::Tensor& seen) const override {
    const at::Tensor norm = features.select(1, 0);
    return at::stack({norm, at::where(seen.eq(0), norm, norm.minimum(memory.select(1, 1))),
                      norm.maximum(memory.select(1, 2))},
                     1);
  }

 private:
  Levels levels_, jump_levels_;
};

}  // namespace

std::unique_ptr<const Rule> Rule::of(const SentinelOptions& options) {
  if (options.rule == "shape") return std::make_unique<Shape>(options);
  if (options.rule == "npu_peak") return std::make_unique<NpuPeak>(options);
  TORCH_CHECK_VALUE(options.rule == "npu_norm",
                    "Sentinel: rule must be one of 'shape', 'npu_peak', 'npu_norm', but got '",
                    options.rule, "'");
  return std::make_unique<NpuNorm>(options);
}

}  // namespace rlguard::monitor
