// Making calls for a row of the table, running them on a subject, and judging the outcome.
#pragma once

#include <tuple>

#include "laws/oracle.h"
#include "support/fixture.h"

namespace rlguard::test {

/// Ordinary values. The mask's rows take turns at having holes, padding, no gaps and nothing.
Call ordinary_call(const Operation& operation, const Shape& shape,
                   at::ScalarType dtype = at::kFloat);

/// Sets the element of an argument that position [row, column] of two-dimensional data reads.
void plant(const Operation& operation, Call& call, size_t argument, int64_t row, int64_t column,
           double value);

struct Outcome : Result {
  std::vector<at::Tensor> gradients;  ///< Undefined for an argument that got none.
};

/// The call on `device`, with the arguments that ask for a gradient as leaves.
Call placed(const Call& call, at::Device device);

/// Runs forward and backward on a call that has been placed.
Outcome evaluate(const Operation& operation, const Call& call, bool create_graph = false);

testing::AssertionResult agrees(const Operation& operation, const Outcome& outcome,
                                const Expected& expected);
testing::AssertionResult same_numbers(const Outcome& actual, const Outcome& expected);
/// The same numbers and the same health.
testing::AssertionResult identical(const Outcome& actual, const Outcome& expected);

std::string describe(const Operation& operation, const Call& call);

inline void PrintTo(const Operation* operation, std::ostream* out) { *out << operation->label(); }

using LawParameter = std::tuple<const Operation*, Subject>;

class LawTest : public OnSubject, public testing::WithParamInterface<LawParameter> {
 protected:
  const Subject& subject() const override { return std::get<Subject>(GetParam()); }
  static const Operation& operation() { return *std::get<const Operation*>(GetParam()); }

  static Call call_of(const Shape& shape, at::ScalarType dtype = at::kFloat) {
    return ordinary_call(operation(), shape, dtype);
  }
  Outcome outcome_of(const Call& call) const {
    return evaluate(operation(), placed(call, subject().device));
  }

  /// Values, gradients, shapes, dtypes, `valid` and health are what the oracle expects.
  testing::AssertionResult is_right(const Call& call);

  /// The policies under which a call returns.
  static std::vector<std::string> returning_policies();

 private:
  size_t calls_ = 0;
};

std::vector<const Operation*> operations_where(bool (*applies)(const Operation&),
                                               const std::vector<Operation>& table = operations());
std::string law_name(const testing::TestParamInfo<LawParameter>& info);

inline bool always(const Operation& /*operation*/) { return true; }
inline bool takes_mask(const Operation& operation) { return operation.takes_mask; }
inline bool is_differentiable(const Operation& operation) {
  return operation.arguments[0].differentiable;
}

}  // namespace rlguard::test

#define RLGUARD_FOR_OPERATIONS(Suite, applies)                                            \
  INSTANTIATE_TEST_SUITE_P(Laws, Suite,                                                   \
                           testing::Combine(testing::ValuesIn(operations_where(applies)), \
                                            testing::ValuesIn(subjects())),               \
                           law_name)
