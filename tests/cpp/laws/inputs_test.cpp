// The answer is right for any dtype, shape, layout and mask.
#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>

#include "laws/harness.h"
#include "laws/layouts.h"

namespace rlguard::test {
namespace {

class Inputs : public LawTest {
 protected:
  static bool accepts(const Shape& shape) { return std::ssize(shape) >= operation().least_rank; }

  Call sized(const Shape& full, const Shape& reduced) const {
    return call_of(subject().slow ? reduced : full);
  }
};
RLGUARD_FOR_OPERATIONS(Inputs, always);

TEST_P(Inputs, EachDtype) {
  for (const at::ScalarType dtype : kFloatingTypes) {
    Call call = call_of({5, 37}, dtype);
    EXPECT_TRUE(is_right(call));
    call.mask.reset();
    EXPECT_TRUE(is_right(call));
  }
}

TEST_P(Inputs, IntegersWhereAllowed) {
  for (size_t a = 0; a < operation().arguments.size(); ++a) {
    const Argument& argument = operation().arguments[a];
    for (const at::ScalarType dtype : {at::kLong, at::kInt, at::kShort, at::kChar, at::kBool}) {
      Call call = call_of({5, 37});
      call.data[a] = call.data[a].to(at::kLong).to(dtype);
      if (argument.may_be_integer) {
        EXPECT_TRUE(is_right(call));
      } else {
        EXPECT_TRUE(contains(message_of<c10::TypeError>([&] { outcome_of(call); }),
                             operation().name + ": " + argument.name));
      }
    }
  }
}

TEST_P(Inputs, LengthsAroundVectorsAndTiles) {
  Shape lengths = {1, 2, 7, 17, 33, 129, 513, 2049};
  if (!subject().slow) {
    lengths.resize(17);
    std::iota(lengths.begin(), lengths.end(), 1);
    for (const int64_t edge : {32, 64, 128, 512, 2048}) {
      lengths.insert(lengths.end(), {edge - 1, edge, edge + 1});
    }
  }
  for (const int64_t length : lengths) {
    EXPECT_TRUE(is_right(call_of({3, length})));
    Call unmasked = call_of({2, length}, kFloatingTypes[1 + length % 3]);
    unmasked.mask.reset();
    EXPECT_TRUE(is_right(unmasked));
    if (!subject().slow || length < 100) {
      EXPECT_TRUE(is_right(call_of({length, 2})));
    }
  }
}

TEST_P(Inputs, AnyRank) {
  for (const Shape& shape : std::vector<Shape>{
           {}, {1}, {23}, {1, 1}, {3, 4, 5}, {5, 1, 9}, {2, 19, 1}, {2, 3, 2, 1, 3, 4}}) {
    if (accepts(shape)) {
      EXPECT_TRUE(is_right(call_of(shape)));
    }
  }
}

TEST_P(Inputs, AnyStrides) {
  for (size_t layout = 0; layout < std::size(kLayouts); ++layout) {
    SCOPED_TRACE(kLayouts[layout].first);
    EXPECT_TRUE(is_right(laid_out(call_of({5, 37}), layout, 0)));
    EXPECT_TRUE(is_right(laid_out(call_of({3, 4, 21}, kFloatingTypes[layout % 4]), layout, 1)));
    if (!subject().slow || layout == 0) {
      EXPECT_TRUE(is_right(laid_out(call_of({2, 3, 2, 2, 3, 4}), layout, 4)));
      EXPECT_TRUE(is_right(laid_out(call_of({2, 2100}, at::kBFloat16), layout, 0)));
    }
  }
}

TEST_P(Inputs, EmptyShapes) {
  for (const Shape& shape : std::vector<Shape>{{0}, {0, 5}, {3, 0}, {0, 0}, {2, 0, 3}}) {
    if (!accepts(shape)) continue;
    Call call = call_of(shape);
    EXPECT_TRUE(is_right(call));
    call.mask.reset();
    call.policy = "raise";
    EXPECT_TRUE(is_right(call));
  }
}

TEST_P(Inputs, FullRowsOfAnOddLength) {
  Call call = call_of({33, 11});
  call.mask.reset();
  EXPECT_TRUE(is_right(call));
}

TEST_P(Inputs, ManyShortRows) { EXPECT_TRUE(is_right(sized({70'001, 3}, {701, 3}))); }

TEST_P(Inputs, OneLongRow) {
  Call call = sized({1, 300'007}, {1, 20'011});
  call.mask.reset();
  EXPECT_TRUE(is_right(call));
}

TEST_P(Inputs, AFewLongRows) { EXPECT_TRUE(is_right(sized({3, 150'001}, {3, 7001}))); }

TEST_P(Inputs, ABatchOfOrdinaryRows) { EXPECT_TRUE(is_right(sized({67, 1201}, {33, 601}))); }

TEST_P(Inputs, AreLeftUnchanged) {
  Call call = call_of({5, 37});
  plant(operation(), call, 0, 2, 5, kNan);
  call = placed(call, subject().device);
  std::vector<at::Tensor> tensors = call.data;
  if (call.mask) tensors.push_back(*call.mask);
  std::vector<at::Tensor> copies;
  std::ranges::transform(tensors, std::back_inserter(copies), [](auto& t) { return t.clone(); });
  evaluate(operation(), call);
  for (size_t i = 0; i < tensors.size(); ++i) EXPECT_TRUE(same_bits(tensors[i], copies[i]));
}

using SeveralArguments = LawTest;
RLGUARD_FOR_OPERATIONS(SeveralArguments,
                       [](const Operation& operation) { return operation.arguments.size() > 1; });

TEST_P(SeveralArguments, MixedDtypes) {
  for (const at::ScalarType common : kFloatingTypes) {
    for (const at::ScalarType other : kFloatingTypes) {
      if (other == common) continue;
      for (size_t a = 1; a < operation().arguments.size(); ++a) {
        Call call = call_of({4, 19}, common);
        call.data[a] = call_of({4, 19}, other).data[a];
        EXPECT_TRUE(is_right(call));
      }
    }
  }
}

TEST_P(SeveralArguments, TheFirstBadOneIsCounted) {
  for (size_t first = 0; first + 1 < operation().arguments.size(); ++first) {
    Call call = call_of({5, 37});
    plant(operation(), call, first, 0, 0, kInf);
    plant(operation(), call, first + 1, 0, 0, kNan);
    EXPECT_TRUE(is_right(call));
  }
}

TEST_P(SeveralArguments, TheCulpritHasTheLowestIndexInAnyOfThem) {
  Call call = call_of({5, 37});
  plant(operation(), call, 0, 2, 30, kNan);
  plant(operation(), call, 1, 1, 3, kInf);
  EXPECT_TRUE(is_right(call));
}

using Masks = LawTest;
RLGUARD_FOR_OPERATIONS(Masks, takes_mask);

TEST_P(Masks, AnyPositiveWholeNumberKeepsAndIsNoWeight) {
  // These vanish if the mask is narrowed, truncated or flushed on the way.
  const std::pair<at::ScalarType, Values> keepers[] = {
      {at::kBool, {1}},
      {at::kByte, {1, 2, 128, 255}},
      {at::kChar, {1, 127}},
      {at::kShort, {1, 256}},
      {at::kInt, {1, 65536}},
      {at::kLong, {1, 0x1p32, 0x1p62}},
      {at::kHalf, {1, 3, 1023, kHalfMax}},
      {at::kBFloat16, {1, 3, 127, 0x1p127}},
      {at::kFloat, {1, 3, 0x1p23 - 1, 0x1p23 + 1, kFloatMax}},
      {at::kDouble, {1, 3, 0x1p52 - 1, 0x1p52 + 1, kDoubleMax}},
  };
  Call call = call_of({5, 37});
  const at::Tensor keeps = *call.mask;
  for (const auto& [dtype, nonzero] : keepers) {
    Values mask = values_of(keeps);
    for (size_t i = 0; i < mask.size(); ++i) {
      mask[i] = mask[i] != 0 ? nonzero[i % nonzero.size()] : (i % 2 == 0 ? 0.0 : -0.0);
    }
    call.mask = from_values(mask, dtype).view(keeps.sizes());
    EXPECT_TRUE(is_right(call));
  }
}

TEST_P(Masks, ThatAreNoneAreRefusedOrMaskOutTheWholeBatch) {
  const std::pair<at::ScalarType, double> wrong[] = {
      {at::kLong, -100},  {at::kChar, -1},          {at::kFloat, -kInf}, {at::kFloat, 0.5},
      {at::kFloat, kNan}, {at::kDouble, 0x1p-1074}, {at::kHalf, 2.5},    {at::kBFloat16, kInf}};
  int64_t turn = 0;
  for (const auto& [dtype, value] : wrong) {
    SCOPED_TRACE(c10::str(dtype, " ", value));
    Call call = call_of({3, ++turn % 2 == 0 ? 7 : 600});
    call.mask = call.mask->to(dtype);
    call.mask->flatten()[-1].fill_(value);
    const std::string rule = "mask must hold 0 to drop a position";
    if (subject().on_host()) {
      EXPECT_TRUE(contains(message_of<c10::ValueError>([&] { outcome_of(call); }),
                           operation().name + ": " + rule));
      continue;
    }
    const Outcome outcome = outcome_of(call);
    EXPECT_EQ(counts_of(outcome.health).used, 0);
    EXPECT_TRUE(contains(outcome.health.str(), rule));
    for (const at::Tensor& gradient : outcome.gradients) {
      EXPECT_TRUE(!gradient.defined() || equals(gradient, Values(gradient.numel(), 0)));
    }
  }
}

// The CPU's kernels check these as they read them.
TEST_P(Masks, ThatAreWideAreRefusedWhereverTheWrongValueLies) {
  if (!subject().on_host()) return;
  const std::pair<at::ScalarType, double> wrong[] = {
      {at::kLong, -0x1p32}, {at::kInt, -1},         {at::kFloat, 0x1p23 - 0.5}, {at::kFloat, kInf},
      {at::kFloat, -2},     {at::kFloat, 0x1p-149}, {at::kDouble, kNan}};
  int64_t turn = 0;
  for (const Shape& shape : std::vector<Shape>{{1, 1}, {40, 3}, {19, 57}, {2, 2100}}) {
    Call call = call_of(shape);
    const at::Tensor keeps = *call.mask;
    call.data[0].fill_(kNan);  // The wrong call is named, and not this.
    for (const auto& [dtype, value] : wrong) {
      call.mask = keeps.to(dtype);
      call.mask->flatten()[++turn * 613 % keeps.numel()].fill_(value);
      call.policy = turn % 2 == 0 ? "raise" : "skip_row";
      EXPECT_TRUE(contains(message_of<c10::ValueError>([&] { outcome_of(call); }), "mask must"))
          << dtype << " " << value << " " << keeps.sizes();
    }
  }
}

TEST_P(Masks, DimensionsOfSizeOneBroadcast) {
  for (int broadcast = 1; broadcast < 8; ++broadcast) {
    Call call = call_of({3, 5, 11});
    for (int64_t dim = 0; dim < call.mask->dim(); ++dim) {
      if ((broadcast >> dim & 1) != 0) call.mask = call.mask->narrow(dim, 0, 1);
    }
    EXPECT_TRUE(is_right(call));
  }
}

TEST_P(Masks, AnUndefinedTensorKeepsEverything) {
  Call call = call_of({5, 37});
  call.mask.reset();
  const Outcome unmasked = outcome_of(call);
  call = placed(call, subject().device);
  call.mask = at::Tensor();
  EXPECT_TRUE(identical(evaluate(operation(), call), unmasked));
}

TEST_P(Masks, NothingKeptGivesZeros) {
  for (const char* policy : {"skip", "raise"}) {
    Call call = call_of({5, 37});
    call.mask->zero_();
    call.policy = policy;
    for (const at::Tensor& tensor : call.data) tensor.fill_(kNan);
    EXPECT_TRUE(is_right(call));
  }
}

TEST_P(Masks, OneKeptPositionFarFromTheStart) {
  Call call = call_of({2, 4500});
  call.mask->zero_().view(-1)[-1].fill_(true);
  EXPECT_TRUE(is_right(call));
}

TEST_P(Masks, AWrongShapeIsRefused) {
  for (const Shape& shape : std::vector<Shape>{{4}, {}, {4, 3}, {4, 4, 1}, {2, 4}}) {
    Call call = call_of({4, 4});
    if (shape == call.mask->sizes()) continue;
    call.mask = at::empty(shape, at::kBool).fill_(true);
    EXPECT_TRUE(contains(message_of<c10::ValueError>([&] { outcome_of(call); }),
                         operation().name + ": mask"));
  }
}

}  // namespace
}  // namespace rlguard::test
