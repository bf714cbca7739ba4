#include "monitor/verdict.h"

#include <fmt/format.h>

#include <bit>
#include <cstring>

#include "runtime/health.h"

namespace rlguard {
namespace monitor {
namespace {

class Reading {
 public:
  explicit Reading(const at::Tensor& record) {
    TORCH_CHECK_VALUE(record.defined() && record.scalar_type() == at::kLong && record.dim() == 1 &&
                          record.size(0) == kVerdictWords,
                      "Verdict: record must come from a Sentinel");
    std::copy_n(record.cpu().contiguous().const_data_ptr<int64_t>(), kVerdictWords, words_);
    std::memcpy(&label_, words_ + kVerdictLabel, sizeof label_);
  }

  int64_t operator[](VerdictWord word) const { return words_[word]; }

  Cause cause() const {
    constexpr std::array kLevels{"ok", "warning", "overflow", "fault", "fault"};
    constexpr std::array kTests{"finite",  "gap",  "crest", "peak",
                                "average", "norm", "jump",  "loss_scale"};
    return {kLevels.at(words_[kLevel]),
            kTests.at(words_[kTest]),
            ops::argument_name(label_),
            words_[kIndex],
            number(kValue),
            number(kLow),
            number(kHigh),
            words_[kStep],
            words_[kRank],
            words_[kSequel] == kNewBaseline};
  }

  bool has_subject() const { return label_.names[0] != 0; }

  std::string subject() const {
    const bool of_norm = words_[kTest] == kNormTest || words_[kTest] == kJumpTest;
    const std::string element = ops::element_name(label_, words_[kIndex]);
    return of_norm ? fmt::format("the norm of {}, whose peak is {},", ops::argument_name(label_),
                                 element)
                   : element;
  }

 private:
  double number(VerdictWord word) const {
    const int64_t bits = words_[word];
    // See words_of.
    return (bits >> 32) == 1 ? std::bit_cast<float>(static_cast<int32_t>(bits))
                             : std::bit_cast<double>(bits);
  }

  int64_t words_[kVerdictWords] = {};
  kernels::Label label_{};
};

}  // namespace

at::Tensor words_of(const at::Tensor& values) {
  if (values.scalar_type() == at::kDouble) {
    return values.masked_fill(values.abs().lt(math::kSmallestNormal<double>), 0).view(at::kLong);
  }
  return values.view(at::kInt).to(at::kLong).bitwise_and(0xffffffffL).add(int64_t{1} << 32);
}

Verdict verdict_of(const at::Tensor& record, Health health) {
  const at::Tensor stops = record[kLevel].ge(int64_t{kOverflow});
  return {stops.logical_not(), record[kLevel].eq(int64_t{kWarning}), stops.to(at::kFloat),
          std::move(health), record};
}

std::string describe_verdict(const at::Tensor& record, bool in_full) {
  const Reading reading(record);
  const Cause cause = reading.cause();
  std::string text = fmt::format("Sentinel: {} at step {}", cause.level, cause.step);
  if (reading[kLevel] == kFine && (!in_full || !reading.has_subject())) return text;
  if (reading[kRanks] > 1) text += fmt::format(" on rank {}", cause.rank);
  if (reading[kTest] == kScaleTest) {
    text += ": loss_scale is not finite and greater than 0, so no gradient can be judged";
  } else {
    text += fmt::format(": {} is {:.6g}", reading.subject(),
                        std::isnan(cause.value) ? math::kNan : cause.value);
  }
  if (reading[kTest] != kFiniteTest && reading[kTest] != kScaleTest) {
    text += fmt::format(", {} the range {:.3g} to {:.3g} of the {} test",
                        reading[kLevel] == kFine ? "within" : "outside", cause.low, cause.high,
                        cause.test);
  }
  if (reading[kSequel] == kStop) {
    return text +
           "; such faults have come at every step, so the run cannot go on. Pass the step to "
           "`rlguard.explain` to find the cause. If that is not in the data or the model, run "
           "`python -m rlguard check` on that node";
  }
  return text + (cause.new_baseline
                     ? "; the change has lasted or recurred, so it is the new baseline"
                     : "");
}

}  // namespace monitor

std::string Verdict::str() const { return monitor::describe_verdict(record); }

std::optional<Cause> Verdict::cause() const {
  const monitor::Reading reading(record);
  return reading[monitor::kLevel] == monitor::kFine ? std::nullopt : std::optional(reading.cause());
}

std::ostream& operator<<(std::ostream& out, const Verdict& verdict) { return out << verdict.str(); }

}  // namespace rlguard
