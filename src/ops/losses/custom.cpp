// The losses that extensions define. One operator serves them all.
#include "ops/losses/custom.h"

#include <cmath>
#include <list>
#include <mutex>

#include "generated/losses.h"
#include "runtime/faults.h"

namespace rlguard {
namespace {

struct Defined : LossDefinition {
  int64_t id;
  int fault_log;
};

std::mutex definitions_mutex;
std::list<Defined> definitions;  // The newest first.

}  // namespace

int64_t ops::id_of_loss(std::string_view name) {
  return static_cast<int64_t>(std::hash<std::string_view>()(name) >> 1);
}

const LossDefinition* ops::find_loss(int64_t id) {
  const std::scoped_lock lock(definitions_mutex);
  const auto found = std::ranges::find(definitions, id, &Defined::id);
  return found != definitions.end() ? &*found : nullptr;
}

int64_t define_loss(LossDefinition definition) {
  const auto check_name = [](const std::string& name) {
    const auto fits = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
    TORCH_CHECK_VALUE(
        !name.empty() && std::ranges::all_of(name, fits),
        "CustomLoss: a name must consist of letters, digits and underscores, but got '", name, "'");
  };
  check_name(definition.names.loss);
  std::ranges::for_each(definition.names.inputs, check_name);
  const std::scoped_lock lock(definitions_mutex);
  const int64_t id = ops::id_of_loss(definition.names.loss);
  const int fault_log = ops::fault_log_of(definition.names.loss);
  definitions.push_front({std::move(definition), id, fault_log});
  return id;
}

Loss call_loss(int64_t id, const std::vector<at::Tensor>& inputs, const Mask& mask,
               std::vector<double> params, const AggregateOptions& options) {
  const auto input = [&](size_t k) { return k < inputs.size() ? inputs[k] : at::Tensor(); };
  const auto [value, valid, first, second, third, health, divisor, counts, factors] =
      ops::call_custom_loss(input(0), input(1), input(2), input(3), id, std::move(params), mask,
                            options.reduction, options.denominator.number(),
                            options.denominator.tensor(), options.on_nonfinite, options.offsets);
  Loss loss{value, valid, {}, Health(health)};
  const at::Tensor metrics[] = {first, second, third};
  const std::vector<std::string>& names = ops::find_loss(id)->names.metrics;
  for (size_t k = 0; k < names.size(); ++k) loss.metrics.emplace(names[k], metrics[k]);
  return loss;
}

ops::Tensors ops::forward(const CustomLossCall& call) {
  const auto* definition = static_cast<const Defined*>(find_loss(call.id));
  if (definition == nullptr)
    call.refuse("id", "be that of a loss whose library is loaded", std::to_string(call.id));
  const LossNames& names = definition->names;
  call.speak_for(names.loss, definition->fault_log);

  c10::SmallVector<Input, LossDefinition::kMaxInputs> inputs{
      call.tensor(names.inputs[0].c_str(), Kinds::kFloating, call.x0)};
  const std::optional<at::Tensor> others[] = {call.x1, call.x2, call.x3};
  for (size_t k = 1; k < names.inputs.size(); ++k) {
    const Input other =
        call.tensor(names.inputs[k].c_str(), Kinds::kNumeric, others[k - 1].value_or(at::Tensor()));
    inputs.push_back(call.per_token_or_row(other, inputs[0]));
  }
  const std::vector<double> given = call.params.value_or(definition->defaults);
  if (given.size() != names.params.size())
    call.refuse("params", c10::str("be ", names.params.size(), " numbers"),
                std::to_string(given.size()));
  for (size_t k = 0; k < given.size(); ++k) {
    if (std::isnan(given[k])) call.refuse(names.params[k], "be a number", "nan");
  }

  LossJob job(call, inputs);
  double params[LossDefinition::kMaxParams + 1];  // The last holds the reduction.
  definition->pack(given.data(), job.reduction(), params);
  const auto metrics = static_cast<int>(names.metrics.size());
  Tensors results = job.run(*definition->loss, *definition->gradient, params, metrics, 0);
  if (!call.is_backward())
    results.insert(results.begin() + 2 + metrics, LossDefinition::kMaxMetrics - metrics,
                   at::Tensor());
  return results;
}

ops::Tensors ops::backward(const CustomLossCall& call) { return forward(call); }

}  // namespace rlguard
