// The arguments that operations over a vocabulary share.
#pragma once

#include "runtime/call.h"

namespace rlguard::ops {

/// A number, `absent` if there is none, or a tensor: one value for all rows of `logits`, or one for
/// each, with or without a last dimension of 1.
Input row_setting(const Call& call, const Setting& given, Kinds kinds, double absent,
                  const Input& logits);

/// A float64 tensor, or a number that float32 would round to 0 or infinity, or hold with few
/// digits.
bool needs_float64(const Input& temperature);

/// For a backward pass: masks out the rows that get no gradient. `marks` is positive in a valid
/// row, NaN in a bad one and 0 in a masked one. Unlike `valid`, it is not the caller's to change.
void keep_rows_with_gradient(Job& job, const at::Tensor& marks);

/// Room for `count` values for each row, which become the job's next row outputs.
at::Tensor add_row_state(Job& job, int count);

/// Room for each row's gradient of a setting, in a dtype in which they can be added up.
at::Tensor room_for_row_gradients(const Job& job);

/// Adds those up into `gradient`, which has the setting's shape.
void sum_row_gradients(const at::Tensor& rows, const at::Tensor& gradient);

/// `target.scatter_add_(-1, index, values)` and `target.index_add_(0, index, rows)`, without the
/// atomic additions whose order would change from run to run on CUDA.
void add_along_rows(const at::Tensor& target, const at::Tensor& index, const at::Tensor& values);
void add_to_rows(const at::Tensor& target, const at::Tensor& index, const at::Tensor& rows);

}  // namespace rlguard::ops
