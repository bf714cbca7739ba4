#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rlguard/export.h"

namespace rlguard {

/// The ranks that make a call together. Copies are cheap. One must outlive the backward pass of any
/// call that it was given to.
class RLGUARD_API Group {
 public:
  /// Fills `outputs[r]` with the `input` of rank r.
  using AllGather = std::function<void(std::vector<at::Tensor>& outputs, const at::Tensor& input)>;

  /// This process alone.
  Group() = default;

  /// From a `c10d::ProcessGroup`, or a back end such as `c10d::ProcessGroupGloo`.
  template <class ProcessGroup>
  Group(const c10::intrusive_ptr<ProcessGroup>& group)
      : Group(
            group->getRank(), group->getSize(),
            [group](std::vector<at::Tensor>& outputs, const at::Tensor& input) {
              std::vector<std::vector<at::Tensor>> all{outputs};
              std::vector<at::Tensor> own{input};
              group->allgather(all, own)->wait();
            },
            carrier_of(*group, 0)) {}

  /// From a transport of your own. CPU tensors travel through `carrier`.
  Group(int64_t rank, int64_t size, AllGather all_gather, at::DeviceType carrier = at::kCPU);

  /// The group of this `name()`, or the one that c10d has registered under it. None is this
  /// process.
  static Group named(const std::optional<std::string>& name);

  /// What an operator's `group` argument takes.
  std::optional<std::string> name() const;
  int64_t rank() const;
  int64_t size() const;

  /// Every rank's `own`, which has one shape and dtype on all, stacked in the order of ranks.
  at::Tensor gather(const at::Tensor& own) const;
  /// The same for texts of any lengths. It takes two collectives, and waits for them.
  std::vector<std::string> gather(const std::string& own) const;

 private:
  /// A process group knows its devices.
  template <class ProcessGroup>
  static auto carrier_of(ProcessGroup& group, int /*preferred*/)
      -> decltype(group.getDeviceTypes(), at::DeviceType()) {
    const std::vector<at::Device> devices = group.getDeviceTypes();
    const bool takes_cpu =
        std::any_of(devices.begin(), devices.end(), std::mem_fn(&at::Device::is_cpu));
    return takes_cpu || devices.empty() ? at::kCPU : devices[0].type();
  }
  /// A bare back end has only its name.
  template <class Backend>
  static at::DeviceType carrier_of(Backend& group, long /*otherwise*/) {
    return group.getBackendName().rfind("nccl", 0) == 0 ? at::kCUDA : at::kCPU;
  }

  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace rlguard
