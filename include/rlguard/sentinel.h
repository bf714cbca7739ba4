// Watches gradients for the finite garbage that faulty hardware makes, and for NaN.
#pragma once

#include <iosfwd>

#include "rlguard/state.h"
#include "rlguard/types.h"

namespace rlguard {

/// Why a verdict is not a plain "ok".
struct Cause {
  std::string level;   ///< "warning", "overflow" (of a scaled loss) or "fault".
  std::string test;    ///< "finite", or the part of the rule that failed.
  std::string tensor;  ///< Such as "head.weight.grad".
  int64_t index;       ///< Of the element, in row-major order.
  double value;      ///< The element, or for the rule "npu_norm" the norm; without the loss scale.
  double low, high;  ///< The range in which it would have passed.
  int64_t step;      ///< The number of earlier checks.
  int64_t rank;
  bool new_baseline;  ///< Such faults have lasted or recurred, so their size now passes.
};

/// The tensors are 0-dim and on the gradients' device. Only `str`, `cause` and printing wait for
/// it.
struct RLGUARD_API Verdict {
  at::Tensor ok;         ///< Bool: the step may be taken.
  at::Tensor warning;    ///< Bool: it may, but a value was unusual.
  at::Tensor found_inf;  ///< float32: 1 unless `ok`, as a fused optimizer takes it.
  Health health;         ///< This rank's nonfinite elements.
  at::Tensor record;     ///< What `str` and `cause` read.

  std::string str() const;
  std::optional<Cause> cause() const;
};

RLGUARD_API std::ostream& operator<<(std::ostream& out, const Verdict& verdict);

struct SentinelOptions {
  /// "off"; "log"; "skip", which also zeroes a faulty step's gradients; "raise"; "debug", which
  /// raises and reports every step. By default the variable RLGUARD_SENTINEL, or else "log".
  std::optional<std::string> mode = std::nullopt;
  std::string rule = "shape";  ///< Or torch_npu's "npu_peak" or "npu_norm".
  /// The thresholds of a warning and of a fault. Each rule has its own defaults and meaning.
  std::optional<std::pair<double, double>> levels = std::nullopt;
  std::pair<double, double> jump_levels = {5e3,
                                           1e5};  ///< The same for the jump test of "npu_norm".
  int64_t window = 4096;                          ///< The nonzero gradients that "shape" remembers.
  std::optional<int64_t> warmup = std::nullopt;   ///< Those that a rule sees before it judges.
  int64_t patience =
      8;             ///< The faults after which a change is the baseline, or garbage stops the run.
  Group group = {};  ///< All its ranks get the same verdict.
  Reporter reporter = {};
};

class RLGUARD_API Sentinel {
 public:
  explicit Sentinel(const NamedTensors& parameters, const SentinelOptions& options = {});
  Sentinel(const Sentinel&) = delete;
  Sentinel& operator=(const Sentinel&) = delete;
  Sentinel(Sentinel&&) = default;
  Sentinel& operator=(Sentinel&&) = default;
  ~Sentinel() = default;

  /// Judges this step's gradients; call it before clipping them. With a `loss_scale`, which is what
  /// they are multiplied by, an overflow skips the step without an alarm. It waits for the device
  /// only in the modes "raise" and "debug". In any mode but "off", garbage at every step throws
  /// FaultError.
  Verdict check(const NumberOrTensor& loss_scale = {});
  /// The same for gradients that are kept elsewhere: one for each parameter, undefined if it has
  /// none.
  Verdict check_gradients(const std::vector<at::Tensor>& gradients,
                          const NumberOrTensor& loss_scale = {});

  /// Scans gradients now, for the next check: a parameter's, by its name, before a collective mixes
  /// it with those of other ranks, or under any other name an activation's. Any thread may call it.
  /// With `replace`, what was observed under those names since the last check no longer counts.
  void observe(const NamedTensors& gradients, bool replace = false);
  /// Observes the gradient of `activation` when the backward pass reaches it.
  void watch(const std::string& name, const at::Tensor& activation);

  /// Sets the group. All its ranks call this, and are refused unless their modes agree.
  void join(const Group& group);

  /// Numbers the next check, so that reports count steps as the trainer does.
  void set_step(int64_t step);

  /// Reports from a device come a step late. This waits for them.
  void flush();

  const std::string& mode() const;

  StateDict state_dict() const;
  /// Refuses a damaged or mismatched state, and then changes nothing.
  void load_state_dict(const StateDict& state);
  void save(torch::serialize::OutputArchive& archive) const;
  void load(torch::serialize::InputArchive& archive);

 private:
  class Core;
  std::shared_ptr<Core> core_;
};

}  // namespace rlguard
