// Brings verdicts to the host without waiting for the device.
#pragma once

#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <deque>

namespace rlguard::monitor {

class LateReports {
 public:
  void post(const at::Tensor& record) {
    if (record.is_meta()) return;
    Parcel& parcel = parcels_.emplace_back(Parcel{record, c10::Event(record.device().type())});
    if (record.is_cpu()) return;
    parcel.host = at::empty(record.sizes(), at::TensorOptions(at::kLong).pinned_memory(true))
                      .copy_(record, true);
    parcel.copied.record(
        c10::impl::VirtualGuardImpl(record.device().type()).getStream(record.device()));
  }

  /// Calls `use(record)` on those that have arrived, or with `wait` on all, in order.
  template <class Use>
  void deliver(bool wait, Use use) {
    while (!parcels_.empty()) {
      const c10::Event& copied = parcels_.front().copied;
      if (copied.was_marked_for_recording() && !copied.query()) {
        if (!wait) return;
        copied.synchronize();
      }
      const at::Tensor host = parcels_.front().host;
      parcels_.pop_front();
      use(host);
    }
  }

 private:
  struct Parcel {
    at::Tensor host;
    c10::Event copied;
  };

  std::deque<Parcel> parcels_;
};

}  // namespace rlguard::monitor
