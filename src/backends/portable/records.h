// Merges records whose fields are tensors.
#pragma once

#include <ATen/ops/stack.h>

#include <bit>

#include "backends/portable/lanes.h"
#include "rlguard/group.h"
#include "rlguard/math/guard.h"

namespace rlguard::portable {

/// Pairwise along the fields' first dimension, which they lose.
template <class Record>
Record merge_all(Record records) {
  const int64_t count = records.counts.used.tensor.size(0);
  auto size = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count)));
  const auto changed = [&](auto change) {
    return math::map_fields<Record, Lanes>(records,
                                           [&](const Lanes& x) { return Lanes(change(x.tensor)); });
  };
  records = changed([&](const at::Tensor& x) {
    at::DimVector sizes(x.sizes());
    sizes[0] = size;
    at::Tensor padded = x.new_zeros(sizes);
    padded.narrow(0, 0, count).copy_(x);
    return padded;
  });
  while ((size /= 2) > 0) {
    records = merge(changed([&](const at::Tensor& x) { return x.narrow(0, 0, size); }),
                    changed([&](const at::Tensor& x) { return x.narrow(0, size, size); }));
  }
  return changed([](const at::Tensor& x) { return x[0]; });
}

/// Merges `own` with the records of the other ranks.
template <class Record>
Record merge_ranks(const Group& group, const Record& own) {
  std::vector<at::Tensor> fields;
  math::for_fields(own, [&](int /*k*/, const Lanes& x) {
    fields.push_back(x.tensor.expand_as(own.counts.used.tensor));
  });
  const at::Tensor all = group.gather(at::stack(fields));
  return merge_all(math::from_fields<Record>([&](int k) { return Lanes(all.select(1, k)); }));
}

}  // namespace rlguard::portable
