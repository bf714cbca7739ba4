#include "laws/harness.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd.h>

#include <random>
#include <sstream>

#include "laws/accuracy.h"

namespace rlguard::test {
namespace {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

Shape shape_of(Argument::Extent extent, Shape data) {
  if (data.empty() || extent == Argument::kFull) return data;
  if (extent == Argument::kScalar) return {};
  if (extent == Argument::kPerColumn) return {data.begin() + 1, data.end()};
  data.pop_back();
  if (extent == Argument::kColumn) data.push_back(1);
  return data;
}

at::Tensor ordinary_mask(const Shape& shape) {
  const at::Tensor mask = at::empty(shape, at::kBool);
  const int64_t length = shape.empty() ? 1 : shape.back();
  std::minstd_rand random(static_cast<uint32_t>(length));
  bool* keeps = mask.data_ptr<bool>();
  for (int64_t i = 0; i < mask.numel(); ++i) {
    const bool patterns[] = {i == 0 || random() % 4 != 0, 3 * (i % length) < 2 * length, true,
                             false};
    keeps[i] = patterns[i / length % 4];
  }
  return mask;
}

bool within(double actual, const Bounded& expected, Wide overflow) {
  if (std::abs(actual - expected.value) <= expected.tolerance) return true;
  if (std::isnan(expected.value)) return std::isnan(actual);
  if (std::isinf(expected.value)) return actual == expected.value;
  return !std::isfinite(actual) && std::abs(expected.value) + expected.tolerance > overflow;
}

// An element whose bounds reach past `overflow` may be nonfinite.
AssertionResult matches(const at::Tensor& actual, const ExpectedTensor& expected,
                        Wide overflow = kInf) {
  if (!actual.defined()) return AssertionFailure() << "undefined";
  if (actual.sizes() != expected.shape || actual.scalar_type() != expected.dtype) {
    return AssertionFailure() << actual.scalar_type() << actual.sizes() << " is not "
                              << expected.dtype << at::IntArrayRef(expected.shape);
  }
  const Values values = values_of(actual);
  for (size_t i = 0; i < values.size(); ++i) {
    const Bounded& element = expected.elements[i];
    if (!within(values[i], element, overflow)) {
      return AssertionFailure() << "element " << i << " is " << values[i] << ", not "
                                << element.value << " +- " << element.tolerance;
    }
  }
  return AssertionSuccess();
}

AssertionResult field_matches(const at::Tensor& actual, const ExpectedTensor& expected,
                              bool in_place) {
  AssertionResult verdict = matches(actual, expected);
  if (!verdict) return verdict;
  if (!in_place && !actual.is_contiguous()) return AssertionFailure() << "not contiguous";
  if (!expected.differentiable && actual.requires_grad()) {
    return AssertionFailure() << "requires a gradient";
  }
  return verdict;
}

AssertionResult gradient_matches(const at::Tensor& actual,
                                 const std::optional<ExpectedTensor>& expected) {
  if (expected) return matches(actual, *expected, limits_of(expected->dtype).largest);
  return actual.defined() ? AssertionFailure() << "there should be none" : AssertionSuccess();
}

AssertionResult health_matches(const Health& health, const Expected& expected) {
  const Counts counts = counts_of(health);
  Counts wanted = expected.counts;
  wanted.saturated =
      std::clamp(counts.saturated, wanted.saturated, wanted.saturated + expected.borderline);
  wanted.clamped =
      std::clamp(counts.clamped, wanted.clamped, wanted.clamped + expected.maybe_clamped);
  if (counts != wanted) return AssertionFailure() << counts << " is not " << wanted;
  return expected.culprit.empty() ? AssertionSuccess() : contains(health.str(), expected.culprit);
}

// Gathers the failures of several comparisons into one result.
class Findings {
 public:
  void note(const std::string& what, const AssertionResult& verdict) {
    if (!verdict) text_ += "\n  " + what + ": " + verdict.message();
  }
  AssertionResult verdict() const {
    return text_.empty() ? AssertionSuccess() : AssertionFailure() << text_;
  }

 private:
  std::string text_;
};

void describe(std::ostream& out, const std::string& name, const at::Tensor& tensor) {
  out << "\n  " << name << ": " << tensor.scalar_type() << tensor.sizes() << ", strides "
      << tensor.strides();
  if (tensor.numel() > 16) return;
  out << " =";
  for (const double value : values_of(tensor)) out << " " << value;
}

}  // namespace

Call ordinary_call(const Operation& operation, const Shape& shape, at::ScalarType dtype) {
  Call call;
  for (const Argument& argument : operation.arguments) {
    const uint64_t seed = call.data.size() + 16 * (shape.empty() ? 0 : shape.back());
    const at::Tensor values =
        normal(shape_of(argument.extent, shape), seed).mul_(argument.spread).add_(argument.mean);
    if (argument.step > 0) values.div_(argument.step).round_().mul_(argument.step);
    if (argument.domain != Argument::kAnySign) values.exp_();
    if (argument.domain == Argument::kNegative) values.neg_();
    call.data.push_back(values.to(dtype));
  }
  if (operation.takes_mask) call.mask = ordinary_mask(positions_of(operation, shape));
  return call;
}

void plant(const Operation& operation, Call& call, size_t argument, int64_t row, int64_t column,
           double value) {
  aligned(operation, call, argument).expand(call.shape())[row][column].fill_(value);
}

Call placed(const Call& call, at::Device device) {
  Call result = call;
  for (size_t a = 0; a < call.data.size(); ++a) {
    result.data[a] =
        moved(call.data[a], device).detach().requires_grad_(asks_for_gradient(call, a));
  }
  if (call.mask) result.mask = moved(*call.mask, device);
  if (call.offsets) result.offsets = moved(*call.offsets, device);
  return result;
}

Outcome evaluate(const Operation& operation, const Call& call, bool create_graph) {
  Outcome outcome{operation.run(call), std::vector<at::Tensor>(call.data.size())};
  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> incoming;
  for (const auto& [name, field] : outcome.fields) {
    if (!field.requires_grad()) continue;
    const at::Tensor gradient = incoming_gradient(call, name, field.sizes(), field.scalar_type());
    if (!gradient.defined()) continue;
    outputs.push_back(field);
    incoming.push_back(moved(gradient, field.device()));
  }
  if (outputs.empty()) return outcome;

  std::vector<at::Tensor> leaves;
  std::ranges::copy_if(call.data, std::back_inserter(leaves), &at::Tensor::requires_grad);
  const std::vector<at::Tensor> gradients = torch::autograd::grad(
      outputs, leaves, incoming, std::nullopt, create_graph, /*allow_unused=*/true);
  auto next = gradients.begin();
  for (size_t a = 0; a < call.data.size(); ++a) {
    if (call.data[a].requires_grad()) outcome.gradients[a] = *next++;
  }
  return outcome;
}

AssertionResult agrees(const Operation& operation, const Outcome& outcome,
                       const Expected& expected) {
  if (outcome.fields.size() != expected.fields.size()) {
    return AssertionFailure() << "the result and the reference have different fields";
  }
  Findings findings;
  for (const auto& [name, field] : expected.fields) {
    findings.note(name,
                  field_matches(outcome.fields.at(name), field, operation.name.ends_with('_')));
    note_errors(operation, false, outcome.fields.at(name), field);
  }
  findings.note("valid", operation.returns_valid ? matches(outcome.valid, expected.valid)
                                                 : same_bits(outcome.valid, {}));
  findings.note("health", health_matches(outcome.health, expected));
  // The expected gradients take it that no borderline result saturated.
  if (expected.borderline > 0 &&
      outcome.health.saturated().item<int64_t>() > expected.counts.saturated) {
    return findings.verdict();
  }
  for (size_t a = 0; a < operation.arguments.size(); ++a) {
    findings.note("gradient of " + operation.arguments[a].name,
                  gradient_matches(outcome.gradients[a], expected.gradients[a]));
    if (const auto& gradient = expected.gradients[a])
      note_errors(operation, true, outcome.gradients[a], *gradient);
  }
  return findings.verdict();
}

AssertionResult same_numbers(const Outcome& actual, const Outcome& expected) {
  Findings findings;
  for (const auto& [name, field] : expected.fields) {
    findings.note(name, same_bits(actual.fields.at(name), field));
  }
  findings.note("valid", same_bits(actual.valid, expected.valid));
  for (size_t a = 0; a < actual.gradients.size(); ++a) {
    findings.note("gradient " + std::to_string(a),
                  same_bits(actual.gradients[a], expected.gradients[a]));
  }
  return findings.verdict();
}

AssertionResult identical(const Outcome& actual, const Outcome& expected) {
  Findings findings;
  findings.note("numbers", same_numbers(actual, expected));
  const auto report = [](const Health& health) { return c10::str(health, " ", counts_of(health)); };
  findings.note("health", contains(report(actual.health), report(expected.health)));
  return findings.verdict();
}

std::string describe(const Operation& operation, const Call& call) {
  std::ostringstream out;
  out.precision(std::numeric_limits<double>::max_digits10);
  out << "\nin a call under " << call.policy << " with";
  for (size_t a = 0; a < call.data.size(); ++a) {
    describe(out, operation.arguments[a].name, call.data[a]);
  }
  if (call.mask) describe(out, "mask", *call.mask);
  return out.str();
}

AssertionResult LawTest::is_right(const Call& call) {
  // References take most of the time. The subjects of one test run in turn and make the same
  // calls, unless they are slow, so they share the answers.
  static std::string answered;
  static std::vector<Expected> answers;
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  std::string question = c10::str(test.test_suite_name(), subject().slow, test.name());
  question.resize(question.size() - subject().name.size());
  if (std::exchange(answered, question) != question) answers.clear();
  if (calls_ == answers.size()) answers.push_back(expected_of(operation(), call));

  AssertionResult verdict = agrees(operation(), outcome_of(call), answers[calls_++]);
  return verdict ? verdict : verdict << describe(operation(), call);
}

std::vector<std::string> LawTest::returning_policies() {
  if (operation().can_propagate) return {"guard", "skip", "skip_row", "propagate"};
  return {"guard", "skip", "skip_row"};
}

std::vector<const Operation*> operations_where(bool (*applies)(const Operation&),
                                               const std::vector<Operation>& table) {
  std::vector<const Operation*> chosen;
  for (const Operation& operation : table) {
    if (applies(operation)) chosen.push_back(&operation);
  }
  return chosen;
}

std::string law_name(const testing::TestParamInfo<LawParameter>& info) {
  const auto& [operation, subject] = info.param;
  return operation->label() + "_on_" + subject.name;
}

}  // namespace rlguard::test
