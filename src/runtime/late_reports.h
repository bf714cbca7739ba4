// Brings verdicts and healths to the host without waiting for the device.
#pragma once

#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <deque>

namespace rlguard::ops {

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
    while (!parcels_.empty() && (wait || has_arrived(parcels_.front()))) use(take());
  }

  /// The same for all but the `newest`, whether they have arrived or not: every rank of a group
  /// then acts on a record at the same point of its program.
  template <class Use>
  void deliver_all_but(size_t newest, Use use) {
    while (parcels_.size() > newest) use(take());
  }

 private:
  struct Parcel {
    at::Tensor host;
    c10::Event copied;
  };

  static bool has_arrived(const Parcel& parcel) {
    return !parcel.copied.was_marked_for_recording() || parcel.copied.query();
  }

  at::Tensor take() {
    if (!has_arrived(parcels_.front())) parcels_.front().copied.synchronize();
    at::Tensor host = parcels_.front().host;
    parcels_.pop_front();
    return host;
  }

  std::deque<Parcel> parcels_;
};

}  // namespace rlguard::ops
