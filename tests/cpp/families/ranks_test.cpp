// Calls with a group equal the same call on all the data. The ranks take turns in one thread, so
// that every back end can be tested; api/gloo_rank.cpp has real processes.
#include <ATen/ops/ones_like.h>

#include "rlguard/rlguard.h"
#include "support/fixture.h"

namespace rlguard::test {
namespace {

constexpr int kRanks = 3;
constexpr double kAgreement = 2e-5;

/// Runs `body(group)` for each rank, again and again. A rank stops at the first collective for
/// which it lacks another's part, so each round gets one collective further.
template <class Body>
void on_each_rank(Body body) {
  struct NotYet : std::exception {};
  std::vector<at::Tensor> sent[kRanks];
  for (int done = 0, round = 0; done < kRanks; ++round) {
    ASSERT_LT(round, 20);
    done = 0;
    for (int rank = 0; rank < kRanks; ++rank) {
      size_t next = 0;
      const Group group(rank, kRanks, [&](std::vector<at::Tensor>& outputs, const at::Tensor& own) {
        if (next == sent[rank].size()) sent[rank].push_back(own.clone());
        for (int other = 0; other < kRanks; ++other) {
          if (next >= sent[other].size()) throw NotYet();
          outputs[other].copy_(sent[other][next]);
        }
        ++next;
      });
      try {
        body(group);
        ++done;
      } catch (const NotYet&) {
        continue;
      }
    }
  }
}

testing::AssertionResult agree(const at::Tensor& actual, const at::Tensor& expected) {
  const at::Tensor a = actual.detach().to(at::kDouble), e = expected.detach().to(at::kDouble);
  const double size = e.numel() > 0 ? e.nan_to_num(0).abs().max().item<double>() : 0;
  if (a.sizes() == e.sizes() && a.allclose(e, 0, kAgreement * size, true))
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << testing::PrintToString(values_of(a)) << " is not "
                                     << testing::PrintToString(values_of(e));
}

class Ranks : public SubjectTest {
 protected:
  /// Rank 1 has one row, of which nothing is kept, and rank 2 has a NaN.
  void draw(int64_t length) {
    x_ = place(normal({6, length}, 1).mul(0.3).sub(2).to(at::kFloat));
    y_ = x_.add(place(normal({6, length}, 2).mul(0.2).to(at::kFloat)));
    mask_ = place(normal({6, length}, 3).gt(-1));
    mask_[2].fill_(false);
    mask_[4][1].fill_(true);
    x_[4][1].fill_(kNan);
  }

  static at::Tensor part(const at::Tensor& whole, const Group& group) {
    constexpr int64_t kFirstRows[] = {0, 2, 3, 6};
    return whole.slice(0, kFirstRows[group.rank()], kFirstRows[group.rank() + 1]);
  }

  at::Tensor x_, y_, mask_;
};

TEST_P(Ranks, WhiteningAndItsGradientAreGlobal) {
  for (const auto& [length, policy] :
       {std::pair{5, "skip"}, {9000, "skip"}, {40, "skip_row"}, {40, "propagate"}}) {
    draw(length);
    const at::Tensor all = leaf(x_);
    const Guarded expected = whiten(all, mask_, {.on_nonfinite = policy});
    expected.value.backward(y_);
    on_each_rank([&, policy = policy](const Group& group) {
      const at::Tensor own = leaf(part(x_, group));
      const Guarded result =
          whiten(own, part(mask_, group), {.on_nonfinite = policy, .group = group});
      result.value.backward(part(y_, group));
      EXPECT_TRUE(agree(result.value, part(expected.value, group)));
      EXPECT_TRUE(agree(own.grad(), part(all.grad(), group)));
      EXPECT_EQ(counts_of(result.health), counts_of(expected.health));
      EXPECT_TRUE(contains(result.health.str(), "whiten: x[1, 1] is nan on rank 2"));
    });
  }
}

TEST_P(Ranks, StatisticsAreGlobalEvenIfARankHasNoData) {
  draw(30);
  const Stats expected = masked_stats(x_, mask_);
  on_each_rank([&](const Group& group) {
    const auto own = [&](const at::Tensor& t) {
      return group.rank() == 1 ? t.slice(0, 0, 0) : part(t, group);
    };
    const Stats stats = masked_stats(own(x_), own(mask_), {.group = group});
    for (const auto field :
         {&Stats::count, &Stats::sum, &Stats::mean, &Stats::var, &Stats::min, &Stats::max}) {
      EXPECT_TRUE(agree(stats.*field, expected.*field));
    }
    EXPECT_TRUE(agree(masked_mean(own(x_), own(mask_), {.group = group}).value, expected.mean));
    EXPECT_TRUE(agree(pearson(own(x_), own(y_), own(mask_), {.group = group}).value,
                      pearson(x_, y_, mask_).value));
  });
}

TEST_P(Ranks, RolloutMetricsAndWeightsAreGlobal) {
  draw(30);
  const RolloutMetrics drift = rollout_metrics(x_, y_, mask_, {.veto = 0.7});
  const RolloutCorrection weights =
      rollout_correction(x_, y_, mask_, {.cap = 1.2, .normalize = true});
  on_each_rank([&](const Group& group) {
    const at::Tensor x = part(x_, group), y = part(y_, group), mask = part(mask_, group);
    const RolloutMetrics own_drift = rollout_metrics(x, y, mask, {.veto = 0.7, .group = group});
    const RolloutCorrection own =
        rollout_correction(x, y, mask, {.cap = 1.2, .normalize = true, .group = group});
    for (const auto& [name, value] : drift.metrics)
      EXPECT_TRUE(agree(own_drift.metrics.at(name), value)) << name;
    for (const auto& [name, value] : weights.metrics)
      EXPECT_TRUE(agree(own.metrics.at(name), value)) << name;
    EXPECT_TRUE(agree(own.value, part(weights.value, group)));
  });
}

TEST_P(Ranks, AllRaiseTogether) {
  draw(8);
  int raised = 0;
  on_each_rank([&](const Group& group) {
    try {
      whiten(part(x_, group), part(mask_, group), {.on_nonfinite = "raise", .group = group});
      ADD_FAILURE() << "rank " << group.rank() << " went on";
    } catch (const NonFiniteError& error) {
      EXPECT_TRUE(contains(error.what(), "is nan on rank 2"));
      raised |= 1 << group.rank();
    }
  });
  EXPECT_EQ(raised, 0b111);
}

TEST_P(Ranks, LogProbsOverASplitVocabularyEqualThoseOfTheWhole) {
  for (const int64_t vocabulary : {9, 9000}) {
    const int64_t firsts[] = {0, 1, vocabulary / 2, vocabulary};
    const at::Tensor logits = place(normal({6, vocabulary}, 4).mul(3).to(at::kFloat));
    logits[1].slice(0, 0, firsts[2]).fill_(-kInf);  // Two ranks hold nothing but bans.
    logits[3][vocabulary - 2].fill_(kNan);
    const auto last = static_cast<double>(vocabulary - 1);
    const at::Tensor tokens = vec({0, last, 2, 1, last + 1, -100}, at::kLong),
                     temperature = vec({1, 0.5, 2, 1, 1, 1});
    const auto score = [&](const at::Tensor& given, TokenLogProbsOptions options) {
      options.temperature = temperature;
      TokenLogProbs result = token_log_probs(given, tokens, {}, options);
      result.value.add(result.entropy, 0.3).backward(at::ones_like(result.value));
      return result;
    };
    const at::Tensor whole = leaf(logits);
    const TokenLogProbs expected = score(whole, {});
    on_each_rank([&](const Group& group) {
      const int64_t first = firsts[group.rank()], end = firsts[group.rank() + 1];
      const at::Tensor own = leaf(logits.slice(1, first, end));
      const TokenLogProbs result =
          score(own, {.group = group, .shard = std::pair(first, vocabulary)});
      EXPECT_TRUE(agree(result.value, expected.value));
      EXPECT_TRUE(agree(result.entropy, expected.entropy));
      EXPECT_TRUE(same_bits(result.valid, expected.valid));
      EXPECT_TRUE(agree(own.grad(), whole.grad().slice(1, first, end)));
      EXPECT_EQ(result.health.str(), expected.health.str());
    });
  }
}

TEST_P(Ranks, OneCollectiveMergesResultsOfEveryKind) {
  draw(30);
  const Stats stats = masked_stats(x_, mask_);
  const Loss loss = policy_loss(x_, y_, y_, mask_);
  RunningStats running({30}, {.device = subject().device});
  running.update(x_, mask_);
  on_each_rank([&](const Group& ranks) {
    int collectives = 0;
    const Group group(ranks.rank(), kRanks,
                      [&](std::vector<at::Tensor>& outputs, const at::Tensor& own) {
                        ++collectives;
                        const at::Tensor all = ranks.gather(own);
                        for (int rank = 0; rank < kRanks; ++rank) outputs[rank].copy_(all[rank]);
                      });
    const at::Tensor x = part(x_, group), y = part(y_, group), mask = part(mask_, group);
    Stats own_stats = masked_stats(x, mask);
    Loss own_loss = policy_loss(x, y, y, mask);
    RunningStats own_running({30}, {.device = subject().device});
    own_running.update(x, mask);
    Health health = group.rank() == 0 ? Health() : own_stats.health;
    at::Tensor rows = scalar(static_cast<double>(x.size(0)), at::kLong);
    merge_across({&own_stats, &own_loss, &own_running, &health, &rows}, group);

    EXPECT_EQ(collectives, 1);
    for (const auto field : {&Stats::count, &Stats::sum, &Stats::mean, &Stats::var, &Stats::std,
                             &Stats::min, &Stats::max}) {
      EXPECT_TRUE(agree(own_stats.*field, stats.*field));
    }
    for (const auto& [name, value] : loss.metrics)
      EXPECT_TRUE(agree(own_loss.metrics.at(name), value)) << name;
    EXPECT_EQ(counts_of(own_loss.health), counts_of(loss.health));
    EXPECT_TRUE(same_bits(own_running.count(), running.count()));
    EXPECT_TRUE(agree(own_running.mean(), running.mean()));
    EXPECT_TRUE(agree(own_running.var(), running.var()));
    EXPECT_TRUE(contains(health.str(), "masked_stats: x[1, 1] is nan on rank 2"));
    EXPECT_TRUE(equals(rows, {6}));
  });
}

TEST_P(Ranks, AllRefuseToMergeMetricsOfDifferentNames) {
  for (const Metrics& odd :
       {Metrics{{"b", scalar(1)}}, Metrics{{"a", scalar(1)}, {"b", scalar(2)}}}) {
    on_each_rank([&](const Group& group) {
      Means means{group.rank() == 1 ? odd : Metrics{{"a", scalar(1)}}, scalar(1)};
      try {
        merge_across({&means}, group);
        ADD_FAILURE() << "rank " << group.rank() << " merged them";
      } catch (const c10::ValueError& error) {
        EXPECT_TRUE(contains(error.msg(), "the same kinds, shapes and metric names on all ranks"));
      }
    });
  }
}

TEST_P(Ranks, AGlobalDenominatorGivesTheWholeBatchsGradient) {
  draw(12);
  for (const char* reduction : {"token_mean", "seq_mean_token_mean", "seq-mean-token-sum"}) {
    const at::Tensor all = leaf(x_);
    aggregate(all, mask_, {.reduction = reduction}).value.backward();
    on_each_rank([&](const Group& group) {
      const at::Tensor own = leaf(part(x_, group)), mask = part(mask_, group);
      const at::Tensor count =
          global_denominator({screen({own}, mask).valid}, group, {.reduction = reduction});
      aggregate(own, mask, {.reduction = reduction, .denominator = count}).value.backward();
      EXPECT_TRUE(agree(own.grad().div(kRanks), part(all.grad(), group)));
    });
  }
}

TEST_P(Ranks, ShardedGradientsAreClippedAsOne) {
  for (const double last : {12e30, kNan}) {
    on_each_rank([&](const Group& group) {
      const Values shards[] = {{3e30}, {}, {last}};
      const at::Tensor shard = leaf(vec(shards[group.rank()])), copy = leaf(vec({4e30}));
      shard.mutable_grad() = shard.detach().clone();
      copy.mutable_grad() = copy.detach().clone();
      const std::vector<int64_t> copies(group.rank() > 0 ? 1 : 0, 1);
      const Reduced norm = clip_grad_norm_({shard, copy}, 13, {.group = group, .copies = copies});
      EXPECT_TRUE(near(norm.value, {last > 0 ? 13e30 : kNan}));
      EXPECT_TRUE(near(copy.grad(), {last > 0 ? 4.0 : 0.0}));
      EXPECT_TRUE(
          contains(norm.health.str(), last > 0 ? "ok" : "parameters[0].grad[0] is nan on rank 2"));
    });
  }
}

RLGUARD_ON_EVERY_SUBJECT(Ranks);

}  // namespace
}  // namespace rlguard::test
