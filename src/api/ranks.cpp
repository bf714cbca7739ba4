#include "rlguard/ranks.h"

#include <ATen/ops/zeros.h>

#include "core/flags.h"
#include "runtime/call.h"
#include "runtime/merging.h"

namespace rlguard {
namespace {

using ops::MergeItem;

/// Turns results into items, and puts the merged items back.
class Unpacker {
 public:
  void operator()(Health* health) {
    add({MergeItem::kHealth, {health->tensor()}},
        [health](const auto& merged) { *health = Health(merged[0]); });
  }

  void operator()(Stats* s) {
    add({MergeItem::kStats,
         {s->count, s->mean, s->std, s->var, s->sum, s->min, s->max},
         s->correction},
        [s](const auto& m) {
          std::tie(s->count, s->mean, s->std, s->var, s->sum, s->min, s->max) =
              std::tie(m[0], m[1], m[2], m[3], m[4], m[5], m[6]);
        });
    (*this)(&s->health);
  }

  void operator()(RunningStats* stats) {
    add({MergeItem::kRunning, {stats->count(), stats->mean(), stats->var()}},
        [stats](const auto& merged) {
          stats->count().copy_(merged[0]);
          stats->mean().copy_(merged[1]);
          stats->var().copy_(merged[2]);
        });
  }

  void operator()(Loss* loss) {
    add_means(loss->metrics, loss->health.used(), nullptr);
    (*this)(&loss->health);
  }

  void operator()(Means* means) { add_means(means->metrics, means->count, &means->count); }

  void operator()(at::Tensor* sum) {
    add({MergeItem::kSum, {*sum}}, [sum](const auto& merged) { *sum = merged[0]; });
  }

  void merge(const Group& group) {
    ops::merge_across(items_, group);
    for (size_t k = 0; k < items_.size(); ++k) setters_[k](items_[k].tensors);
  }

 private:
  using Setter = std::function<void(const std::vector<at::Tensor>&)>;

  void add(MergeItem item, Setter setter) {
    items_.push_back(std::move(item));
    setters_.push_back(std::move(setter));
  }

  void add_means(Metrics& metrics, const at::Tensor& count, at::Tensor* total) {
    MergeItem item{MergeItem::kMeans, {count}};
    for (const auto& [name, value] : metrics) {
      item.tensors.push_back(value);
      item.names += (item.names.empty() ? "" : " ") + name;
    }
    add(std::move(item), [&metrics, total](const auto& merged) {
      if (total != nullptr) *total = merged[0];
      size_t k = 0;
      for (auto& [name, value] : metrics) value = merged[++k];
    });
  }

  std::vector<MergeItem> items_;
  std::vector<Setter> setters_;
};

}  // namespace

void merge_across(const std::vector<Mergeable>& items, const Group& group) {
  Unpacker unpacker;
  for (const Mergeable& item : items) {
    TORCH_CHECK_VALUE(std::visit([](const auto* result) { return result != nullptr; }, item),
                      "merge_across: items must point at results, but got a null pointer");
    std::visit(unpacker, item);
  }
  unpacker.merge(group);
}

at::Tensor global_denominator(const std::vector<at::Tensor>& masks, const Group& group,
                              const DenominatorOptions& options) {
  std::string reduction = options.reduction;
  std::ranges::replace(reduction, '-', '_');
  const bool counts_rows = reduction == "seq_mean_token_mean" || reduction == "seq_mean_token_sum";
  TORCH_CHECK_VALUE(counts_rows || reduction == "token_mean",
                    "global_denominator: reduction must be one of 'token_mean', "
                    "'seq_mean_token_mean', 'seq_mean_token_sum', but got '",
                    options.reduction, "'");
  TORCH_CHECK_VALUE(options.offsets.empty() || options.offsets.size() == masks.size(),
                    "global_denominator: offsets must hold one for each of the ", masks.size(),
                    " masks, but got ", options.offsets.size());
  at::Tensor count = at::zeros({}, at::kLong);
  for (size_t k = 0; k < masks.size(); ++k) {
    ops::check_type("global_denominator", "masks", ops::Kinds::kNumeric, masks[k]);
    // On a device, the loss that is given this mask reports it.
    if (masks[k].is_cpu())
      ops::refuse_non_flags("global_denominator", masks[k], kernels::Culprit::kMask);
    const at::Tensor kept = masks[k].ne(0);
    const Offsets offsets = options.offsets.empty() ? Offsets() : options.offsets[k];
    count = (counts_rows ? masked_stats(kept, kept, {.dim = -1, .offsets = offsets}).count : kept)
                .count_nonzero()
                .add(count);
  }
  return group.gather(count).sum().to(at::kDouble).div(options.averaged ? group.size() : 1);
}

}  // namespace rlguard
