// The type and the exact text of each refusal.
#include "rlguard/rlguard.h"
#include "support/tensors.h"

#define EXPECT_REFUSED(Type, call, text) EXPECT_EQ(message_of<c10::Type>([&] { call; }), text)

namespace rlguard::test {
namespace {

at::Tensor ones(at::IntArrayRef shape, at::ScalarType dtype = at::kFloat) {
  return from_values({1}, dtype).new_ones(shape);
}

class Errors : public testing::Test {
 protected:
  const at::Tensor x = ones({2, 3});
  const at::Tensor longs = ones({2, 3}, at::kLong);
  const at::Tensor complex = ones({2, 3}, at::kComplexFloat);
  const at::Tensor elsewhere = x.to(at::kMeta);
};

TEST_F(Errors, CommonArguments) {
  EXPECT_REFUSED(ValueError, masked_mean(x, ones({2})),
                 "masked_mean: mask must have the same size, or 1, in each dimension of x [2, 3], "
                 "but got shape [2]");
  EXPECT_REFUSED(ValueError, masked_mean(x, ones({2, 2})),
                 "masked_mean: mask must have the same size, or 1, in each dimension of x [2, 3], "
                 "but got shape [2, 2]");
  EXPECT_REFUSED(ValueError, masked_mean(ones({1, 3}), x),
                 "masked_mean: mask must have the same size, or 1, in each dimension of x [1, 3], "
                 "but got shape [2, 3]");
  EXPECT_REFUSED(TypeError, masked_mean(x, complex),
                 "masked_mean: mask must be a bool, integer or floating tensor, but got complex64");
  EXPECT_REFUSED(ValueError, masked_mean(x, elsewhere),
                 "masked_mean: mask must be on the device of x (cpu), but got meta");
  EXPECT_REFUSED(TypeError, masked_mean(complex),
                 "masked_mean: x must be a bool, integer or floating tensor, but got complex64");
  EXPECT_REFUSED(TypeError, masked_mean(at::Tensor()),
                 "masked_mean: x must be a bool, integer or floating tensor, but got no tensor");
  EXPECT_REFUSED(ValueError, masked_mean(x, {}, {.dim = 2}),
                 "masked_mean: dim must be from -2 to 1 for x [2, 3], but got 2");
  EXPECT_REFUSED(ValueError, masked_mean(x, {}, {.dim = -3}),
                 "masked_mean: dim must be from -2 to 1 for x [2, 3], but got -3");
  EXPECT_REFUSED(
      ValueError, masked_mean(x, {}, {.on_nonfinite = "ignore"}),
      "masked_mean: on_nonfinite must be one of 'guard', 'skip', 'skip_row', 'propagate', "
      "'raise', but got 'ignore'");
}

TEST_F(Errors, OverAVocabulary) {
  const at::Tensor tokens = ones({2}, at::kLong);
  EXPECT_REFUSED(ValueError, token_log_probs(x, longs),
                 "token_log_probs: tokens must have all dimensions but the last of logits [2, 3], "
                 "but got shape [2, 3]");
  EXPECT_REFUSED(TypeError, token_log_probs(x, ones({2})),
                 "token_log_probs: tokens must be an integer tensor, but got float32");
  EXPECT_REFUSED(ValueError, token_log_probs(x, tokens, x),
                 "token_log_probs: mask must have the same size, or 1, in each dimension but the "
                 "last of logits [2, 3], but got shape [2, 3]");
  EXPECT_REFUSED(ValueError, token_log_probs(ones({}), tokens),
                 "token_log_probs: logits must have a last dimension of at most 16777216 tokens, "
                 "but got shape []");
  EXPECT_REFUSED(ValueError, sample(ones({}).expand({1 << 25})),
                 "sample: logits must have a last dimension of at most 16777216 tokens, but got "
                 "shape [33554432]");
  EXPECT_REFUSED(
      ValueError, categorical_kl(x, ones({2, 4})),
      "categorical_kl: q_logits must have the shape of p_logits [2, 3], but got shape [2, 4]");
  EXPECT_REFUSED(ValueError, linear_token_log_probs(x, ones({3, 5}), tokens),
                 "linear_token_log_probs: weight must be [at most 16777216 tokens, the last "
                 "dimension] of hidden [2, 3], but got shape [3, 5]");
  EXPECT_REFUSED(ValueError,
                 linear_token_log_probs(x, ones({5, 3}), tokens, {}, {.bias = ones({3})}),
                 "linear_token_log_probs: bias must hold one value for each row of weight [5, 3], "
                 "but got shape [3]");
  EXPECT_REFUSED(ValueError, linear_token_log_probs(x, ones({5, 3}), tokens, {}, {.chunk_size = 0}),
                 "linear_token_log_probs: chunk_size must be at least 1, but got 0");
}

TEST_F(Errors, Sample) {
  EXPECT_REFUSED(ValueError, sample(x, {.temperature = kNan}),
                 "sample: temperature must be finite, but got nan");
  EXPECT_REFUSED(ValueError, sample(x, {.top_k = -2}),
                 "sample: top_k must be a whole number of at least -1, but got -2");
  EXPECT_REFUSED(ValueError, sample(x, {.top_k = 0.9}),
                 "sample: top_k must be a whole number of at least -1, but got 0.9");
  EXPECT_REFUSED(TypeError, sample(x, {.top_k = ones({2})}),
                 "sample: top_k must be an integer tensor, but got float32");
  EXPECT_REFUSED(ValueError, sample(x, {.top_p = 0.0}),
                 "sample: top_p must be greater than 0 and at most 1, but got 0");
  EXPECT_REFUSED(ValueError, sample(x, {.min_p = 1.5}),
                 "sample: min_p must be from 0 to 1, but got 1.5");
  EXPECT_REFUSED(
      ValueError, sample(x, {.top_p = ones({3})}),
      "sample: top_p must hold one value for each row of logits [2, 3], but got shape [3]");
  EXPECT_REFUSED(ValueError, sample(x, {.fallback_token = 3}),
                 "sample: fallback_token must be from 0 to 2, but got 3");
  EXPECT_REFUSED(ValueError, sample(ones({2, 0})),
                 "sample: logits must hold at least one token, but got shape [2, 0]");
}

TEST_F(Errors, LogRatio) {
  EXPECT_REFUSED(
      ValueError, masked_log_ratio(x, ones({2, 1})),
      "masked_log_ratio: log_q must have the shape of log_p [2, 3], but got shape [2, 1]");
  EXPECT_REFUSED(TypeError, masked_log_ratio(x, longs),
                 "masked_log_ratio: log_q must be a float16, bfloat16, float32 or float64 tensor, "
                 "but got int64");
  EXPECT_REFUSED(ValueError, masked_log_ratio(x, elsewhere),
                 "masked_log_ratio: log_q must be on the device of log_p (cpu), but got meta");
  EXPECT_REFUSED(ValueError, masked_log_ratio(x, x, {}, {.clamp = 0}),
                 "masked_log_ratio: clamp must be greater than 0, but got 0");
  EXPECT_REFUSED(ValueError, masked_log_ratio(x, x, {}, {.clamp = kNan}),
                 "masked_log_ratio: clamp must be greater than 0, but got nan");
}

TEST_F(Errors, Temperature) {
  EXPECT_REFUSED(TypeError, apply_temperature(longs, 1.0),
                 "apply_temperature: logits must be a float16, bfloat16, float32 or float64 "
                 "tensor, but got int64");

  EXPECT_REFUSED(TypeError, apply_temperature(x, {}),
                 "apply_temperature: temperature must be a number or a tensor, but got neither");
  EXPECT_REFUSED(ValueError, apply_temperature(x, ones({3})),
                 "apply_temperature: temperature must hold one value for each row of logits [2, "
                 "3], but got shape [3]");
  EXPECT_REFUSED(ValueError, apply_temperature(x, x),
                 "apply_temperature: temperature must hold one value for each row of logits [2, "
                 "3], but got shape [2, 3]");
  EXPECT_REFUSED(
      ValueError, apply_temperature(x, ones({2}).to(at::kMeta)),
      "apply_temperature: temperature must be on the device of logits (cpu), but got meta");
  EXPECT_REFUSED(ValueError, apply_temperature_(ones({1, 3}).expand({2, 3}), 1.0),
                 "apply_temperature_: logits must have memory of its own for each element, but got "
                 "an expanded or overlapping tensor");
}

TEST_F(Errors, Normalization) {
  EXPECT_REFUSED(
      TypeError, l2_normalize(longs),
      "l2_normalize: x must be a float16, bfloat16, float32 or float64 tensor, but got int64");
  EXPECT_REFUSED(ValueError, l2_normalize(x, {}, {.dim = 2}),
                 "l2_normalize: dim must be from -2 to 1 for x [2, 3], but got 2");
  EXPECT_REFUSED(ValueError, whiten(x, {}, {.eps = -1}),
                 "whiten: eps must be finite and at least 0, but got -1");
  EXPECT_REFUSED(ValueError, whiten(x, {}, {.eps = kInf}),
                 "whiten: eps must be finite and at least 0, but got inf");
  EXPECT_REFUSED(ValueError, whiten(x, {}, {.correction = -1}),
                 "whiten: correction must be finite and at least 0, but got -1");
  EXPECT_REFUSED(
      TypeError, normc_(longs),
      "normc_: weight must be a float16, bfloat16, float32 or float64 tensor, but got int64");

  EXPECT_REFUSED(ValueError, normc_(x, -1),
                 "normc_: std must be at least 0, and finite in the weight's dtype, but got -1");
  EXPECT_REFUSED(ValueError, normc_(x, kNan),
                 "normc_: std must be at least 0, and finite in the weight's dtype, but got nan");
  EXPECT_REFUSED(
      ValueError, normc_(ones({2, 1}, at::kHalf), 1e5),
      "normc_: std must be at least 0, and finite in the weight's dtype, but got 100000");
  EXPECT_TRUE(equals(x, Values(6, 1)));
}

TEST_F(Errors, Groups) {
  EXPECT_EQ(group_normalize(ones({0}), INT64_MAX).value.numel(), 0);
  EXPECT_REFUSED(
      ValueError, group_normalize(x, 4),
      "group_normalize: groups must be a positive size that divides the 6 scores, but got 4");
  EXPECT_REFUSED(
      ValueError, group_normalize(x, 0),
      "group_normalize: groups must be a positive size that divides the 6 scores, but got 0");
  EXPECT_REFUSED(
      ValueError, group_normalize(x, -3),
      "group_normalize: groups must be a positive size that divides the 6 scores, but got -3");
  EXPECT_REFUSED(TypeError, group_normalize(x, x),
                 "group_normalize: groups must be an integer tensor, but got float32");
  EXPECT_REFUSED(ValueError, group_normalize(x, longs.view(-1)),
                 "group_normalize: groups must have the shape of scores [2, 3], but got shape [6]");
  EXPECT_REFUSED(ValueError, group_normalize(x, 3, {.baseline = "median"}),
                 "group_normalize: baseline must be one of 'mean', 'leave_one_out', 'runner_up', "
                 "but got 'median'");
  EXPECT_REFUSED(ValueError, group_normalize(x, 3, {.eps = kNan}),
                 "group_normalize: eps must be finite and at least 0, but got nan");
}

TEST_F(Errors, Statistics) {
  EXPECT_REFUSED(ValueError, masked_stats(x, {}, {.correction = kNan}),
                 "masked_stats: correction must be finite and at least 0, but got nan");
  EXPECT_REFUSED(ValueError, pearson(x, ones({6})),
                 "pearson: y must have the shape of x [2, 3], but got shape [6]");
}

TEST_F(Errors, RunningStats) {
  RunningStats stats({3});
  EXPECT_REFUSED(ValueError, RunningStats({2, -1}),
                 "RunningStats: shape must have no negative size, but got [2, -1]");
  EXPECT_REFUSED(ValueError, RunningStats({}, {.dtype = at::kHalf}),
                 "RunningStats: dtype must be float64 or float32, but got float16");
  EXPECT_REFUSED(
      ValueError, stats.update(x.t()),
      "running_stats_update: x must end in the shape of this object [3], but got shape [3, 2]");
  EXPECT_REFUSED(
      ValueError, stats.update(ones({})),
      "running_stats_update: x must end in the shape of this object [3], but got shape []");
  EXPECT_REFUSED(ValueError, stats.update(elsewhere),
                 "running_stats_update: x must be on the device of mean (cpu), but got meta");
  EXPECT_REFUSED(ValueError, stats.update(x, {}, {"propagate"}),
                 "running_stats_update: on_nonfinite must keep bad values out of the state, but "
                 "got 'propagate'");
  EXPECT_REFUSED(
      ValueError, stats.merge(RunningStats({2})),
      "running_stats_merge: other must have the shape of this object [3], but got shape [2]");
  EXPECT_REFUSED(
      ValueError, stats.normalize(x.t()),
      "running_stats_normalize: x must end in the shape of this object [3], but got shape [3, 2]");
  EXPECT_REFUSED(ValueError, stats.normalize(x, {}, {.eps = -1}),
                 "running_stats_normalize: eps must be finite and at least 0, but got -1");
  EXPECT_REFUSED(ValueError, stats.normalize(x, {}, {.clip = -1}),
                 "running_stats_normalize: clip must be greater than 0, but got -1");
  EXPECT_TRUE(equals(stats.count(), {0, 0, 0}));
}

TEST_F(Errors, PolicyLoss) {
  const auto loss = [&](const PolicyLossOptions& options) { policy_loss(x, x, x, {}, options); };
  EXPECT_REFUSED(TypeError, policy_loss(longs, x, x),
                 "policy_loss: log_probs must be a float16, bfloat16, float32 or float64 tensor, "
                 "but got int64");
  EXPECT_REFUSED(
      ValueError, policy_loss(x, x.t(), x),
      "policy_loss: old_log_probs must have the shape of log_probs [2, 3], but got shape [3, 2]");
  EXPECT_REFUSED(ValueError, policy_loss(x, x, ones({3})),
                 "policy_loss: advantages must hold a value for each token or each row of "
                 "log_probs [2, 3], but got shape [3]");
  EXPECT_REFUSED(ValueError, loss({.weights = ones({2, 3, 1})}),
                 "policy_loss: weights must hold a value for each token or each row of log_probs "
                 "[2, 3], but got shape [2, 3, 1]");
  EXPECT_REFUSED(ValueError, loss({.kind = "trpo"}),
                 "policy_loss: kind must be one of 'ppo', 'gspo', 'cispo', 'sapo', 'gmpo', "
                 "'reinforce', 'dppo_tv', 'dppo_kl', 'dro', 'clip_cov', 'kl_cov', 'vespo', but got "
                 "'trpo'");
  EXPECT_REFUSED(ValueError, loss({.clip_low = -0.1}),
                 "policy_loss: clip_low must be at least 0, but got -0.1");
  EXPECT_REFUSED(ValueError, loss({.clip_high = kNan}),
                 "policy_loss: clip_high must be at least 0, but got nan");
  EXPECT_REFUSED(ValueError, loss({.dual_clip = 0.5}),
                 "policy_loss: dual_clip must be greater than 1, but got 0.5");
  EXPECT_REFUSED(ValueError, loss({.clamp = -1}),
                 "policy_loss: clamp must be greater than 0, but got -1");
  EXPECT_REFUSED(ValueError, loss({.reduction = "mean"}),
                 "policy_loss: reduction must be one of 'token_mean', 'seq_mean_token_mean', "
                 "'seq_mean_token_sum', 'sum', 'none', but got 'mean'");
  EXPECT_REFUSED(ValueError, loss({.denominator = -1.0}),
                 "policy_loss: denominator must be finite and at least 0, but got -1");
  EXPECT_REFUSED(ValueError, loss({.denominator = kInf}),
                 "policy_loss: denominator must be finite and at least 0, but got inf");
  EXPECT_REFUSED(ValueError, loss({.denominator = 1e-50}),
                 "policy_loss: denominator must be 0 or a normal float32, but got 1e-50");
  EXPECT_REFUSED(ValueError, loss({.denominator = ones({2})}),
                 "policy_loss: denominator must have one element, but got shape [2]");
  EXPECT_REFUSED(ValueError, loss({.reduction = "sum", .denominator = 2.0}),
                 "policy_loss: denominator must go with a reduction that divides by a count, but "
                 "got reduction 'sum'");
  EXPECT_REFUSED(ValueError, loss({.reduction = "none", .denominator = ones({})}),
                 "policy_loss: denominator must go with a reduction that divides by a count, but "
                 "got reduction 'none'");
}

TEST_F(Errors, OtherLosses) {
  const auto loss = [&](const PolicyLossOptions& options) { policy_loss(x, x, x, {}, options); };
  EXPECT_REFUSED(ValueError, loss({.kind = "cispo", .dual_clip = 3}),
                 "policy_loss: dual_clip must go with kind 'ppo' or 'gspo', or with DPPO, but got "
                 "kind 'cispo'");
  EXPECT_REFUSED(ValueError, loss({.kind = "sapo", .tau_pos = 0}),
                 "policy_loss: tau_pos must be from 0.001 to 50, but got 0");
  EXPECT_REFUSED(ValueError, loss({.kind = "sapo", .tau_neg = 51}),
                 "policy_loss: tau_neg must be from 0.001 to 50, but got 51");
  EXPECT_REFUSED(
      ValueError, kl_estimate(x, x, {}, {.kind = "full"}),
      "kl_estimate: kind must be one of 'k1', 'abs', 'k2', 'k3', 'kl', 'mse', 'low_var_kl', 'k1+', "
      "'abs+', 'k2+', 'k3+', 'kl+', 'mse+', 'low_var_kl+', but got 'full'");
  EXPECT_REFUSED(ValueError, kl_estimate(x, x, {}, {.cap = 0}),
                 "kl_estimate: cap must be greater than 0, but got 0");
  EXPECT_REFUSED(ValueError, kl_estimate(x, x, {}, {.clamp = 81}),
                 "kl_estimate: clamp must be greater than 0 and at most 80, but got 81");
  EXPECT_REFUSED(
      ValueError, kl_estimate(x, x.t()),
      "kl_estimate: ref_log_probs must have the shape of log_probs [2, 3], but got shape [3, 2]");
  EXPECT_REFUSED(ValueError, value_loss(x, x, x, {}, {.clip = -1}),
                 "value_loss: clip must be at least 0, but got -1");
  EXPECT_REFUSED(ValueError, value_loss(x, x, ones({2})),
                 "value_loss: returns must have the shape of values [2, 3], but got shape [2]");
}

TEST_F(Errors, Advantages) {
  const auto trace = [&](const VtraceOptions& options) { vtrace(x, x, x, x, {}, options); };
  EXPECT_REFUSED(ValueError, gae(x, ones({2, 4})),
                 "gae: values must have the shape of rewards [2, 3], but got shape [2, 4]");
  EXPECT_REFUSED(ValueError, gae(x, x, {}, {.lam = kNan}),
                 "gae: lam must be from 0 to 1, but got nan");
  EXPECT_REFUSED(ValueError, gae(x, x, {}, {.done = ones({2})}),
                 "gae: done must have the shape of rewards [2, 3], but got shape [2]");
  EXPECT_REFUSED(
      ValueError, gae(x, x, {}, {.bootstrap = ones({2}), .dim = 0}),
      "gae: bootstrap must hold one value for each row of rewards [2, 3], but got shape [2]");
  EXPECT_REFUSED(ValueError, gae(x, x, {}, {.next_values = x, .bootstrap = ones({2})}),
                 "gae: bootstrap must be left out when there are next_values, but got both");
  EXPECT_REFUSED(ValueError, discounted_returns(x, {}, {.gamma = 1.5}),
                 "discounted_returns: gamma must be from 0 to 1, but got 1.5");
  EXPECT_REFUSED(ValueError, discounted_returns(x, {}, {.dim = 2}),
                 "discounted_returns: dim must be from -2 to 1 for rewards [2, 3], but got 2");
  EXPECT_REFUSED(ValueError, trace({.rho_bar = -1}),
                 "vtrace: rho_bar must be at least 0, but got -1");
  EXPECT_REFUSED(ValueError, trace({.c_bar = 2}), "vtrace: c_bar must be from 0 to 1, but got 2");
  EXPECT_REFUSED(ValueError, trace({.rho_pg_bar = -1}),
                 "vtrace: rho_pg_bar must be at least 0, but got -1");
  EXPECT_REFUSED(ValueError, trace({.clamp = 21}),
                 "vtrace: clamp must be greater than 0 and at most 20, but got 21");
}

TEST_F(Errors, Rollout) {
  const auto correct = [&](const RolloutCorrectionOptions& options) {
    rollout_correction(x, x, {}, options);
  };
  const auto reject = [&](const RejectionRule& rule) { correct({.reject = {rule}}); };
  EXPECT_REFUSED(ValueError, correct({.level = "row"}),
                 "rollout_correction: level must be one of 'token', 'sequence', but got 'row'");
  EXPECT_REFUSED(ValueError, correct({.cap = 0}),
                 "rollout_correction: cap must be greater than 0, but got 0");
  EXPECT_REFUSED(ValueError, correct({.floor = 3}),
                 "rollout_correction: floor must be finite and at most cap (2), but got 3");
  EXPECT_REFUSED(ValueError, correct({.band = std::pair(2.0, 1.0)}),
                 "rollout_correction: band must have 0 <= low <= high, but got low 2 and high 1");
  EXPECT_REFUSED(ValueError, reject({"seq_max_k1", 2}),
                 "rollout_correction: reject must be one of 'token_k1', 'token_k2', 'token_k3', "
                 "'seq_sum_k1', 'seq_sum_k2', 'seq_sum_k3', 'seq_mean_k1', 'seq_mean_k2', "
                 "'seq_mean_k3', 'seq_max_k2', 'seq_max_k3', but got 'seq_max_k1'");
  EXPECT_REFUSED(
      ValueError, reject({"token_k2", 2, 1}),
      "rollout_correction: reject['token_k2'] must be one threshold, but got a low and a high");
  EXPECT_REFUSED(ValueError, reject({"token_k1", 0.5}),
                 "rollout_correction: reject['token_k1'] must be at least 1, or a low and a high, "
                 "but got 0.5");
  EXPECT_REFUSED(ValueError, rollout_metrics(x, x, {}, {.veto = 0}),
                 "rollout_metrics: veto must be finite and greater than 0, but got 0");
  EXPECT_REFUSED(ValueError, rollout_metrics(x, x, {}, {.clamp = 31}),
                 "rollout_metrics: clamp must be greater than 0 and at most 30, but got 31");
}

TEST_F(Errors, DensitiesAndScreening) {
  EXPECT_REFUSED(
      ValueError, tanh_normal_log_prob(x, x, ones({2})),
      "tanh_normal_log_prob: scale must broadcast to the shape of u [2, 3], but got shape [2]");
  EXPECT_REFUSED(ValueError, screen({}),
                 "screen: tensors must be a list of 1 to 8, but got a list of 0");
  EXPECT_REFUSED(ValueError, screen(std::vector(9, x)),
                 "screen: tensors must be a list of 1 to 8, but got a list of 9");
  EXPECT_REFUSED(ValueError, screen({x, ones({3})}),
                 "screen: tensors[1] must hold a value for each token or each row of tensors[0] "
                 "[2, 3], but got shape [3]");
}

TEST_F(Errors, Offsets) {
  const auto pack = [&](const Values& offsets) {
    aggregate(ones({6}), {}, {.offsets = from_values(offsets, at::kLong)});
  };
  EXPECT_REFUSED(ValueError, pack({1, 6}),
                 "aggregate: offsets must rise from 0 to the 6 positions, but got offsets[0] = 1");
  EXPECT_REFUSED(ValueError, pack({0, 4, 3, 6}),
                 "aggregate: offsets must rise from 0 to the 6 positions, but got offsets[2] = 3");
  EXPECT_REFUSED(ValueError, pack({0, 7, 6}),
                 "aggregate: offsets must rise from 0 to the 6 positions, but got offsets[1] = 7");
  EXPECT_REFUSED(ValueError, pack({0, 5}),
                 "aggregate: offsets must rise from 0 to the 6 positions, but got offsets[1] = 5");
  EXPECT_REFUSED(ValueError, pack({}),
                 "aggregate: offsets must hold the start of each row and then the end of the last, "
                 "but got shape [0]");
  EXPECT_REFUSED(ValueError, pack({0}),
                 "aggregate: offsets must hold the start of each row and then the end of the last, "
                 "but got shape [1]");
  EXPECT_REFUSED(TypeError, aggregate(ones({6}), {}, {.offsets = ones({2})}),
                 "aggregate: offsets must be an integer tensor, but got float32");
  EXPECT_REFUSED(ValueError, aggregate(x, {}, {.offsets = ones({2}, at::kLong)}),
                 "aggregate: x must be flat when there are offsets, but got shape [2, 3]");
}

TEST_F(Errors, HealthAndMetrics) {
  EXPECT_REFUSED(
      ValueError, Health{longs},
      "Health: record must be the health tensor of an rlguard operator, but got CPULongType[2, 3]");
  EXPECT_REFUSED(ValueError, to_numbers({{"loss", x}}),
                 "to_numbers: loss must be a 0-dim tensor, but got shape [2, 3]");
}

}  // namespace
}  // namespace rlguard::test
