// Padding does not exist, a bad value is never hidden, and results repeat.
#include <ATen/Parallel.h>

#include "laws/harness.h"

namespace rlguard::test {
namespace {

using Faults = LawTest;
RLGUARD_FOR_OPERATIONS(Faults, always);

// In a full row, at the very end, and in a row that the mask leaves out.
Call with_faults(const Operation& operation, Call call, size_t argument, double value) {
  plant(operation, call, argument, 2, 5, value);
  plant(operation, call, argument, -1, -1, value);
  plant(operation, call, argument, 3, 1, value);
  return call;
}

TEST_P(Faults, AreCountedLocatedAndHandledByThePolicy) {
  size_t turn = 0;
  for (size_t a = 0; a < operation().arguments.size(); ++a) {
    for (const std::string& policy : returning_policies()) {
      for (const double value : {kNan, kInf, -kInf}) {
        const at::ScalarType dtype = kFloatingTypes[turn++ % 4];
        Call call = with_faults(operation(), call_of({7, 37}, dtype), a, value);
        call.policy = policy;
        EXPECT_TRUE(is_right(call));
      }
    }
  }
}

TEST_P(Faults, ChangeNothingWhenThereAreNone) {
  Call call = call_of({5, 37});
  const Outcome skipping = outcome_of(call);
  for (const std::string& policy : returning_policies()) {
    call.policy = policy;
    EXPECT_TRUE(identical(outcome_of(call), skipping)) << policy;
  }
  call.policy = "raise";
  EXPECT_TRUE(identical(outcome_of(call), skipping));
}

TEST_P(Faults, MayFillARowOrEverything) {
  for (const std::string& policy : returning_policies()) {
    Call call = call_of({4, 19});
    call.policy = policy;
    call.data[0][2].fill_(kNan);
    EXPECT_TRUE(is_right(call));
    call.data[0].fill_(kNan);
    call.mask.reset();
    EXPECT_TRUE(is_right(call));
  }
}

TEST_P(Faults, AreFoundAnywhereInLongRows) {
  const int64_t length = subject().slow ? 5003 : 20'011;
  for (const std::string& policy : returning_policies()) {
    Call call = call_of({3, length});
    call.policy = policy;
    plant(operation(), call, 0, 2, length - 1, kInf);
    plant(operation(), call, 0, 1, length / 2, kNan);
    EXPECT_TRUE(is_right(call));
  }
}

// Where all else is kept and ordinary, a kernel may take a faster path.
TEST_P(Faults, AreFoundInAnyArgumentOfAFullBatch) {
  const std::vector<std::string> policies = returning_policies();
  size_t turn = 0;
  for (size_t a = 0; a < operation().arguments.size(); ++a) {
    for (const double value : {kNan, kInf, -kInf}) {
      Call call = call_of({3, 96});
      call.mask.reset();
      call.policy = policies[(turn++ + a) % policies.size()];
      plant(operation(), call, a, 1, static_cast<int64_t>(7 * turn % 96), value);
      EXPECT_TRUE(is_right(call));
    }
  }
}

TEST_P(Faults, AreOrderedByIndexAndNotByAddress) {
  for (const std::string& policy : returning_policies()) {
    Call call = call_of({3, 5, 9});
    call.policy = policy;
    call.mask.reset();
    call.data[0] = call.data[0].transpose(0, 2).contiguous().transpose(0, 2);
    call.data[0][2][0][1].fill_(kNan);
    call.data[0][1][3][7].fill_(kInf);
    EXPECT_TRUE(is_right(call));
  }
}

TEST_P(Faults, RaiseNamesTheArgumentAndTheIndex) {
  for (size_t a = 0; a < operation().arguments.size(); ++a) {
    for (const double value : {kNan, kInf}) {
      Call call = with_faults(operation(), call_of({7, 37}), a, value);
      call.policy = "raise";
      EXPECT_TRUE(contains(message_of<NonFiniteError>([&] { outcome_of(call); }),
                           expected_of(operation(), call).culprit));
    }
  }
}

TEST_P(Faults, AreReportedOnceForEachArgumentAndStopTheRunIfTheyLast) {
  set_max_bad_calls(3);
  for (size_t a = 0; a < operation().arguments.size(); ++a) {
    Call call = with_faults(operation(), call_of({7, 37}), a, kNan);
    const std::string culprit = expected_of(operation(), call).culprit;
    call.policy = "skip";
    outcome_of(call);
    EXPECT_EQ(take_warnings().size(), 0);
    call.policy = "guard";
    for (int i = 0; i < 2; ++i) outcome_of(call);
    const std::vector<std::string> warnings = take_warnings();
    ASSERT_EQ(warnings.size(), 1) << culprit;
    EXPECT_TRUE(contains(warnings[0], culprit));
    outcome_of(call_of({7, 37}));
  }

  const Call healthy = call_of({4, 19}), dead = call_of({4, 19});
  dead.data[0].fill_(kNan);
  for (const Call* call : {&dead, &dead, &healthy, &dead, &dead}) outcome_of(*call);
  take_warnings();
  const std::string message = message_of<FaultError>([&] {
    outcome_of(dead);
    take_warnings();
  });
  EXPECT_TRUE(contains(message, expected_of(operation(), dead).culprit));
  EXPECT_TRUE(contains(message, "3 calls in a row"));
}

TEST_P(Faults, IncludeAServersStandInOnlyAmongBehaviorLogProbs) {
  for (size_t a = 0; a < operation().arguments.size(); ++a) {
    if (!operation().arguments[a].name.ends_with("log_probs")) continue;
    for (const at::ScalarType dtype : kFloatingTypes) {
      Call call = with_faults(operation(), call_of({7, 96}, dtype), a, -9999);
      EXPECT_TRUE(is_right(call));
      call.mask.reset();
      EXPECT_TRUE(is_right(call));
    }
    // As widened from bfloat16 and float16, and two real values between.
    for (const double value : {-9984, -10000, -9985, -9992})
      EXPECT_TRUE(is_right(with_faults(operation(), call_of({7, 96}), a, value)));
  }
}

TEST_P(Faults, AnUnknownPolicyIsRefused) {
  Call call = call_of({2, 3});
  call.policy = "ignore";
  const std::string message = message_of<c10::ValueError>([&] { outcome_of(call); });
  EXPECT_TRUE(contains(message, operation().name + ": on_nonfinite"));
  EXPECT_TRUE(contains(message, "ignore"));
}

class Padding : public LawTest {
 protected:
  void expect_as_if_masked(const Call& faulty) {
    Values used(faulty.mask->numel());
    for (const int64_t position : expected_of(operation(), faulty).used) used[position] = 1;
    const Values kept = values_of(*faulty.mask);
    for (int64_t i = 0; i < std::ssize(kept); ++i) {
      if (kept[i] == used[i] || !operation().flags.ends(i)) continue;
      // Unlike padding, a skipped step still ends its episode.
      EXPECT_TRUE(is_right(faulty));
      return;
    }
    Call masked = call_of(faulty.shape());
    masked.mask = from_values(used, at::kBool).view(masked.mask->sizes());
    Outcome expected = outcome_of(masked);
    // Only these tell the two apart.
    std::erase_if(expected.fields, [](const auto& field) {
      return field.first.starts_with("rollout_corr/nonfinite");
    });
    for (auto& [name, value] : expected.fields) {
      if (operation().skipped_is_nan)
        value = value.masked_fill(place(faulty.mask->ne(*masked.mask)), kNan);
    }
    EXPECT_TRUE(same_numbers(outcome_of(faulty), expected)) << describe(operation(), faulty);
  }
};
RLGUARD_FOR_OPERATIONS(Padding, takes_mask);

Call padded_with(const Operation& operation, Call call, double value) {
  at::Tensor masked = call.mask->logical_not();
  if (operation.over_vocabulary) masked = masked.unsqueeze(-1);
  for (size_t a = 0; a < call.data.size(); ++a) {
    call.data[a] = call.data[a].clone();
    const at::Tensor argument = aligned(operation, call, a);
    const at::Tensor readers =
        masked.logical_not().expand(call.shape()).sum_to_size(argument.sizes());
    argument.masked_fill_(readers.eq(0), value);
  }
  call.edit_incoming = [value, keeps = *call.mask](const std::string& /*field*/,
                                                   const at::Tensor& gradient) {
    if (gradient.sizes() == keeps.sizes()) return gradient.masked_fill(keeps.logical_not(), value);
    return gradient;
  };
  return call;
}

TEST_P(Padding, DoesNotChangeABit) {
  std::vector<std::pair<Shape, at::ScalarType>> cases = {{{5, 37}, at::kFloat},
                                                         {{4, 2500}, at::kFloat}};
  if (!subject().slow) {
    cases.insert(cases.end(),
                 {{{5, 37}, at::kDouble}, {{5, 37}, at::kHalf}, {{9, 3}, at::kBFloat16}});
  }
  std::vector<std::string> policies = returning_policies();
  policies.emplace_back("raise");
  for (const auto& [shape, dtype] : cases) {
    Call call = call_of(shape, dtype);
    const Outcome clean = outcome_of(call);
    const Limits limits = limits_of(dtype);
    size_t turn = 0;
    for (const double value :
         {kNan, kInf, -kInf, limits.largest, -limits.largest, limits.smallest, 0.0, -121.0}) {
      call.policy = policies[turn++ % policies.size()];
      const Call padded = padded_with(operation(), call, value);
      EXPECT_TRUE(identical(outcome_of(padded), clean))
          << "\npadded with " << value << describe(operation(), padded);
    }
  }
}

TEST_P(Padding, IsWhatASkippedPositionBecomes) {
  for (const Shape& shape : {Shape{7, 37}, Shape{7, 2500}}) {
    for (const char* policy : {"skip", "skip_row"}) {
      Call faulty = with_faults(operation(), call_of(shape), 0, kNan);
      faulty.policy = policy;
      expect_as_if_masked(faulty);
    }
  }
}

// A kernel may take a faster path up to the first position that it cannot use.
TEST_P(Padding, IsWhatTheSkippedEndOfARowBecomes) {
  constexpr int64_t kEnds[] = {1, 64, 130, 512, 1023, 1024, 1025, 1100, 1440, 1500};
  Call faulty = call_of({std::ssize(kEnds), 1500});
  faulty.mask->fill_(true);
  faulty.policy = "skip";
  for (int64_t row = 0; row < std::ssize(kEnds); ++row)
    faulty.data[0][row].slice(0, kEnds[row]).fill_(kNan);
  expect_as_if_masked(faulty);
}

// With enough short rows, each lane of a vector holds one.
TEST_P(Padding, IsWhatARowDroppedFromAFullBatchBecomes) {
  Call faulty = call_of({16, 57});
  faulty.mask->fill_(true);
  plant(operation(), faulty, 0, 3, 38, kNan);
  faulty.policy = "skip_row";
  expect_as_if_masked(faulty);
}

TEST_P(Padding, CoversTheIncomingGradientOfAnEmptyReduction) {
  Call call = call_of({5, 37});
  call.mask->zero_();
  const Outcome clean = outcome_of(call);
  call.edit_incoming = [](const std::string&, const at::Tensor& g) { return g.fill_(kNan); };
  EXPECT_TRUE(identical(outcome_of(call), clean));
}

class Repeats : public LawTest {
 protected:
  void TearDown() override { at::set_num_threads(threads_); }

 private:
  int threads_ = at::get_num_threads();
};
RLGUARD_FOR_OPERATIONS(Repeats, always);

TEST_P(Repeats, FromRunToRunWithAnyNumberOfThreads) {
  const std::vector<Shape> shapes =
      subject().slow ? std::vector<Shape>{{3, 7001}}
                     : std::vector<Shape>{{1, 140'003}, {130, 1001}, {24'001, 3}};
  for (const Shape& shape : shapes) {
    Call call = call_of(shape);
    if (shape[0] > 1) {
      plant(operation(), call, 0, -1, 0, kNan);
      plant(operation(), call, 0, 2, 1, kInf);
    }
    at::set_num_threads(1);
    const Outcome first = outcome_of(call);
    at::set_num_threads(2);
    EXPECT_TRUE(identical(outcome_of(call), first)) << describe(operation(), call);
  }
}

}  // namespace
}  // namespace rlguard::test
