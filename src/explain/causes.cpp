#include "explain/causes.h"

#include <ATen/ExpandUtils.h>
#include <fmt/format.h>

namespace rlguard::explanation {
namespace {

/// "aten::log_" is "log".
std::string short_name(std::string_view operation) {
  operation.remove_prefix(operation.rfind(':') + 1);
  if (operation.ends_with('_')) operation.remove_suffix(1);
  return std::string(operation);
}

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

/// The values of a call's arguments at the first bad place of `result`, if they broadcast to it.
std::vector<double> operands(const Evidence& call, const at::Tensor& result) {
  const at::Tensor place = result.isfinite().flatten().to(at::kByte).argmin();
  std::vector<double> values;
  for (const c10::IValue& argument : call.arguments) {
    if (argument.isDouble() || argument.isInt()) values.push_back(argument.toScalar().toDouble());
    if (!argument.isTensor() || !is_plain(argument.toTensor())) continue;
    const at::Tensor& tensor = argument.toTensor();
    if (!at::is_expandable_to(tensor.sizes(), result.sizes())) break;
    values.push_back(tensor.expand(result.sizes()).take(place.to(tensor.device())).item<double>());
  }
  values.resize(2, math::kNan);
  return values;
}

/// The largest size that the call gives in float64, if all that is finite.
std::optional<double> true_peak(const Evidence& call) {
  if (is_one_of(short_name(call.op.schema().name()), {"_to_copy", "copy"})) {
    Summary given;
    for (const c10::IValue& argument : call.arguments) {
      if (argument.isTensor() && is_readable(argument.toTensor()))
        given.add(Summary::of(argument.toTensor()));
    }
    return given.peak();
  }
  torch::jit::Stack stack = call.arguments;
  for (c10::IValue& argument : stack) {
    if (argument.isTensor() && is_readable(argument.toTensor()))
      argument = argument.toTensor().to(at::kDouble, false, /*copy=*/true);
  }
  try {
    call.op.callBoxed(stack);
  } catch (const std::exception&) {
    return {};  // Not every kernel has float64.
  }
  Summary made;
  for (const c10::IValue& result : stack) {
    each_tensor(result, [&](const at::Tensor& tensor) {
      if (is_readable(tensor)) made.add(Summary::of(tensor));
    });
  }
  return made.count > 0 && made.bad() == 0 ? std::optional(made.peak()) : std::nullopt;
}

Cause overflow(const Evidence& call, bool is_backward, std::optional<double> peak) {
  const at::ScalarType dtype = call.result.scalar_type();
  const std::string too_large =
      "look for what made the inputs so large: a weight that has grown, a missing clamp before "
      "an exponential, or too high a learning rate";
  if (!peak) return {"overflow: the result does not fit in " + dtype_name(dtype), too_large};
  const double largest = dtype == at::kHalf ? 65504 : math::kLargest<float>;
  const std::string what =
      *peak > largest ? fmt::format("overflow: the result reaches {:.3g}, and {} ends at {:.5g}",
                                    *peak, dtype_name(dtype), largest)
                      : fmt::format("overflow or underflow in {} on the way to a result of {:.3g}",
                                    dtype_name(dtype), *peak);
  if (dtype != at::kHalf) return {what, too_large};
  if (*peak > math::kLargest<float>)
    return {what + "; neither bfloat16 nor float32 would have held it", too_large};
  return {what + "; bfloat16 or float32 would have held it",
          fmt::format("{}run this module in bfloat16 or float32",
                      is_backward ? "lower the loss scale, or " : "")};
}

/// Of a function of one element, or of its slope, at `x` and for two arguments `y`.
std::optional<Cause> singularity(const std::string& name, double x, double y, bool of_slope) {
  const bool is_log = is_one_of(name, {"log", "log2", "log10", "log1p"});
  if (name == "log1p") x += 1;
  const bool is_root = is_one_of(name, {"sqrt", "rsqrt"}) || (name == "pow" && y < 1 && y != 0);
  if ((is_log || is_root) && x < 0) {
    return Cause{
        fmt::format("{} of a negative number, {:.3g}", name, x),
        "clamp the argument from below; a variance from E[x^2] - E[x]^2 can round below 0"};
  }
  if (is_log && x == 0) {
    return Cause{"log of 0",
                 "stay in logs: use log_softmax, logsigmoid, rlguard.log1mexp or "
                 "rlguard.tanh_normal_log_prob, or else clamp the argument from below"};
  }
  if (is_root && x == 0) {
    return Cause{name + (of_slope ? " at 0, where its slope is infinite" : " at 0"),
                 "add an epsilon under the root, or use rlguard.l2_normalize or rlguard.whiten"};
  }
  if ((name == "div" && y == 0) || (name == "reciprocal" && x == 0)) {
    return Cause{name == "div" && x == 0 ? "0/0" : "division by 0",
                 "keep the divisor from 0 (in float16, an epsilon under 6e-8 is itself 0), or use "
                 "rlguard.masked_mean, whiten or l2_normalize"};
  }
  if (is_one_of(name, {"acos", "asin", "atanh"}) && std::abs(x) >= 1) {
    return Cause{fmt::format("{} at {:.9g}, at or beyond the end of its domain", name, x),
                 "clamp the argument; for a squashed action, keep the sample from before the tanh"};
  }
  return {};
}

Cause plain_cause(const Evidence& call, bool is_backward, const Evidence* forward) {
  const std::string name = short_name(call.op.schema().name());
  Summary given;
  for (const c10::IValue& argument : call.arguments) {
    each_tensor(argument, [&](const at::Tensor& tensor) {
      if (is_readable(tensor)) given.add(Summary::of(tensor));
    });
  }
  const std::optional<double> peak = true_peak(call);
  if (is_softmax(name) && !is_backward && given.has_inf() && !peak) {
    return {
        "a fully masked softmax row: all its scores are -inf",
        "leave each row one position to attend to, or mask with the dtype's lowest finite value"};
  }
  if (forward != nullptr) {
    const std::vector<double> at = operands(*forward, call.result);
    if (auto cause = singularity(short_name(forward->op.schema().name()), at[0], at[1], true))
      return *cause;
  }
  const std::vector<double> at = operands(call, call.result);
  if (auto cause = singularity(name, at[0], at[1], false)) return *cause;
  if (given.has_inf() && !peak) {
    if (name == "sub" && !is_backward) {
      return {
          "inf - inf, from a -inf that was meant as a mask: in padded log-probs, or in a row of "
          "logits with no allowed choice",
          "leave each row of logits one choice. Replace padding with `where` before this "
          "operation, or pass the mask to rlguard's call for this formula"};
    }
    return {is_product(name) ? "0 x inf: a product with a mask does not remove an infinity"
                             : "inf - inf, or 0 x inf, from a -inf that was meant as a mask",
            "replace the masked values with `where` before this operation, or pass the mask to "
            "rlguard's call for this formula"};
  }
  if (peak || !call.result.isnan().any().item<bool>()) return overflow(call, is_backward, peak);
  if (is_one_of(name, {"mean", "var", "std", "var_mean", "std_mean"}) ||
      name.starts_with("nll_loss")) {
    return {"0/0: too few values to average",
            "use rlguard.masked_mean, masked_stats or aggregate, which give 0 for too few"};
  }
  return {"the operator gave NaN for these inputs", "check them against its domain"};
}

}  // namespace

bool is_softmax(std::string_view operation) {
  return operation.find("softmax") != std::string::npos ||
         operation.find("attention") != std::string::npos;
}

bool is_product(std::string_view operation) { return short_name(operation) == "mul"; }

std::string dtype_name(at::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

Cause cause_of(const Evidence& call, bool is_backward, const Evidence* forward) {
  Cause cause = plain_cause(call, is_backward, forward);
  if (!is_backward) return cause;
  const std::vector<double> at = operands(call, call.result);
  const bool was_bad = forward != nullptr && forward->result.defined();
  const bool has_zero_gradient = call.op.hasTag(at::Tag::pointwise) && at[0] == 0;
  if (!was_bad && !has_zero_gradient) return cause;
  if (was_bad) cause = plain_cause(*forward, false, nullptr);
  return {
      fmt::format("0 x inf through `where` or a mask. The loss does not use this value, but its "
                  "derivative is still taken, and is not finite: {}",
                  cause.what),
      "mask the operator's input as well as its result: `where(mask, f(where(mask, x, 1)), 0)`"};
}

}  // namespace rlguard::explanation
