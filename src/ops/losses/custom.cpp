// The losses that extensions define. One operator serves them all.
#include "ops/losses/custom.h"

#include <cmath>
#include <list>
#include <mutex>
#include <set>

#include "generated/losses.h"
#include "runtime/faults.h"

namespace rlguard {
namespace {

using ops::DefinedLoss;

std::mutex definitions_mutex;
std::list<DefinedLoss> definitions;  // The newest first.

const std::string& name_of(const DefinedLoss& loss) { return loss.names.loss; }

template <class Key, class KeyOf>
const DefinedLoss& find_by(const Key& key, KeyOf key_of) {
  const std::scoped_lock lock(definitions_mutex);
  const auto found = std::ranges::find(definitions, key, key_of);
  TORCH_CHECK_VALUE(
      found != definitions.end(),
      "custom_loss: name must be that of a CustomLoss whose library is loaded, but got '", key,
      "'");
  TORCH_CHECK_VALUE(found->mistake.empty(), found->mistake);
  return *found;
}

void check_names(const LossNames& names) {
  std::set<std::string> taken{"mask", "reduction", "denominator", "on_nonfinite", "offsets"};
  for (const auto& each : {std::vector{names.loss}, names.inputs, names.params, names.metrics}) {
    for (const std::string& name : each) {
      const auto fits = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
      TORCH_CHECK_VALUE(
          !name.empty() && std::ranges::all_of(name, fits) && taken.insert(name).second,
          "CustomLoss: each name must consist of letters, digits and underscores, and differ from "
          "the others and from the options of a loss, but got '",
          name, "'");
    }
  }
}

}  // namespace

const DefinedLoss& ops::find_loss(const std::string& name) { return find_by(name, name_of); }

int64_t define_loss(LossDefinition definition) {
  const std::scoped_lock lock(definitions_mutex);
  const std::string name = definition.names.loss;
  const std::string key = c10::str(name, " ", std::ranges::count(definitions, name, name_of));
  DefinedLoss& loss = definitions.emplace_front(
      DefinedLoss{std::move(definition), static_cast<int64_t>(std::hash<std::string>()(key) >> 1)});
  try {
    check_names(loss.names);
    loss.fault_log = ops::fault_log_of("custom " + name);
  } catch (const c10::Error& error) {
    loss.mistake = error.what_without_backtrace();
  }
  return loss.id;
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
  const std::vector<std::string>& names = find_by(id, &DefinedLoss::id).names.metrics;
  for (size_t k = 0; k < names.size(); ++k) loss.metrics.emplace(names[k], metrics[k]);
  return loss;
}

ops::Tensors ops::forward(const CustomLossCall& call) {
  const DefinedLoss* definition = &find_by(call.id, &DefinedLoss::id);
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
