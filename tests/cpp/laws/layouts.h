// The same values with other strides.
#pragma once

#include <numeric>

#include "laws/operation.h"
#include "support/tensors.h"

namespace rlguard::test {

using Layout = at::Tensor (*)(const at::Tensor&);

// The gaps hold a value that would spoil the result if it were read.
inline at::Tensor with_gaps(const at::Tensor& tensor, int64_t offset, int64_t step,
                            int64_t row_gap) {
  Shape strides(tensor.dim());
  int64_t extent = step;
  for (int64_t dim = tensor.dim() - 1; dim >= 0; --dim) {
    strides[dim] = extent;
    extent = extent * tensor.size(dim) + row_gap;
  }
  const at::Tensor storage =
      tensor.new_full({offset + extent}, tensor.is_floating_point() ? kNan : 1);
  return storage.as_strided(tensor.sizes(), strides, offset).copy_(tensor);
}

inline at::Tensor transposed(const at::Tensor& tensor) {
  Shape reversed(tensor.dim());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  return tensor.permute(reversed).contiguous().permute(reversed);
}

inline at::Tensor rotated(const at::Tensor& tensor) {
  return tensor.dim() < 2 ? tensor : tensor.movedim(0, -1).contiguous().movedim(-1, 0);
}

inline at::Tensor repeated(const at::Tensor& tensor, int64_t dim) {
  return tensor.dim() == 0 ? tensor : tensor.narrow(dim, 0, 1).expand(tensor.sizes());
}

inline const std::pair<const char*, Layout> kLayouts[] = {
    {"transposed", transposed},
    {"sliced", [](const at::Tensor& t) { return with_gaps(t, 0, 1, 3); }},
    {"step 2", [](const at::Tensor& t) { return with_gaps(t, 0, 2, 0); }},
    {"misaligned", [](const at::Tensor& t) { return with_gaps(t, 1, 1, 0); }},
    {"rotated", rotated},
    {"expanded rows", [](const at::Tensor& t) { return repeated(t, 0); }},
    {"expanded columns", [](const at::Tensor& t) { return repeated(t, -1); }},
};

// Gives the call's tensors the layouts `first`, `first + step` and so on.
inline Call laid_out(Call call, size_t first, size_t step) {
  size_t index = first;
  const auto next = [&] {
    return kLayouts[std::exchange(index, index + step) % std::size(kLayouts)].second;
  };
  for (at::Tensor& tensor : call.data) tensor = next()(tensor);
  if (call.mask) call.mask = next()(*call.mask);
  call.edit_incoming = [layout = next()](const std::string&, const at::Tensor& gradient) {
    return layout(gradient);
  };
  return call;
}

}  // namespace rlguard::test
