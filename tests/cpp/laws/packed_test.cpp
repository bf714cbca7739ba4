// A packed batch gives the results of the padded one, and bad offsets do no harm.
#include <ATen/ops/arange.h>

#include <algorithm>
#include <numeric>

#include "laws/harness.h"

namespace rlguard::test {
namespace {

bool takes_offsets(const Operation& operation) { return operation.takes_offsets; }

std::vector<const Operation*> packing_operations() {
  std::vector<const Operation*> all = operations_where(takes_offsets);
  std::ranges::copy(operations_where(takes_offsets, variations()), std::back_inserter(all));
  return all;
}

at::Tensor offsets_of(const Values& lengths, at::ScalarType dtype = at::kLong) {
  Values offsets = {0};
  std::partial_sum(lengths.begin(), lengths.end(), std::back_inserter(offsets));
  return from_values(offsets, dtype);
}

at::Tensor within_rows(const Values& lengths, int64_t width) {
  return at::arange(width, at::kLong).lt(from_values(lengths, at::kLong).unsqueeze(1));
}

class Packed : public LawTest {
 protected:
  // Padded to one more than the longest row. Unless there are holes, the mask keeps all the rest.
  static Call padded_call(const Values& lengths, bool holes, at::ScalarType dtype = at::kFloat) {
    const int64_t width = static_cast<int64_t>(std::ranges::max(lengths)) + 1;
    Call call = call_of({std::ssize(lengths), width}, dtype);
    call.mask = within_rows(lengths, width);
    if (holes) call.mask->logical_and_(normal(call.shape(), 7).lt(0.7));
    return call;
  }

  static Call packed(Call call, const Values& lengths, at::ScalarType offset_type = at::kLong) {
    call.padded_indices = within_rows(lengths, call.shape()[1]).flatten().nonzero().flatten();
    const auto pack = [indices = call.padded_indices](const at::Tensor& padded) {
      return padded.flatten().index_select(0, indices.to(padded.device()));
    };
    for (size_t a = 0; a < call.data.size(); ++a) {
      if (operation().arguments[a].extent == Argument::kFull) call.data[a] = pack(call.data[a]);
    }
    call.mask = pack(*call.mask);
    if (call.mask->all().item<bool>()) call.mask.reset();
    call.offsets = offsets_of(lengths, offset_type).to(call.data[0].device());
    return call;
  }

  // Packs the inputs and pads the results inside the graph, so that the oracle can judge them.
  testing::AssertionResult equals_padded(const Call& call, const Values& lengths,
                                         at::ScalarType offset_type = at::kLong) const {
    Operation through_packing = operation();
    through_packing.run = [&](const Call& padded) {
      const Call flat = packed(padded, lengths, offset_type);
      Result result = operation().run(flat);
      const auto pad = [&](at::Tensor& tensor) {
        if (!tensor.defined() || tensor.sizes() != flat.padded_indices.sizes()) return;
        tensor = tensor.new_zeros({padded.data[0].numel()})
                     .index_copy(0, flat.padded_indices.to(tensor.device()), tensor)
                     .view(padded.shape());
      };
      for (auto& [name, field] : result.fields) pad(field);
      pad(result.valid);
      return result;
    };
    Expected expected = expected_of(operation(), call);
    expected.culprit.clear();
    testing::AssertionResult verdict =
        agrees(operation(), evaluate(through_packing, placed(call, subject().device)), expected);
    return verdict ? verdict : verdict << describe(operation(), call);
  }
};
INSTANTIATE_TEST_SUITE_P(Laws, Packed,
                         testing::Combine(testing::ValuesIn(packing_operations()),
                                          testing::ValuesIn(subjects())),
                         law_name);

TEST_P(Packed, EqualsPaddedWithEmptyShortAndLongRows) {
  const Values mixed = {0, 5, 1, 0, 0, 37, 16, 2, 0};
  EXPECT_TRUE(equals_padded(padded_call(mixed, false), mixed));
  EXPECT_TRUE(equals_padded(padded_call(mixed, true, at::kDouble), mixed, at::kInt));
  const Values with_a_long_row = {3, 4500, 0, 70};
  EXPECT_TRUE(equals_padded(padded_call(with_a_long_row, true, at::kHalf), with_a_long_row));
  const Values nothing = {0, 0, 0};
  EXPECT_TRUE(equals_padded(padded_call(nothing, false), nothing));
}

TEST_P(Packed, EqualsPaddedUnderEachPolicy) {
  const Values lengths = {9, 0, 37, 1, 20};
  for (const std::string& policy : returning_policies()) {
    Call call = padded_call(lengths, false);
    call.policy = policy;
    plant(operation(), call, 0, 2, 5, kNan);
    plant(operation(), call, call.data.size() - 1, 3, 0, kInf);
    EXPECT_TRUE(equals_padded(call, lengths));
  }
}

TEST_P(Packed, NamesACulpritByItsFlatPosition) {
  const Values lengths = {9, 0, 37};
  Call call = padded_call(lengths, false);
  plant(operation(), call, 0, 2, 5, kNan);
  call = packed(call, lengths);
  const std::string culprit =
      operation().name + ": " + operation().arguments[0].name + "[14] is nan";
  EXPECT_TRUE(contains(outcome_of(call).health.str(), culprit));
  call.policy = "raise";
  EXPECT_TRUE(contains(message_of<NonFiniteError>([&] { outcome_of(call); }), culprit));
}

TEST_P(Packed, BadOffsetsAreRefusedOrMaskOutTheWholeBatch) {
  const Values lengths = {4, 3, 5};
  Call call = packed(padded_call(lengths, false), lengths);
  for (const Values& offsets : {Values{1, 4, 7, 12},
                                {0, 4, 7, 11},
                                {0, 4, 7, 13},
                                {0, 7, 4, 12},
                                {0, -0x1p63, 0x1p62, 12}}) {
    SCOPED_TRACE(testing::PrintToString(offsets));
    call.offsets = from_values(offsets, at::kLong);
    call.policy = "skip";
    if (subject().on_host()) {
      EXPECT_TRUE(contains(message_of<c10::ValueError>([&] { outcome_of(call); }),
                           operation().name + ": offsets must rise from 0"));
      continue;
    }
    const Outcome outcome = outcome_of(call);
    const Counts counts = counts_of(outcome.health);
    EXPECT_EQ(counts.used, 0);
    EXPECT_GT(counts.out_of_domain, 0);
    EXPECT_TRUE(contains(outcome.health.str(), operation().name + ": offsets["));
    std::vector<at::Tensor> results = outcome.gradients;
    results.push_back(outcome.valid);
    for (const auto& [name, field] : outcome.fields) results.push_back(field);
    for (const at::Tensor& result : results) {
      EXPECT_TRUE(!result.defined() || equals(result, Values(result.numel(), 0)));
    }
    call.policy = "raise";
    EXPECT_THROW(outcome_of(call), NonFiniteError);
  }
}

}  // namespace
}  // namespace rlguard::test
