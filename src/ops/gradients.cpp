// The scan of a list of tensors, and the clipping that stands on it.
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/hash.h>
#include <fmt/format.h>

#include "backends/common/summary.h"
#include "core/services.h"
#include "generated/gradients.h"
#include "ops/scan_format.h"
#include "runtime/faults.h"
#include "runtime/health.h"
#include "runtime/tensor_list.h"

namespace rlguard::ops {
namespace {

/// The norm `peak * sqrt(energy)`, in parts that cannot overflow.
struct Norm {
  at::Tensor peak, energy;

  /// Of all the elements of `parts`, which have one dimension.
  static Norm of(const Norm& parts) {
    const at::Tensor peak = parts.peak.abs().max();
    const at::Tensor ratios = at::where(peak.gt(0), parts.peak.div(peak), 0);
    return {peak, parts.energy.mul(ratios.square()).sum()};
  }

  at::Tensor value() const { return peak.abs().mul(energy.sqrt()); }
};

class ListScan {
 public:
  /// `element` is how a tensor without a name is called, with a place for its number.
  ListScan(const Call& call, const char* name, const char* element, at::TensorList tensors,
           const std::optional<std::vector<std::string>>& names)
      : guard_(call.guard()), element_(element), tensors_(tensors), names_(names) {
    if (tensors_.empty()) call.refuse(name, "hold a tensor", "an empty list");
    if (names.has_value() && names->size() != tensors_.size()) {
      call.refuse("names", fmt::format("name each of the {} tensors", tensors_.size()),
                  fmt::format("{} names", names->size()));
    }
    for (size_t k = 0; k < tensors_.size(); ++k) {
      check_type(guard_.operation, name_of(k), Kinds::kFloating, tensors_[k]);
    }
  }

  const Guard& guard() const { return guard_; }

  std::string name_of(size_t k) const {
    return names_.has_value() ? (*names_)[k] : fmt::format(fmt::runtime(element_), k);
  }

  at::Tensor health(const Magnitudes& found) const {
    return list_health(found, elements(), [&](size_t k) { return label(k); });
  }

  /// Whether `summarize` can stand in for dozens of small ATen kernels.
  bool has_summary_kernel() const {
    const kernels::Backend* backend = backend_for(tensors_[0]);
    return backend != nullptr && backend->summarize != nullptr &&
           std::ranges::all_of(
               tensors_, [&](const at::Tensor& t) { return t.device() == tensors_[0].device(); });
  }

  /// Scans the list, and fills in `norm`, `health` and what `summary` points to.
  void summarize(kernels::Summary summary, const at::Tensor& norm, const at::Tensor& health) const {
    const c10::DeviceGuard device_guard(norm.device());
    const kernels::Backend& backend = *backend_for(norm);
    const at::Tensor records = norm_records(backend, tensors_);
    const at::Tensor labels =
        label_table(tensors_.size(), [&](size_t k) { return label(k); }, norm.device());
    summary.records = static_cast<const math::Magnitudes*>(records.const_data_ptr());
    summary.count = std::ssize(tensors_);
    summary.elements = elements();
    summary.labels = labels.const_data_ptr<int64_t>();
    summary.largest = largest_of(norm.scalar_type());
    summary.norm = norm.mutable_data_ptr();
    summary.health = health.mutable_data_ptr<int64_t>();
    TorchServices services(norm.device());
    backend.summarize(summary, services);
    raise_if_asked(guard_, health);
  }

 private:
  int64_t elements() const {
    int64_t count = 0;
    for (const at::Tensor& tensor : tensors_) count += tensor.numel();
    return count;
  }

  kernels::Label label(size_t k) const {
    return label_of(guard_.operation, name_of(k), tensors_[k], guard_.raises);
  }

  Guard guard_;
  const char* element_;
  at::TensorList tensors_;
  const std::optional<std::vector<std::string>>& names_;
};

/// Leaves out the tensors that another rank counts.
Norm own_parts(const Magnitudes& found, const std::vector<int64_t>& copies) {
  Norm parts{found.sizes[Magnitudes::kPeak], found.sizes[Magnitudes::kEnergy]};
  if (copies.empty()) return parts;
  return {parts.peak.index_fill(0, sent(copies, parts.peak.device()), 0), parts.energy};
}

/// One collective merges the norms and the healths.
void join_ranks(const Group& group, Norm& norm, at::Tensor& health) {
  if (!group.name().has_value()) return;
  const at::Tensor own = at::stack({norm.peak, norm.energy}).to(at::kDouble).view(at::kLong);
  const at::Tensor all = group.gather(at::cat({own, health}));
  const at::Tensor norms = all.slice(1, 0, 2).view(at::kDouble);
  norm = Norm::of({norms.select(1, 0), norms.select(1, 1)});
  health = merge_ranks_healths(all.slice(1, 2));
}

}  // namespace

Tensors forward(const ScanTensorsCall& call) {
  const ListScan scan(call, "tensors", "tensors[{}]", call.tensors, call.names);
  const bool guards = scan.guard().policy == math::Policy::kGuard;
  const at::Tensor& first = call.tensors[0];
  const at::ScalarType dtype = widest_dtype(first.device());
  if (first.is_meta() || scan.has_summary_kernel()) {
    const int64_t count = std::ssize(call.tensors);
    const at::Tensor sizes = new_tensor(first, {kScanSizes, count}, dtype);
    const at::Tensor counts = new_tensor(first, {Magnitudes::kCounts, count}, at::kLong);
    const at::Tensor norm = new_tensor(first, {}, dtype);
    const at::Tensor health = new_tensor(first, {kernels::kHealthWords}, at::kLong);
    if (!first.is_meta()) {
      scan.summarize({.sizes = sizes.mutable_data_ptr<double>(),
                      .counts = counts.mutable_data_ptr<int64_t>(),
                      .guards = guards},
                     norm, health);
    }
    return {sizes, counts, norm, health};
  }
  const Magnitudes found = scan_norms(call.tensors);
  const Norm each{found.sizes[Magnitudes::kPeak], found.sizes[Magnitudes::kEnergy]};
  const at::Tensor total = Norm::of(each).value();
  const at::Tensor health = scan.health(found);
  health[kernels::kSaturated].copy_(total.isinf());
  raise_if_asked(scan.guard(), health);
  const at::Tensor sizes = at::stack(
      {each.peak, found.sizes[Magnitudes::kRunnerUp], found.norm().clamp_max(largest_of(dtype))});
  // A size of 0 beside bad elements would read as a quiet gradient.
  if (guards) {
    const at::Tensor lost = found.faults().any(0);
    total.masked_fill_(total.eq(0).logical_and(lost.any()), math::kNan);
    sizes.masked_fill_(each.peak.eq(0).logical_and(lost), math::kNan);
  }
  return {sizes, found.counts.contiguous(), total.clamp_max(largest_of(dtype)), health};
}

Tensors forward(const ClipGradNormInPlaceCall& call) {
  const ListScan scan(call, "gradients", "parameters[{}].grad", call.gradients, call.names);
  const at::TensorList gradients = call.gradients;
  const double limit = call.max_norm;
  bool float64 = false;
  size_t signature = 0;
  for (size_t k = 0; k < gradients.size(); ++k) {
    if (!gradients[k].is_meta()) signature = c10::hash_combine(signature, gradients[k].numel());
    float64 = float64 || gradients[k].scalar_type() == at::kDouble;
    if (!gradients[k].is_contiguous_or_false())
      call.check_writable({gradients[k], scan.name_of(k).c_str()});
  }
  const auto copies = call.copies.value_or(std::vector<int64_t>());
  for (const int64_t k : copies) {
    if (k < 0 || k >= std::ssize(gradients))
      call.refuse("copies", fmt::format("be indices of the {} gradients", gradients.size()),
                  std::to_string(k));
  }
  const at::ScalarType dtype = float64 ? at::kDouble : at::kFloat;
  // After a bad value the step is dropped, whole, so that an optimizer cannot spread it.
  const double bad_root = scan.guard().policy == math::Policy::kPropagate ? 1 : 0;
  call.faults().any_is_most = true;
  if (!call.has_group()) call.faults().log = fault_log_of_list(signature);
  const bool alone = !call.has_group() && copies.empty();
  if (const at::Tensor& first = gradients[0];
      first.is_meta() || (alone && scan.has_summary_kernel())) {
    const at::Tensor norm = new_tensor(first, {}, dtype), root = new_tensor(first, {}, at::kDouble);
    const at::Tensor health = new_tensor(first, {kernels::kHealthWords}, at::kLong);
    if (!first.is_meta()) {
      scan.summarize(
          {.limit = limit, .root = root.mutable_data_ptr<double>(), .bad_root = bad_root}, norm,
          health);
      rescale(gradients, root);
    }
    return {norm, health};
  }

  const Magnitudes found = scan_norms(gradients);
  Norm norm = Norm::of(own_parts(found, copies));
  at::Tensor health = scan.health(found);
  join_ranks(call.group(), norm, health);
  raise_if_asked(scan.guard(), health);

  const at::Tensor good = health[kernels::kBad].eq(0);
  const at::Tensor value = norm.value();
  const at::Tensor root = norm.energy.rsqrt().mul(limit).sqrt().div(norm.peak.sqrt());
  rescale(gradients, at::where(good, at::where(value.gt(limit), root.clamp_max(1), 1), bad_root));
  health[kernels::kSaturated].copy_(good.logical_and(value.gt(largest_of(dtype))));
  return {at::where(good, value.clamp_max(largest_of(dtype)), math::kNan).to(dtype), health};
}

}  // namespace rlguard::ops
