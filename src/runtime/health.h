// Labelling, adding and printing health tensors.
#pragma once

#include <string>

#include "core/job.h"
#include "runtime/tensor_list.h"

namespace rlguard::ops {

kernels::Label label_of(const Job& job, bool counts_rows);

/// For an element of `tensor`, which is one of a list.
kernels::Label label_of(std::string_view operation, std::string name, const at::Tensor& tensor,
                        bool raises);

/// A row of words for each `label(k)` with k < `count`.
at::Tensor label_table(size_t count, const std::function<kernels::Label(size_t)>& label,
                       at::Device device);

/// The words of `label(k)` for the k < `count` that `chosen` holds, without waiting for its device.
at::Tensor pick_label(const at::Tensor& chosen, size_t count,
                      const std::function<kernels::Label(size_t)>& label);

/// The health of a list of tensors, the k-th of which has `label(k)`.
at::Tensor list_health(const Magnitudes& found, int64_t elements,
                       const std::function<kernels::Label(size_t)>& label);

/// The name of a label's first argument, and the subscript of its element at a row-major `index`.
std::string argument_name(const kernels::Label& label);
std::string element_name(const kernels::Label& label, int64_t index);

/// A health that has seen nothing.
at::Tensor empty_health(at::Device device);

/// Adds the healths of all ranks, which are the rows of `records`, and names the culprit's rank.
at::Tensor merge_ranks_healths(const at::Tensor& records);
at::Tensor health_across(const Group& group, const at::Tensor& own);

/// Adds the counts and keeps the earlier culprit.
at::Tensor add_healths(const at::Tensor& earlier, const at::Tensor& later);
at::Tensor sum_healths(const std::vector<at::Tensor>& healths);

/// Waits for the device.
std::string describe(const at::Tensor& health);

}  // namespace rlguard::ops
