// The gradients that were scanned during one step, and the one that a verdict names.
#pragma once

#include "monitor/history.h"
#include "runtime/tensor_list.h"

namespace rlguard::monitor {

enum Role : uint8_t {
  kParameter,
  kActivation,
  kRepeat,     ///< What has become of an observed gradient by the end of the step.
  kDiscarded,  ///< It counts as all zero.
};

struct Sighting {
  int64_t site;
  std::string name;
  at::Tensor gradient;  ///< Dense.
  Role role;
};

class Observations {
 public:
  void add(const std::vector<Sighting>& sightings);
  void discard(int64_t site);
  bool has(int64_t site) const { return site < std::ssize(present_) && present_[site]; }

  /// There must be at least one. They are gathered on the device of `loss_scale`.
  void judge(const History& history, const at::Tensor& loss_scale);

  const Readings& readings() const { return readings_; }
  const at::Tensor& sites() const { return device_sites_; }
  const at::Tensor& first_real() const { return first_real_; }
  at::Tensor misshapen() const { return assessment_.misshapen.any(); }
  at::Tensor garbled() const { return assessment_.garbled.any(); }
  /// Bool: the fault was there before any repeat, and so before ranks mixed their gradients.
  at::Tensor has_own_fault() const { return own_faults_.any(); }
  Health health() const;
  /// This rank's verdict, with zeros for the step and the rank.
  at::Tensor record() const;

 private:
  /// Keeps only the gravest sighting of each tensor and shape, so that memory is bounded however
  /// long a step lasts.
  void thin_out();
  ops::Magnitudes joined(const at::TensorOptions& options);

  std::vector<at::Tensor> sizes_, counts_;
  std::vector<kernels::Label> labels_;
  std::vector<int64_t> sites_, lengths_, roles_;
  std::vector<bool> present_;
  int64_t elements_ = 0;
  size_t room_ = 1024;

  ops::Magnitudes found_;
  Readings readings_;
  at::Tensor device_sites_, device_roles_, levels_, own_faults_, first_real_;
  Assessment assessment_;
};

}  // namespace rlguard::monitor
