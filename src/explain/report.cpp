#include "explain/report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "explain/causes.h"

namespace rlguard::explanation {
namespace {

std::string describe_bad(const Summary& values) {
  std::vector<std::string> parts;
  constexpr const char* kNames[] = {"nan", "inf", "-inf"};
  for (int k = 0; k < 3; ++k) {
    if (values.sizes.faults[k] > 0)
      parts.push_back(fmt::format("{:.0f} {}", values.sizes.faults[k], kNames[k]));
  }
  return fmt::format("{}", fmt::join(parts, " and "));
}

std::string describe_tensor(const at::Tensor& tensor) {
  const Summary values = Summary::of(tensor);
  std::string text = c10::str(dtype_name(tensor.scalar_type()), " ", tensor.sizes());
  if (values.bad() < values.count) {
    const at::Tensor bad = tensor.isfinite().logical_not();
    text += fmt::format(" from {:.4g} to {:.4g}",
                        tensor.masked_fill(bad, math::kInfinity).min().item<double>(),
                        tensor.masked_fill(bad, -math::kInfinity).max().item<double>());
  }
  return values.bad() > 0 ? text + ", with " + describe_bad(values) : text;
}

std::vector<std::string> describe_inputs(const Evidence& call) {
  std::vector<std::string> lines;
  for (size_t k = 0; k < call.arguments.size(); ++k) {
    each_tensor(call.arguments[k], [&](const at::Tensor& tensor) {
      if (is_readable(tensor))
        lines.push_back(call.op.schema().arguments()[k].name() + ": " + describe_tensor(tensor));
    });
  }
  return lines;
}

/// Where the first dimension is the batch's, alone or merged with its tokens or with heads.
std::vector<int64_t> bad_rows(const at::Tensor& tensor, const Evidence& call) {
  if (!tensor.defined() || tensor.dim() == 0 || call.batch.empty() || call.batch[0] == 0) return {};
  const int64_t rows = call.batch[0], size = tensor.size(0);
  const bool has_tokens =
      tensor.dim() <= 2 && call.batch.size() > 1 && size == rows * call.batch[1];
  const bool has_heads = call.op.schema().name().ends_with("bmm") && size % rows == 0;
  if (size != rows && !has_tokens && !has_heads) return {};
  const at::Tensor by_row = has_tokens && call.is_time_major
                                ? tensor.reshape({call.batch[1], rows, -1}).transpose(0, 1)
                                : tensor;
  const at::Tensor found =
      by_row.isfinite().reshape({rows, -1}).all(1).logical_not().nonzero().cpu().contiguous();
  return {found.const_data_ptr<int64_t>(), found.const_data_ptr<int64_t>() + found.numel()};
}

/// An elementwise call without the NaN that it only passed on, if it made bad values besides.
Evidence without_given_nan(const Evidence& call) {
  if (!call.op.hasTag(at::Tag::pointwise) || !call.result.defined()) return call;
  Evidence own = call;
  for (c10::IValue& argument : own.arguments) {
    if (!argument.isTensor() || !is_readable(argument.toTensor())) continue;
    const at::Tensor given = argument.toTensor().isnan();
    if (!given.any().item<bool>()) continue;
    own.result = own.result.masked_fill(given, 1);
    argument = argument.toTensor().masked_fill(given, 1);
  }
  return Summary::of(own.result).bad() > 0 ? own : call;
}

bool is_shaped_like_a_weight(const at::Tensor& tensor, const Model& model) {
  return tensor.defined() && std::ranges::any_of(model.parameters, [&](const auto& item) {
           return std::ranges::is_permutation(item.second.sizes(), tensor.sizes());
         });
}

Explanation located(const char* kind, const Event& event) {
  return {.kind = kind,
          .module = event.module,
          .operation = event.is_backward ? event.differentiated : event.operation};
}

std::string first_bad_place(const at::Tensor& tensor) {
  const at::Tensor bad = tensor.isfinite().logical_not();
  auto rest = bad.flatten().to(at::kByte).argmax().item<int64_t>();
  std::vector<int64_t> place(tensor.dim());
  for (int64_t d = tensor.dim() - 1; d >= 0; rest /= tensor.size(d--))
    place[d] = rest % tensor.size(d);
  return fmt::format("[{}]", fmt::join(place, ", "));
}

Cause bad_weight(const Origin& origin, const Model& model) {
  at::Tensor weight = origin.tensor;  // Which may be a view of it.
  for (const auto* items : {&model.parameters, &model.buffers}) {
    for (const auto& [name, tensor] : *items) {
      if (name == origin.name) weight = tensor;
    }
  }
  return {fmt::format("{} held {} before the step, first at {}", origin.name,
                      describe_bad(Summary::of(weight)), first_bad_place(weight)),
          "go back to a checkpoint with finite weights, and train under rlguard.guard, which "
          "keeps bad gradients from them"};
}

/// `result` is that of the first operator to read it.
Cause bad_input(const at::Tensor& tensor, const at::Tensor& result) {
  const char* cure =
      "repair the data at its source, or leave those values out: rlguard's losses skip them, but "
      "one that enters a model must be replaced first";
  if (!tensor.defined()) return {"an input held bad values before the step", cure};
  const Summary values = Summary::of(tensor);
  std::string what =
      fmt::format("an input of shape {} held {} before the step, first at {}",
                  c10::str(tensor.sizes()), describe_bad(values), first_bad_place(tensor));
  if (result.defined() && result.dim() > 0 && Summary::of(result).bad() < values.bad()) {
    what += fmt::format(". The operator passed on only {}, first at {} of its result",
                        describe_bad(Summary::of(result)), first_bad_place(result));
  }
  if (!tensor.requires_grad() || !tensor.is_leaf()) return {what, cure};
  return {what, c10::str("it requires a gradient, so it may be a weight of another network: pass "
                         "all of them in an nn.ModuleList to have it named. If it is data, ",
                         cure)};
}

/// What a call has made, without the -inf of the masks that it only passed on.
at::Tensor own_result(const Evidence& call) {
  at::Tensor result = without_given_nan(call).result;
  const auto has_mask = [](const c10::IValue& x) {
    return x.isTensor() && is_readable(x.toTensor()) && x.toTensor().isneginf().any().item<bool>();
  };
  if (!result.defined() || !Summary::of(result).has_nan() ||
      std::ranges::none_of(call.arguments, has_mask))
    return result;
  return result.masked_fill(result.isneginf(), 0);
}

}  // namespace

Explanation report(const Origin& origin, const Trace& trace, const Trace& examined,
                   const Model& model) {
  const Unobserved unobserved;
  const Event& event = trace.events[origin.event];
  const auto evidence_of = [&](int k) -> const Evidence* {
    const auto found =
        k < 0 ? examined.evidence.end() : examined.evidence.find(trace.events[k].key);
    return found != examined.evidence.end() ? &found->second : nullptr;
  };
  const Evidence *call = evidence_of(origin.event), *forward = evidence_of(event.forward);
  const at::Tensor result = call != nullptr ? call->result : at::Tensor();

  Explanation told = located(event.is_backward ? "backward" : "forward", event);
  if (call != nullptr) {
    told.source = (forward != nullptr ? forward : call)->source;
    told.inputs = describe_inputs(forward != nullptr ? *forward : *call);
    if (forward != nullptr) {
      for (const std::string& line : describe_inputs(*call))
        told.inputs.push_back(fmt::format("in its derivative, {}'s {}", event.operation, line));
    }
    if (origin.kind != Origin::kWeight &&
        !(event.is_backward && is_shaped_like_a_weight(result, model)))
      told.rows = bad_rows(origin.kind == Origin::kMade ? own_result(*call) : result, *call);
  }

  Cause cause{"a kernel outside PyTorch's operators wrote a bad value into this result",
              "look at the custom kernel that runs right after this line"};
  if (origin.kind == Origin::kWeight) {
    told.kind = "weight";
    told.module = module_of_weight(origin.name);
    cause = bad_weight(origin, model);
  } else if (origin.kind == Origin::kInput) {
    told.kind = "input";
    cause = bad_input(origin.tensor.defined() ? origin.tensor : result, result);
  } else if (origin.kind == Origin::kConstant) {
    cause =
        origin.may_be_mask
            ? Cause{"the -inf that is written here is used, as when a label is a banned token",
                    "mask that position out of the loss, or do not ban it"}
            : Cause{"the code writes NaN or an infinity here, from a Python number or from NumPy",
                    "look at what computed that value"};
  } else if (result.defined()) {
    cause = cause_of(without_given_nan(*call), event.is_backward, forward);
  }
  if (trace.loss_is_finite && told.kind != "backward")
    cause.what +=
        ". A mask or a saturating function hides that from the loss, but in the backward pass 0 x "
        "NaN spoils a gradient";
  told.cause = cause.what;
  told.cure = cause.cure;
  return told;
}

Explanation report(const Difference& difference) {
  Explanation told = located("unrepeatable", difference.event);
  told.cause =
      fmt::format("two runs of the same step differ from here on{}: {}",
                  difference.event.is_backward ? " in the backward pass" : "", difference.text);
  told.cure =
      "check that the step uses the same batch each time, and keeps no state or NumPy generator of "
      "its own. Then suspect the hardware: run `python -m rlguard check` on this node, and the "
      "step on another";
  return told;
}

}  // namespace rlguard::explanation

namespace rlguard {

std::string Explanation::str() const {
  if (kind == "clean" && !cause.empty()) return kind + ": " + cause;
  if (kind == "clean") {
    return "clean: the loss and all gradients are finite, and a second run agreed. If a guard "
           "skipped this step for a large but finite gradient, look for an outlier in the batch. "
           "If this very step was not finite before, suspect the hardware";
  }
  std::string text = kind + ": " + cause;
  const auto add = [&](const char* label, const std::string& value) {
    if (!value.empty()) text += fmt::format("\n  {:<10}{}", label, value);
  };
  add("module", !module           ? "none; it is outside the model"
                : module->empty() ? "the model itself"
                                  : *module);
  add("operator", operation);
  constexpr size_t kShownRows = 16;
  add("rows",
      fmt::format("{}{}",
                  fmt::join(rows.begin(), rows.begin() + std::min(rows.size(), kShownRows), ", "),
                  rows.size() > kShownRows ? fmt::format(", ... ({} in all)", rows.size()) : ""));
  const char* label = "source";
  for (size_t begin = 0; begin < source.size(); label = "") {
    const size_t end = std::min(source.find('\n', begin), source.size());
    add(label, source.substr(begin, end - begin));
    begin = end + 1;
  }
  for (const std::string& input : inputs) add(&input == inputs.data() ? "inputs" : "", input);
  add("cure", cure);
  return text;
}

}  // namespace rlguard
