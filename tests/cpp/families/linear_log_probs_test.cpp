#include <torch/csrc/autograd/autograd.h>

#include "rlguard/vocabulary.h"
#include "support/fixture.h"

namespace rlguard::test {
namespace {

using Tensors = std::vector<at::Tensor>;

/// Hidden states [2, 5, 8], a weight and a bias; then what is called with them.
class LinearLogProbs : public SubjectTest {
 protected:
  Tensors layer(int64_t vocabulary, at::ScalarType dtype = at::kFloat) const {
    return {place(normal({2, 5, 8}, 1).to(dtype)), place(normal({vocabulary, 8}, 2).to(dtype)),
            place(normal({vocabulary}, 3).to(dtype))};
  }

  at::Tensor tokens() const { return mat({{0, 3, -100, 1, 2}, {2, 1, 0, 3, 3}}, at::kLong); }
  at::Tensor mask() const { return mat({{1, 1, 1, 1, 0}, {1, 1, 1, 1, 1}}, at::kBool); }
  at::Tensor temperatures() const { return mat({{0.5}, {2}}); }

  /// The log-probs, the entropies, and the three gradients.
  Tensors results_of(const TokenLogProbs& out, const Tensors& leaves) const {
    const auto incoming = [&](uint64_t seed) {
      return place(normal({2, 5}, seed).to(at::kFloat)).to(out.value.dtype());
    };
    Tensors results =
        torch::autograd::grad({out.value, out.entropy}, leaves, {incoming(4), incoming(5)});
    results.insert(results.begin(), {out.value, out.entropy});
    return results;
  }

  Tensors chunked(Tensors given, const at::Tensor& keeps, std::optional<int64_t> chunk_size,
                  const char* policy = "skip") {
    std::ranges::transform(given, given.begin(), leaf);
    const TokenLogProbs out = linear_token_log_probs(given[0], given[1], tokens(), keeps,
                                                     {.bias = given[2],
                                                      .temperature = temperatures(),
                                                      .chunk_size = chunk_size,
                                                      .on_nonfinite = policy});
    report = out.health.str();
    return results_of(out, given);
  }

  Tensors in_float64(Tensors given) const {
    for (at::Tensor& tensor : given) tensor = leaf(tensor.to(at::kDouble));
    const at::Tensor logits = given[0].matmul(given[1].t()).add(given[2]);
    const at::Tensor log_probs = logits.div(temperatures().unsqueeze(-1)).log_softmax(-1);
    const at::Tensor used = mask().logical_and(tokens().ge(0));
    const at::Tensor value = log_probs.gather(-1, tokens().clamp_min(0).unsqueeze(-1)).squeeze(-1);
    return results_of({value.mul(used), log_probs.exp().mul(log_probs).sum(-1).neg().mul(used)},
                      given);
  }

  std::string report;
};
RLGUARD_ON_EVERY_SUBJECT(LinearLogProbs);

TEST_P(LinearLogProbs, ASmallGradientSurvivesFloat16) {
  // Each logit's gradient is 2^-26 or 2^-14, and float16 ends at 2^-24.
  const auto filled = [&](at::IntArrayRef shape, double value) {
    return leaf(scalar(value, at::kHalf).expand(shape).contiguous());
  };
  const at::Tensor hidden = filled({16, 8}, 256), weight = filled({4096, 8}, 0);
  const at::Tensor tokens = scalar(0, at::kLong).expand({16});
  linear_token_log_probs(hidden, weight, tokens).value.sum().mul(0x1p-14).backward();
  EXPECT_TRUE(near(weight.grad()[0][0], {0.25}, 0x1p-10));
  EXPECT_TRUE(weight.grad().slice(0, 1).eq(-0x1p-14).all().item<bool>());
}

TEST_P(LinearLogProbs, EqualsTheFullLogitsInFloat64) {
  for (const at::ScalarType dtype : kFloatingTypes) {
    for (const auto& [vocabulary, chunk_size] :
         {std::pair<int64_t, std::optional<int64_t>>{4, 1}, {37, std::nullopt}, {9001, 4}}) {
      const Tensors given = layer(vocabulary, dtype);
      const Tensors actual = chunked(given, mask(), chunk_size), expected = in_float64(given);
      EXPECT_EQ(report, "linear_token_log_probs: ok; 8 of 8 rows used");
      for (size_t k = 0; k < actual.size(); ++k) {
        const at::ScalarType wanted = k < 2 && dtype != at::kDouble ? at::kFloat : dtype;
        EXPECT_EQ(actual[k].scalar_type(), wanted);
        // A GPU rounds the logits' gradient to half precision, as the model's own backward would.
        const double bound =
            wanted == at::kDouble ? kDoubleBound : 5 * kFloatBound + 2 * limits_of(wanted).epsilon;
        EXPECT_LT(actual[k].sub(expected[k]).abs().max().item<double>(),
                  bound * expected[k].abs().max().item<double>())
            << "result " << k << " of " << vocabulary << " in " << dtype;
      }
    }
  }
}

TEST_P(LinearLogProbs, DroppedRowsReachNoGradient) {
  at::Tensor without = mask();
  without[1][2].fill_(false);
  Tensors expected = chunked(layer(37), without, 3);
  for (int k = 0; k < 2; ++k) expected[k].detach()[1][2].fill_(kNan);

  const Tensors given = layer(37);
  given[0][0][2].fill_(kInf);  // Ignored.
  given[0][0][4].fill_(kNan);  // Masked.
  given[0][1][2][5].fill_(kNan);
  const Tensors actual = chunked(given, mask(), 3);
  for (size_t k = 0; k < actual.size(); ++k) EXPECT_TRUE(same_bits(actual[k], expected[k])) << k;
  EXPECT_EQ(report, "linear_token_log_probs: logits[1, 2, 0] is nan; 1 of 8 rows skipped");

  EXPECT_TRUE(chunked(given, mask(), 3, "propagate")[3].isnan().all().item<bool>());
  EXPECT_TRUE(contains(message_of<NonFiniteError>([&] { chunked(given, mask(), 3, "raise"); }),
                       "logits[1, 2, 0] is nan; 1 of 8 rows bad"));
}

TEST_P(LinearLogProbs, ABadWeightSkipsEveryRow) {
  for (const double value : {kNan, -kInf}) {
    const Tensors given = layer(37);
    given[0].abs_();
    given[1][9][0].fill_(value);
    const Tensors actual = chunked(given, mask(), 3);
    for (size_t k = 2; k < actual.size(); ++k)
      EXPECT_TRUE(equals(actual[k], Values(actual[k].numel(), 0)));
    EXPECT_EQ(report, "linear_token_log_probs: logits[0, 0, 9] is nan; 8 of 8 rows skipped");
  }
}

TEST_P(LinearLogProbs, TheBiasCanBanAToken) {
  const Tensors given = layer(5, at::kHalf);
  given[2][3].fill_(-kHalfMax);
  given[2][4].fill_(-kInf);
  const Tensors actual = chunked(given, mask(), 3);
  EXPECT_EQ(report, "linear_token_log_probs: tokens[0, 1] is out of domain; 3 of 8 rows skipped");
  EXPECT_TRUE(equals(actual[3].slice(0, 3), Values(16, 0)));
}

TEST_P(LinearLogProbs, TakesOneRowOrNone) {
  const at::Tensor weight = leaf(mat({{1, 0}, {1, 0}}));
  EXPECT_TRUE(near(linear_token_log_probs(vec({3, 4}), weight, scalar(1, at::kLong)).value,
                   {-std::log(2)}));
  const TokenLogProbs none =
      linear_token_log_probs(vec({}).view({0, 2}), weight, vec({}, at::kLong));
  EXPECT_EQ(counts_of(none.health), Counts{});
  EXPECT_TRUE(equals(torch::autograd::grad({none.value.sum()}, {weight})[0], {0, 0, 0, 0}));
}

}  // namespace
}  // namespace rlguard::test
