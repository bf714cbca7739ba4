#include "ops/vocabulary/support.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>

namespace rlguard::ops {
namespace {

void check_row_offsets(const Call& call, const Input& ids, const at::Tensor& offsets,
                       const Input& logits) {
  check_type(call.guard().operation, "support_offsets", Kinds::kInteger, offsets);
  if (ids.tensor.dim() != 1)
    call.refuse("support", "be flat when there are offsets", "shape " + shape_text(ids.tensor));
  const c10::SymIntArrayRef sizes = logits.tensor.sym_sizes();
  if (offsets.dim() != 1 ||
      offsets.sym_size(0) != c10::multiply_integers(sizes.slice(0, sizes.size() - 1)) + 1) {
    call.refuse_shape({offsets, "support_offsets"}, "hold one more value than there are rows in",
                      logits);
  }
}

/// A row of ids for each pair of offsets.
at::Tensor padded(const Call& call, const at::Tensor& flat, const at::Tensor& given) {
  const at::Tensor host = given.cpu().to(at::kLong), lengths = host.diff();
  const int64_t count = flat.numel();
  if (host[0].item<int64_t>() != 0 || host[-1].item<int64_t>() != count ||
      host.clamp(0, count).ne(host).any().item<bool>() || lengths.min().item<int64_t>() < 0) {
    call.refuse("support_offsets", c10::str("rise from 0 to the ", count, " ids"), "others");
  }
  const at::Tensor offsets = host.to(flat.device()).unsqueeze(1);
  const at::Tensor places =
      offsets.slice(0, 0, -1).add(at::arange(lengths.max().item<int64_t>(), offsets.options()));
  return at::where(places.lt(offsets.slice(0, 1)), flat.take(places.clamp_max(count - 1)), -1);
}

}  // namespace

Support::Support(const Call& call, const Call::Optional& given, const Call::Optional& offsets,
                 const Input& logits) {
  const Input support = call.tensor("support", Kinds::kNumeric, given, 1);
  const at::Tensor &values = support.tensor, &all = logits.tensor;
  const bool is_flat = offsets.has_value() && offsets->defined();
  if (!values.defined() || values.scalar_type() == at::kBool) {
    if (is_flat) call.refuse("support_offsets", "go with a support of ids", "none");
    if (values.defined() && !broadcasts_over(values, all, all.dim()))
      call.refuse_shape(support, "have the same size, or 1, in each dimension of", logits);
    flags_ = values;
    return;
  }
  // Gymnasium's action masks are int8, and would read as the ids 0 and 1.
  TORCH_CHECK_TYPE(!values.is_floating_point() && values.element_size() > 1, call.guard().operation,
                   ": support must be bool, or ids of at least 16 bits, but got ",
                   dtype_text(values), "; for a mask of numbers, pass `mask != 0`");
  const c10::SymIntArrayRef rows = all.sym_sizes().slice(0, all.dim() - 1);
  if (is_flat) {
    check_row_offsets(call, support, *offsets, logits);
  } else if (values.dim() != all.dim() || values.sym_sizes().slice(0, all.dim() - 1) != rows) {
    call.refuse_shape(support, "hold a row of ids for each row of", logits);
  }
  if (all.is_meta() || all.numel() == 0) return;

  vocabulary_ = all.size(-1);
  at::Tensor ids = values.to(at::kLong);
  if (is_flat) ids = padded(call, ids, *offsets);
  at::DimVector sizes(all.sizes());
  sizes.back() = std::max<int64_t>(ids.size(-1), 1);
  sort(ids.size(-1) > 0 ? ids.reshape(sizes) : ids.new_full(sizes, -1));
}

void Support::sort(const at::Tensor& ids) {
  const at::Tensor sorted = std::get<0>(ids.sort(-1));
  const at::Tensor first = sorted.narrow(-1, 0, 1);
  wild_rows_ = first.lt(-1).logical_or(sorted.narrow(-1, -1, 1).ge(vocabulary_));
  const at::Tensor before = at::cat({first.clamp(-1, -1), sorted.slice(-1, 0, -1)}, -1);
  flags_ = sorted.gt(before).logical_and(wild_rows_.logical_not());
  ids_ = sorted.clamp(0, vocabulary_ - 1);
}

at::Tensor Support::mask() const {
  if (!is_list()) return flags_;
  at::DimVector sizes(ids_.sizes());
  sizes.back() = vocabulary_ + 1;
  return flags_.new_zeros(sizes)
      .scatter(-1, at::where(flags_, ids_, vocabulary_), true)
      .slice(-1, 0, vocabulary_);
}

at::Tensor Support::places_of(const at::Tensor& tokens) const {
  const auto [found, place] = ids_.eq(tokens.unsqueeze(-1)).logical_and(flags_).max(-1);
  return at::where(found, place, -1);
}

void Support::relocate_culprit(const at::Tensor& health) const {
  using kernels::Culprit;
  if (is_known_zero(health, kernels::kBad)) return;
  const at::Tensor key = health[kernels::kCulprit];
  const at::Tensor index = key.floor_divide(Culprit::kPerIndex).clamp_max(ids_.numel() - 1);
  const at::Tensor row = index.floor_divide(ids_.size(-1)),
                   rest = key.remainder(Culprit::kPerIndex);
  const at::Tensor argument = rest.floor_divide(Culprit::kPerArgument);
  const at::Tensor column = ids_.take(index).mul(argument.eq(0));
  const at::Tensor is_wild = wild_rows_.take(row).logical_and(argument.eq(2));
  const at::Tensor relocated = row.mul(vocabulary_)
                                   .add(column)
                                   .mul(Culprit::kPerIndex)
                                   .add(rest)
                                   .sub(is_wild.to(at::kLong), Culprit::kPerArgument);
  key.copy_(at::where(argument.lt(Culprit::kOffsets), relocated, key));
}

}  // namespace rlguard::ops
