// The laws for the calls whose results or arguments have shapes that the table of operations cannot
// describe. Each is set beside its naive formula in float64.
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bucketize.h>
#include <torch/csrc/autograd/autograd.h>

#include "rlguard/advantages.h"
#include "rlguard/statistics.h"
#include "rlguard/vocabulary.h"
#include "support/fixture.h"

namespace rlguard::test {
namespace {

using Tensors = std::vector<at::Tensor>;

struct Case {
  std::string name;
  /// Each has `rows` in its first dimension, as has the mask.
  Tensors (*draw)(int64_t rows, int64_t width);
  Guarded (*run)(const Tensors& data, const at::Tensor& mask, const char* policy);
  /// The results of good rows. If `adds_rows`, the call gives their sum.
  at::Tensor (*naive)(const Tensors& data);
  bool adds_rows = false;
  bool differentiable = false;
  double skipped = 0;
};

constexpr int64_t kAtoms = 11, kListed = 3;

at::Tensor atoms(int64_t count) { return at::arange(count, at::kDouble) * 8 / (count - 1) - 4; }

/// Each atom's share of a unit of mass at `x`, along a new last dimension.
at::Tensor triangles(const at::Tensor& x, int64_t count) {
  return (1 - (x.clamp(-4, 4).unsqueeze(-1) - atoms(count)).abs() * (count - 1) / 8).clamp_min(0);
}

Tensors draw_values(int64_t rows, int64_t /*width*/) { return {normal({rows}, 1) * 3}; }

at::Tensor listed_tokens(const at::Tensor& logits) {
  const at::Tensor rows = at::arange(logits.size(0), at::kLong).unsqueeze(1);
  return (rows + at::arange(kListed, at::kLong)).remainder(logits.size(1)).to(logits.device());
}

const Case kCases[] = {
    {"two_hot", draw_values,
     [](const Tensors& x, const at::Tensor& mask, const char* policy) {
       return two_hot(x[0], -4, 4, kAtoms, mask, {policy});
     },
     [](const Tensors& x) { return triangles(x[0], kAtoms); }},
    {"categorical_projection",
     [](int64_t rows, int64_t width) -> Tensors {
       return {normal({rows, width}, 1).softmax(1), normal({rows}, 2), normal({rows}, 3).sigmoid()};
     },
     [](const Tensors& x, const at::Tensor& mask, const char* policy) {
       return categorical_projection(x[0], x[1], x[2], -4, 4, mask, {policy});
     },
     [](const Tensors& x) {
       const int64_t count = x[0].size(1);
       const at::Tensor moved = x[1].unsqueeze(1) + x[2].unsqueeze(1) * atoms(count);
       return (triangles(moved, count) * x[0].unsqueeze(2)).sum(1);
     }},
    {.name = "masked_histogram",
     .draw = draw_values,
     .run = [](const Tensors& x, const at::Tensor& mask, const char* policy) -> Guarded {
       const Reduced out = masked_histogram(x[0], atoms(9), mask, {policy});
       return {out.value, {}, out.health};
     },
     .naive =
         [](const Tensors& x) {
           const at::Tensor bins = at::bucketize(x[0], atoms(9), false, true).unsqueeze(1);
           return bins.eq(at::arange(10, at::kLong)).to(at::kDouble);
         },
     .adds_rows = true},
    {.name = "top_k_kl",
     .draw = [](int64_t rows, int64_t width) -> Tensors {
       return {normal({rows, width}, 1), normal({rows, kListed}, 2).log_softmax(1)};
     },
     .run =
         [](const Tensors& x, const at::Tensor& mask, const char* policy) {
           return top_k_kl(x[0], listed_tokens(x[0]), x[1], mask, {policy});
         },
     .naive =
         [](const Tensors& x) {
           return (x[1].exp() * (x[1] - x[0].log_softmax(1).gather(1, listed_tokens(x[0])))).sum(1);
         },
     .differentiable = true,
     .skipped = kNan}};

/// Views of one value, or of many in a row, for each row.
at::Tensor by_row(const at::Tensor& flags, const at::Tensor& like) {
  return like.dim() > 1 ? flags.unsqueeze(1) : flags;
}

class ReshapingLaws : public SubjectTest {
 protected:
  struct Outcome : Guarded {
    at::Tensor gradient;
  };

  Outcome outcome_of(const Case& c, Tensors data, const at::Tensor& mask,
                     const char* policy = "skip") const {
    for (at::Tensor& x : data) x = place(x);
    if (c.differentiable) data[0] = leaf(data[0]);
    Outcome out{c.run(data, place(mask), policy)};
    if (!c.differentiable) return out;
    const at::Tensor incoming = place(incoming_for(mask).masked_fill(~mask, kNan));
    out.gradient = torch::autograd::grad({out.value}, {data[0]}, {incoming})[0];
    return out;
  }

  static at::Tensor incoming_for(const at::Tensor& mask) {
    return normal(mask.sizes(), 9).to(at::kFloat);
  }

  /// Calls `body(case, data, mask)` on short and long rows of each dtype.
  template <class Body>
  static void for_each_call(Body body) {
    for (const Case& c : kCases) {
      for (const at::ScalarType dtype : kFloatingTypes) {
        for (const auto& [rows, width] : {std::pair(37, 5), {4, 130}}) {
          SCOPED_TRACE(c10::str(c.name, " ", dtype, " ", rows, "x", width));
          Tensors data = c.draw(rows, width);
          for (at::Tensor& x : data) x = x.to(dtype);
          // Whole vectors of rows are kept first, and then only some.
          const at::Tensor row = at::arange(rows, at::kLong);
          body(c, data, row.lt(rows / 2).logical_or(row.remainder(3).ne(0)));
        }
      }
    }
  }

  static void expect_identical(const Outcome& a, const Outcome& b) {
    EXPECT_TRUE(same_bits(a.value, b.value));
    EXPECT_TRUE(same_bits(a.valid, b.valid));
    EXPECT_TRUE(same_bits(a.gradient, b.gradient));
    EXPECT_EQ(counts_of(a.health), counts_of(b.health));
  }

  /// `used` says which rows of `data` the call should have used, and `bad` which it skipped.
  static void expect_right(const Case& c, const Outcome& out, Tensors data, const at::Tensor& used,
                           const at::Tensor& bad) {
    const Limits limits = limits_of(data[0].scalar_type());
    const double bound = data[0].scalar_type() == at::kDouble ? kDoubleBound : kFloatBound;
    for (at::Tensor& x : data) x = x.to(at::kDouble).detach();
    data[0].requires_grad_(c.differentiable);
    const at::Tensor each = c.naive(data);
    const at::Tensor kept = each.masked_fill(by_row(~used, each), 0);
    const at::Tensor expected =
        c.adds_rows ? kept.sum(0) : kept.masked_fill(by_row(bad, each), c.skipped);
    EXPECT_TRUE(out.value.cpu().to(at::kDouble).allclose(expected, bound, bound, true));
    if (!c.adds_rows) {
      EXPECT_TRUE(same_bits(out.valid.cpu(), used));
    }
    if (!c.differentiable) return;
    const at::Tensor slopes = torch::autograd::grad({kept}, {data[0]}, {incoming_for(used)})[0];
    // Each of a gradient's two terms is at most the incoming one, and is rounded to its dtype.
    const at::Tensor error = (out.gradient.cpu() - slopes).abs();
    const at::Tensor scale = incoming_for(used).abs().mul(used).unsqueeze(1);
    EXPECT_TRUE(error.le(scale * (2 * bound + limits.epsilon)).all().item<bool>());
  }
};
RLGUARD_ON_EVERY_SUBJECT(ReshapingLaws);

TEST_P(ReshapingLaws, TheAnswerIsRightInAnyLayout) {
  for_each_call([&](const Case& c, Tensors data, const at::Tensor& mask) {
    expect_right(c, outcome_of(c, data, mask), data, mask, mask.lt(0));
    for (at::Tensor& x : data) x = x.t().repeat_interleave(2, -1).slice(-1, 1, {}, 2).t();
    expect_right(c, outcome_of(c, data, mask), data, mask, mask.lt(0));
  });
}

TEST_P(ReshapingLaws, PaddingDoesNotExist) {
  for_each_call([&](const Case& c, const Tensors& data, const at::Tensor& mask) {
    for (const double junk : {kNan, -kInf, -kHalfMax}) {
      Tensors padded = data;
      for (at::Tensor& x : padded) x = x.masked_fill(by_row(~mask, x), junk);
      expect_identical(outcome_of(c, padded, mask, "raise"), outcome_of(c, data, mask, "raise"));
    }
    const at::Tensor none = mask.lt(0);
    expect_right(c, outcome_of(c, data, none), data, none, none);
  });
}

TEST_P(ReshapingLaws, FiniteInFiniteOut) {
  for_each_call([&](const Case& c, const Tensors& data, const at::Tensor& mask) {
    const Limits limits = limits_of(data[0].scalar_type());
    for (size_t k = 0; k < data.size(); ++k) {
      for (const double size : {limits.largest * 0.99, limits.smallest * 4}) {
        Tensors extreme = data;
        extreme[k] = data[k].sign() * size;
        const Outcome out = outcome_of(c, extreme, mask, "raise");
        EXPECT_TRUE(out.value.isfinite().all().item<bool>()) << k << " " << size;
        EXPECT_TRUE(!c.differentiable || out.gradient.isfinite().all().item<bool>());
      }
    }
  });
}

TEST_P(ReshapingLaws, ProjectedMassThatDoesNotFitSaturates) {
  const Guarded out = categorical_projection(mat({{3e38, 3e38, 1}}), vec({-1}), vec({1}), 0, 2);
  EXPECT_TRUE(equals(out.value, {kFloatMax, 1, 0}));
  EXPECT_EQ(counts_of(out.health).saturated, 1);
}

TEST_P(ReshapingLaws, ABadValueCostsItsRowAndIsNamed) {
  for_each_call([&](const Case& c, const Tensors& data, const at::Tensor& mask) {
    const at::Tensor bad = at::arange(mask.size(0), at::kLong).eq(1);
    for (size_t k = 0; k < data.size(); ++k) {
      Tensors flawed = data;
      flawed[k] = data[k].clone();
      flawed[k][1].view(-1)[-1].fill_(k == 0 ? kNan : kInf);
      const Outcome out = outcome_of(c, flawed, mask);
      expect_right(c, out, data, mask.logical_and(~bad), bad);
      const std::string error =
          message_of<NonFiniteError>([&] { outcome_of(c, flawed, mask, "raise"); });
      for (const std::string& text : {out.health.str(), error}) {
        EXPECT_TRUE(contains(text, c.name));
        EXPECT_TRUE(contains(text, "[1"));
        EXPECT_TRUE(contains(text, k == 0 ? "] is nan" : "] is inf"));
      }
    }
  });
}

TEST_P(ReshapingLaws, ItRepeatsWithAnyNumberOfThreads) {
  const int threads = at::get_num_threads();
  for (const Case& c : kCases) {
    const int64_t rows = subject().slow ? 100 : c.draw == draw_values ? 40000 : 800;
    Tensors data = c.draw(rows, 51);
    for (at::Tensor& x : data) x = x.to(at::kFloat);
    const at::Tensor mask = normal({rows}, 4).lt(2);
    at::set_num_threads(1);
    const Outcome alone = outcome_of(c, data, mask);
    at::set_num_threads(2);
    expect_identical(outcome_of(c, data, mask), alone);
  }
  at::set_num_threads(threads);
}

}  // namespace
}  // namespace rlguard::test
