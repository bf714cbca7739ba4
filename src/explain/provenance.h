// Which origins the bad values in each storage may have come from.
#pragma once

#include <ATen/core/Tensor.h>

#include <set>
#include <unordered_map>

namespace rlguard::explanation {

/// Indices into `Trace::origins`, which rise with time.
using Origins = std::set<int>;

class Provenance {
 public:
  struct Entry {
    /// It frees the memory, but keeps the address from naming another storage.
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int writer = -1;      ///< The last event that wrote there.
    bool is_new = false;  ///< The step allocated it.
    int64_t leading = 0;  ///< Its first size then, if it had three or more.
    Origins origins = {};
  };

  Entry& operator[](const at::Tensor& tensor) {
    const c10::Storage& storage = tensor.storage();
    auto found = entries_.find(storage.unsafeGetStorageImpl());
    if (found == entries_.end())
      found = entries_.emplace(storage.unsafeGetStorageImpl(), Entry{storage.getWeakStorageImpl()})
                  .first;
    return found->second;
  }

  /// The rest of the storage keeps its origins.
  void write(const at::Tensor& tensor, int event, const Origins& origins) {
    Entry& entry = (*this)[tensor];
    if (tensor.nbytes() >= tensor.storage().nbytes()) entry.origins.clear();
    entry.origins.insert(origins.begin(), origins.end());
    entry.writer = event;
  }

 private:
  std::unordered_map<const c10::StorageImpl*, Entry> entries_;
};

}  // namespace rlguard::explanation
