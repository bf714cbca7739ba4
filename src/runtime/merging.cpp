#include "runtime/merging.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>

#include "backends/portable/records.h"
#include "core/tensors.h"
#include "rlguard/math/moments.h"
#include "runtime/health.h"

namespace rlguard::ops {
namespace {

using portable::Lanes;

/// In all that follows, tensors are int64 or float64, with a first dimension for the ranks.
math::Moments<Lanes> merged(const math::Moments<Lanes>& each) {
  const Lanes none = each.count.tensor.mul(0);
  const auto full = math::map_fields<math::Moments<Lanes>, Lanes>(
      each, [&](const Lanes& x) { return Lanes(x.tensor.expand_as(none.tensor)); });
  const auto whole = portable::merge_all(
      math::Record<Lanes, math::Moments<Lanes>>{{none, each.count, none, none}, full});
  return math::zero_if_unused(whole.state, whole.counts.used);
}

Tensors merge_stats(const Tensors& all, double correction) {
  const Lanes count = all[0].to(at::kDouble), deviation = all[2];
  // From the deviation, since the variance may have saturated.
  math::Moments<Lanes> each = math::moments_of<Lanes>(count, all[1], Lanes(0.0));
  each = math::in_unit(each, min(each.unit, unit_for(deviation)));
  each.squares = (deviation * each.unit) * (deviation * each.unit) * (count - Lanes(correction));
  each.low = all[5];
  each.high = all[6];
  const math::Moments<Lanes> whole = merged(each);
  // A propagated NaN may come from a rank that used nothing, and shows in its sum. That of "guard"
  // does not, and stands only if no rank used anything.
  const at::Tensor poison = all[4].mul(0).sum(0), count_of_all = all[0].sum(0);
  const at::Tensor or_dead = at::where(count_of_all.gt(0), poison, all[1].mul(0).sum(0));
  Tensors results{count_of_all};
  for (const Lanes& x :
       {mean_of(whole), deviation_of(whole, correction), variance_of(whole, correction),
        Lanes(all[4].sum(0)), whole.low, whole.high}) {
    results.push_back(x.tensor.add(or_dead));
  }
  results[4] = all[4].sum(0);
  return results;
}

Tensors merge_running(const Tensors& all) {
  const math::Moments<Lanes> whole =
      merged(math::moments_of<Lanes>(all[0].to(at::kDouble), all[1], all[2]));
  const at::Tensor wraps = all[0].to(at::kDouble).sum(0).ge(0x1p63);
  return {all[0].sum(0).masked_fill(wraps, INT64_MAX), mean_of(whole).tensor,
          variance_of(whole, 0).tensor};
}

Tensors merge_means(const Tensors& all) {
  const at::Tensor count = all[0].sum(0);
  const at::Tensor shares = at::where(count.gt(0), all[0].to(at::kDouble).div(count), 0);
  Tensors results{count};
  // A rank with nothing to count may give the NaN of an empty mean, which stands if all have
  // nothing.
  const at::Tensor ignored = shares.eq(0).logical_and(count.gt(0));
  for (size_t k = 1; k < all.size(); ++k)
    results.push_back(all[k].mul(shares).masked_fill(ignored, 0).sum(0));
  return results;
}

Tensors merge_item(const MergeItem& item, const Tensors& all) {
  switch (item.kind) {
    case MergeItem::kHealth:
      return {merge_ranks_healths(all[0])};
    case MergeItem::kStats:
      return merge_stats(all, item.correction);
    case MergeItem::kRunning:
      return merge_running(all);
    case MergeItem::kMeans:
      return merge_means(all);
    default:
      return {all[0].sum(0)};
  }
}

void check(const MergeItem& item) {
  for (const at::Tensor& tensor : item.tensors) {
    TORCH_CHECK_VALUE(tensor.defined() || item.kind == MergeItem::kHealth,
                      "merge_across: items must hold tensors, but got an undefined one");
    TORCH_CHECK_VALUE(item.kind != MergeItem::kMeans || tensor.dim() == 0,
                      "merge_across: metrics and their count must be 0-dim tensors, but got shape ",
                      tensor.sizes());
  }
}

/// The kinds, shapes and names, which all ranks must share.
std::string outline_of(const std::vector<MergeItem>& items) {
  constexpr const char* kKinds[] = {"Health", "Stats", "RunningStats", "Means", "Tensor"};
  std::string outline;
  for (const MergeItem& item : items) {
    outline += c10::str(outline.empty() ? "" : ", ", kKinds[item.kind],
                        item.kind == MergeItem::kMeans ? "(" + item.names + ")"
                                                       : c10::str(item.tensors[0].sizes()));
  }
  return outline;
}

/// Gathers the words of all ranks, with a hash of the outline. The padding lets ranks that differ
/// by some metrics still meet in the collective, and so all get the error.
at::Tensor gather_alike(const Group& group, Tensors words, const std::string& outline) {
  constexpr int64_t kPadding = 1024;
  int64_t count = 0;
  for (const at::Tensor& some : words) count += some.numel();
  const auto hash = static_cast<int64_t>(std::hash<std::string>()(outline));
  words.push_back(words[0].new_full({kPadding - count % kPadding}, hash));
  at::Tensor gathered = group.gather(at::cat(words));
  TORCH_CHECK_VALUE(group.size() == 1 || gathered.select(1, -1).eq(hash).all().item<bool>(),
                    "merge_across: items must have the same kinds, shapes and metric names on all "
                    "ranks, but rank ",
                    group.rank(), " has ", outline, " and another has not");
  return gathered;
}

}  // namespace

void merge_across(std::vector<MergeItem>& items, const Group& group) {
  if (items.empty()) return;
  std::ranges::for_each(items, check);
  const c10::NoGradGuard no_grad;
  at::Device home = at::kCPU;
  for (MergeItem& item : items) {
    if (item.tensors[0].defined() && home.is_cpu()) home = item.tensors[0].device();
  }
  const auto wide = [](const at::Tensor& tensor) {
    return tensor.is_floating_point() ? at::kDouble : at::kLong;
  };
  Tensors words;
  for (MergeItem& item : items) {
    if (!item.tensors[0].defined()) item.tensors[0] = empty_health(home);
    for (size_t k = 0; k < item.tensors.size(); ++k) {
      at::Tensor& tensor = item.tensors[k];
      const bool is_mean = item.kind == MergeItem::kMeans && k > 0;
      if (is_mean && !tensor.is_floating_point()) tensor = tensor.to(at::kFloat);
      words.push_back(tensor.reshape({-1}).to(home, wide(tensor)).view(at::kLong));
    }
  }
  const at::Tensor gathered = gather_alike(group, words, outline_of(items));

  const portable::ConstantScope constants(at::TensorOptions(home).dtype(at::kDouble));
  int64_t next = 0;
  for (MergeItem& item : items) {
    Tensors all;
    for (const at::Tensor& own : item.tensors) {
      at::DimVector sizes(own.sizes());
      sizes.insert(sizes.begin(), group.size());
      all.push_back(gathered.narrow(1, next, own.numel()).view(wide(own)).reshape(sizes));
      next += own.numel();
    }
    const Tensors results = merge_item(item, all);
    for (size_t k = 0; k < results.size(); ++k) {
      at::Tensor& own = item.tensors[k];
      const double largest = largest_of(own.scalar_type());
      const bool saturates = own.is_floating_point() &&
                             (item.kind == MergeItem::kStats || item.kind == MergeItem::kRunning);
      // A sum of bools is a count.
      own = (saturates ? results[k].clamp(-largest, largest) : results[k])
                .to(own.device(), own.scalar_type() == at::kBool ? at::kLong : own.scalar_type());
    }
  }
}

}  // namespace rlguard::ops
