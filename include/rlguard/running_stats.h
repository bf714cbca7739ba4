#pragma once

#include "rlguard/results.h"
#include "rlguard/state.h"

namespace rlguard {

struct RunningStatsOptions {
  at::Device device = at::kCPU;
  at::ScalarType dtype = at::kDouble;  ///< `at::kFloat` serves devices that have no float64.
};

struct RunningNormalizeOptions {
  double eps = 1e-8;
  std::optional<double> clip = std::nullopt;  ///< Bounds the result to +-clip.
  std::string on_nonfinite = "guard";
};

/// Population mean and variance of a stream, for each element of `shape`. No bad value enters them.
///
/// Data has the shape `[..., *shape]`. The state is updated in place, and a copy of this object has
/// a state of its own.
class RLGUARD_API RunningStats {
 public:
  using StateDict = rlguard::StateDict;

  explicit RunningStats(at::IntArrayRef shape = {}, const RunningStatsOptions& options = {});
  explicit RunningStats(std::initializer_list<int64_t> shape,
                        const RunningStatsOptions& options = {})
      : RunningStats(at::IntArrayRef(shape), options) {}
  RunningStats(const RunningStats& other);
  RunningStats& operator=(const RunningStats& other);
  RunningStats(RunningStats&&) = default;
  RunningStats& operator=(RunningStats&&) = default;
  ~RunningStats() = default;

  /// Adds a batch. "propagate" is refused, and "raise" leaves the state as it was.
  Health update(const at::Tensor& x, const Mask& mask = {}, const GuardOptions& options = {});

  /// Adds all that `other` has seen.
  void merge(const RunningStats& other);

  /// `(x - mean) / sqrt(var + eps)`, or `x` where nothing has been seen. Differentiable in `x`.
  Guarded normalize(const at::Tensor& x, const Mask& mask = {},
                    const RunningNormalizeOptions& options = {}) const;

  const at::Tensor& count() const { return count_; }  ///< int64, per element.
  const at::Tensor& mean() const { return mean_; }
  const at::Tensor& var() const { return var_; }

  /// Moves the state to `device`.
  RunningStats& to(at::Device device);

  /// Copies of "count", "mean" and "var", and the format's "version".
  StateDict state_dict() const;
  /// Refuses a damaged or mismatched state, and then changes nothing.
  void load_state_dict(const StateDict& state);

  void save(torch::serialize::OutputArchive& archive) const;
  void load(torch::serialize::InputArchive& archive);

 private:
  at::Tensor count_;
  at::Tensor mean_;
  at::Tensor var_;
};

}  // namespace rlguard
