// Operators through which the Python package shares logic that runs no formula.
#include <torch/library.h>

#include "ops/losses/custom.h"
#include "rlguard/faults.h"
#include "rlguard/ranks.h"
#include "runtime/faults.h"
#include "runtime/health.h"
#include "runtime/merging.h"
#include "runtime/run.h"

namespace rlguard::bindings {
namespace {

using Tensors = std::vector<at::Tensor>;
using Name = std::optional<std::string>;

/// Item k is the next `lengths[k]` tensors.
Tensors merge_flat(at::TensorList tensors, at::IntArrayRef kinds, at::IntArrayRef lengths,
                   at::ArrayRef<double> corrections, const std::vector<std::string>& names,
                   const Name& group) {
  std::vector<ops::MergeItem> items;
  for (size_t k = 0; k < kinds.size(); ++k) {
    items.push_back({static_cast<ops::MergeItem::Kind>(kinds[k]),
                     tensors.slice(0, lengths.at(k)).vec(), corrections.at(k), names.at(k)});
    tensors = tensors.slice(lengths[k]);
  }
  ops::merge_across(items, Group::named(group));
  Tensors merged;
  for (const ops::MergeItem& item : items)
    merged.insert(merged.end(), item.tensors.begin(), item.tensors.end());
  return merged;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rlguard, library) {
  library.def("_health_add(Tensor earlier, Tensor later) -> Tensor", ops::add_healths);
  library.def("_health_text(Tensor record) -> str",
              [](const at::Tensor& record) { return Health(record).str(); });
  library.def("_faults_set_max(int calls) -> int", set_max_bad_calls);
  library.def("_faults_report() -> ()", ops::report_arrived_faults);
  library.def("_faults_reset() -> ()", reset_faults);
  library.def(
      "_loss_definition(str name) -> (int id, str[] inputs, str[] params, float[] defaults, str[] "
      "metrics)",
      [](const std::string& name) {
        const ops::DefinedLoss& loss = ops::find_loss(name);
        return std::tuple(loss.id, loss.names.inputs, loss.names.params, loss.defaults,
                          loss.names.metrics);
      });
  library.def(
      "_ranks_merge(Tensor[] tensors, int[] kinds, int[] lengths, float[] corrections, str[] "
      "names, str? group) "
      "-> Tensor[]",
      merge_flat);
  library.def(
      "_global_denominator(Tensor[] masks, str? group, str reduction, bool averaged, Tensor[] "
      "offsets) -> Tensor",
      [](at::TensorList masks, const Name& group, const std::string& reduction, bool averaged,
         at::TensorList offsets) {
        return global_denominator(masks.vec(), Group::named(group),
                                  {reduction, averaged, offsets.vec()});
      });
  library.def("_build_backend_of(Tensor data) -> str", [](const at::Tensor& data) {
    const kernels::Backend* backend = ops::backend_for(data);
    return std::string(backend != nullptr ? backend->name : "portable");
  });
}

}  // namespace rlguard::bindings
