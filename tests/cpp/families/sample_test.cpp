#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "rlguard/vocabulary.h"
#include "support/fixture.h"

namespace rlguard::test {
namespace {

using Shape = std::vector<int64_t>;

struct Filters {
  double temperature = 1;
  double top_k = 0;
  double top_p = 1;
  double min_p = 0;

  SampleOptions options() const { return {temperature, top_k, top_p, min_p}; }
};

std::ostream& operator<<(std::ostream& out, const Filters& f) {
  return out << "T " << f.temperature << ", top_k " << f.top_k << ", top_p " << f.top_p
             << ", min_p " << f.min_p;
}

// By sorting. A token stays if those strictly above it are fewer than k, and lighter than p.
Values probabilities(const Values& logits, const Filters& filters) {
  std::vector<size_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](size_t v) { return logits[v]; });
  Values weights;
  for (const double logit : logits) {
    const double weight = std::exp((logit - logits[order[0]]) / filters.temperature);
    weights.push_back(weight < filters.min_p ? 0 : weight);
  }
  const auto total = [&] { return std::accumulate(weights.begin(), weights.end(), 0.0); };
  const auto keep_until = [&](double limit, bool by_count) {
    double passed = 0, above = 0;
    for (size_t rank = 0; rank < order.size(); ++rank) {
      if (rank > 0 && logits[order[rank]] < logits[order[rank - 1]]) above = passed;
      passed += by_count ? 1 : weights[order[rank]];
      if (above >= limit) weights[order[rank]] = 0;
    }
  };
  if (filters.top_k > 0) keep_until(filters.top_k, true);
  if (filters.top_p < 1) keep_until(filters.top_p * total(), false);
  const double sum = total();
  for (double& weight : weights) weight /= sum;
  return weights;
}

const Filters kFilters[] = {{},
                            {.temperature = 0.4},
                            {.temperature = 30},
                            {.top_k = 1},
                            {.top_k = 4},
                            {.top_k = 99},
                            {.top_p = 0.01},
                            {.top_p = 0.6},
                            {.top_p = 0.95},
                            {.min_p = 0.2},
                            {.min_p = 1},
                            {.temperature = 1.7, .top_k = 7, .top_p = 0.85, .min_p = 0.1}};

class Sample : public SubjectTest {
 protected:
  at::Generator seeded(uint64_t seed) const {
    at::Generator generator = at::globalContext().defaultGenerator(subject().device).clone();
    generator.set_current_seed(seed);
    return generator;
  }

  Sampled draw(const at::Tensor& logits, SampleOptions options, uint64_t seed = 1) const {
    options.generator = seeded(seed);
    return sample(logits, options);
  }

  /// Each row's token is the one at which its distribution reaches the generator's number.
  void expect_inverted(const at::Tensor& logits, const Filters& filters, uint64_t seed) const {
    SCOPED_TRACE(testing::Message()
                 << logits.size(1) << " in " << logits.scalar_type() << " under " << filters);
    const Sampled out = draw(logits, filters.options(), seed);
    const Values uniform =
        values_of(out.value.new_empty({logits.size(0)}).random_(0, int64_t{1} << 53, seeded(seed)));
    for (int64_t row = 0; row < logits.size(0); ++row) {
      const Values expected = probabilities(values_of(logits[row]), filters);
      const auto token = out.value[row].item<int64_t>();
      const double before = std::accumulate(expected.begin(), expected.begin() + token, 0.0);
      const double bound = logits.scalar_type() == at::kDouble ? 100 * kDoubleBound : kFloatBound;
      EXPECT_NEAR(uniform[row] * 0x1p-53, before + expected[token] / 2,
                  expected[token] / 2 + bound);
      EXPECT_NEAR(out.log_prob[row].item<double>(), std::log(expected[token]),
                  bound * (1 - std::log(expected[token])));
    }
  }
};
RLGUARD_ON_EVERY_SUBJECT(Sample);

TEST_P(Sample, FollowsEachFiltersDistribution) {
  // With ties at the top, at the fourth place, and between the two zeros.
  const Values logits = {0.5, 2, -kInf, 1, 0.0, 2, -1, 1, -0.0, 1.5, -3, 1, -kInf};
  const int64_t draws = subject().slow ? 512 : 40'000;
  uint64_t seed = 0;
  for (const Filters& filters : kFilters) {
    const Values expected = probabilities(logits, filters);
    const Sampled out = draw(vec(logits).expand({draws, -1}), filters.options(), ++seed);
    const Values counts = values_of(out.value.bincount({}, std::ssize(logits)));
    double chi_square = 0;
    for (size_t v = 0; v < logits.size(); ++v) {
      const double mean = expected[v] * static_cast<double>(draws);
      EXPECT_TRUE(mean > 0 || counts[v] == 0) << "token " << v << " under " << filters;
      if (mean > 0) chi_square += (counts[v] - mean) * (counts[v] - mean) / mean;
    }
    // With 10 degrees of freedom, one trial in 10,000 is above this.
    EXPECT_LT(chi_square, 35.6) << filters;
    EXPECT_TRUE(
        near(out.log_prob.exp(), values_of(vec(expected, at::kDouble).take(out.value)), 1e-5))
        << filters;
  }
}

TEST_P(Sample, InvertsTheDistributionOfALargeVocabulary) {
  const Shape sizes = subject().slow ? Shape{1, 37, 2500} : Shape{1, 37, 2500, 151'936};
  size_t turn = 0;
  for (const int64_t size : sizes) {
    for (const Filters& filters : kFilters) {
      const at::ScalarType dtype = kFloatingTypes[(turn++ + size) % 4];
      // Every other row of a tensor whose rows are not contiguous either.
      const at::Tensor logits =
          place(normal({4, size, 2}, turn).mul(3).to(dtype)).slice(0, 0, 4, 2).select(2, 1);
      expect_inverted(logits, filters, turn);
    }
  }
}

TEST_P(Sample, InvertsLongContiguousRowsOfAnyShape) {
  using Reshape = at::Tensor (*)(const at::Tensor&);
  const Reshape shapes[] = {
      [](const at::Tensor& x) { return x.mul(3); },
      [](const at::Tensor& x) { return x.pow(3).sub(40); },  // A few take nearly all.
      [](const at::Tensor& x) { return x.round(); },         // Ties, also at -0 and 0.
      [](const at::Tensor& x) { return x.mul(1e-3); },       // Flat, around 0.
      [](const at::Tensor& x) { return x.masked_fill(x.lt(2.5), -kInf); },  // Mostly bans.
      [](const at::Tensor& x) { return std::get<0>(x.mul(2).sort()); }};  // The best side by side.
  const Shape sizes = subject().slow ? Shape{1501} : Shape{1024, 5003, 50'257};
  size_t turn = 0;
  for (const int64_t size : sizes) {
    for (size_t shape = 0; shape < std::size(shapes); ++shape) {
      for (const Filters& filters : kFilters) {
        SCOPED_TRACE(testing::Message() << "shape " << shape);
        const at::ScalarType dtype =
            std::array{at::kFloat, at::kHalf, at::kBFloat16}[(++turn + shape) % 3];
        expect_inverted(place(shapes[shape](normal({2, size}, turn)).to(dtype)), filters, turn);
      }
    }
  }
}

TEST_P(Sample, InvertsManyShortRows) {
  const int64_t rows = subject().slow ? 3 : 70;
  size_t turn = 0;
  for (const int64_t size : {1, 2, 3, 4, 18, 32, 33}) {
    for (const Filters& filters : kFilters) {
      const at::ScalarType dtype = kFloatingTypes[(turn++ + size) % 4];
      const at::Tensor spread = normal({rows, size}, turn).mul(2);
      const at::Tensor logits = place((turn % 3 == 0 ? spread.round() : spread).to(dtype));
      expect_inverted(turn % 5 == 0 ? logits.t().contiguous().t() : logits, filters, turn);
    }
  }
}

TEST_P(Sample, ShortRowsMayLieApartInSeveralDimensions) {
  const at::Tensor logits = place(normal({3, 80, 7}, 1).to(at::kFloat)).slice(1, 2, 77);
  const Filters filters{.top_k = 5, .top_p = 0.9};
  const Sampled apart = draw(logits, filters.options());
  const Sampled flat = draw(logits.reshape({-1, 7}), filters.options());
  EXPECT_TRUE(same_bits(apart.value.flatten(), flat.value));
  EXPECT_TRUE(same_bits(apart.log_prob.flatten(), flat.log_prob));
}

TEST_P(Sample, LongRowsMayBeGreedyOrBad) {
  const at::Tensor logits = place(normal({6, 3001}, 1).to(at::kBFloat16));
  for (const int64_t token : {2900, 700, 701}) logits.select(1, token).fill_(9);
  logits[1].fill_(-kInf);
  logits[2][3000].fill_(kInf);
  logits[3][2000].fill_(kInf);
  logits[3][1300].fill_(kNan);
  logits[4][0].fill_(9);
  const Sampled out =
      draw(logits, {.temperature = vec({0, 1, 1, 0, -1, kNan}), .fallback_token = 7});
  EXPECT_TRUE(equals(out.value, {700, 7, 7, 7, 0, 7}));
  EXPECT_TRUE(equals(out.log_prob, {0, kNan, kNan, kNan, 0, kNan}));
  EXPECT_EQ(counts_of(out.health), (Counts{6, 2, 2, 1, 1, 0, 0, 0, 4}));
  EXPECT_TRUE(contains(draw(logits.slice(0, 2), {}).health.str(), "logits[0, 3000] is inf"));
  EXPECT_TRUE(contains(draw(logits.slice(0, 3), {}).health.str(), "logits[0, 1300] is nan"));
}

TEST_P(Sample, EachRowHasItsOwnSettings) {
  std::vector<Filters> rows(std::begin(kFilters), std::end(kFilters));
  rows.insert(rows.begin() + 3,
              {{.temperature = 0, .top_p = 0.5}, {.temperature = -1, .top_k = -1}});
  const auto column = [&](double Filters::* setting, at::ScalarType dtype) {
    Values values;
    for (const Filters& row : rows) values.push_back(row.*setting);
    return vec(values, dtype);
  };
  for (const int64_t size : {9, 50}) {
    const at::Tensor logits = place(normal({std::ssize(rows), size}, 1).to(at::kFloat));
    const Sampled mixed =
        draw(logits, {column(&Filters::temperature, at::kFloat).unsqueeze(1),
                      column(&Filters::top_k, at::kInt), column(&Filters::top_p, at::kDouble),
                      column(&Filters::min_p, at::kFloat)});
    for (int64_t row = 0; row < std::ssize(rows); ++row) {
      const Sampled alike = draw(logits, rows[row].options());
      EXPECT_TRUE(same_bits(mixed.value[row], alike.value[row])) << rows[row];
      EXPECT_TRUE(same_bits(mixed.log_prob[row], alike.log_prob[row])) << rows[row];
    }
  }
}

TEST_P(Sample, AGreedyRowTakesItsFirstMaximumForCertain) {
  const Sampled out =
      draw(mat({{1, -kInf, 3, 3}, {-5, -7, -5, -6}}), {.temperature = vec({-1, 0})});
  EXPECT_TRUE(equals(out.value, {2, 0}));
  EXPECT_TRUE(equals(out.log_prob, {0, 0}));
}

TEST_P(Sample, ABadRowFallsBackAndLeavesTheOthersAlone) {
  const at::Tensor healthy = place(normal({8, 300}, 1).to(at::kFloat));
  const at::Tensor logits = healthy.clone();
  logits[1].fill_(kNan);
  logits[3].fill_(-kInf);
  logits[4].fill_(-kFloatMax);
  logits[6][299].fill_(kInf);
  const at::Tensor bad = vec({0, 1, 0, 1, 1, 0, 1, 0}, at::kBool);
  const Sampled expected = draw(healthy, {.top_p = 0.9});
  for (const char* policy : {"skip", "skip_row", "propagate"}) {
    const Sampled out = draw(logits, {.top_p = 0.9, .fallback_token = 7, .on_nonfinite = policy});
    EXPECT_TRUE(same_bits(out.value, expected.value.masked_fill(bad, 7)));
    EXPECT_TRUE(equals(out.log_prob, values_of(expected.log_prob.masked_fill(bad, kNan))));
    EXPECT_TRUE(same_bits(out.valid, bad.logical_not()));
    EXPECT_EQ(counts_of(out.health), (Counts{8, 4, 1, 1, 1, 1, 0, 0, 4}));
    EXPECT_EQ(out.health.str(), "sample: logits[1, 0] is nan; 4 of 8 rows skipped");
  }
  EXPECT_THROW(draw(logits, {.on_nonfinite = "raise"}), NonFiniteError);
}

TEST_P(Sample, ABadSettingInATensorIsFlagged) {
  const at::Tensor logits = mat({{0, 9}, {0, 9}});
  const std::pair<SampleOptions, const char*> cases[] = {
      {{.temperature = vec({0, kInf})}, "temperature[1] is inf"},
      {{.top_k = vec({1, -2}, at::kLong)}, "top_k[1] is out of domain"},
      {{.top_p = vec({0.5, 0})}, "top_p[1] is out of domain"},
      {{.top_p = vec({0.5, 1.5})}, "top_p[1] is out of domain"},
      {{.top_p = vec({0.5, kNan})}, "top_p[1] is nan"},
      {{.min_p = vec({0.5, -0.1})}, "min_p[1] is out of domain"},
      {{.min_p = vec({1, 2}, at::kLong)}, "min_p[1] is out of domain"}};
  for (const auto& [options, culprit] : cases) {
    const Sampled out = draw(logits, options);
    EXPECT_TRUE(equals(out.value, {1, 0})) << culprit;
    EXPECT_TRUE(equals(out.log_prob, {0, kNan})) << culprit;
    EXPECT_TRUE(contains(out.health.str(), culprit));
  }
}

TEST_P(Sample, AnyBitsGiveATokenThatIsAllowed) {
  std::mt19937_64 random(1);
  const auto any_bits = [&](at::IntArrayRef shape, at::ScalarType dtype) {
    const at::Tensor tensor = from_values({0}, dtype).new_empty(shape);
    std::generate_n(static_cast<uint8_t*>(tensor.data_ptr()), tensor.nbytes(), std::ref(random));
    return place(tensor);
  };
  const int64_t rows = subject().slow ? 24 : 300;
  int64_t valid_rows = 0;
  for (const at::ScalarType dtype : kFloatingTypes) {
    for (const int64_t size : {1, 3, 19, 130, 1100}) {
      for (const bool wild_settings : {false, true}) {
        const double lowest = -limits_of(dtype).largest;
        at::Tensor logits = any_bits({rows, size}, dtype);
        // Otherwise nearly every long row would be bad.
        logits.slice(0, rows / 4).nan_to_num_(-kInf, lowest, -kInf);
        const auto share = [&] {
          return wild_settings ? any_bits({rows}, at::kFloat)
                               : any_bits({rows}, at::kByte).add(0.5).div(256);
        };
        const Sampled out = draw(logits, {any_bits({rows}, dtype),
                                          any_bits({rows}, wild_settings ? at::kLong : at::kByte),
                                          share(), share().pow(8), std::nullopt, size - 1});
        ASSERT_TRUE(out.value.ge(0).logical_and(out.value.lt(size)).all().item<bool>());
        const at::Tensor allowed = logits.gather(1, out.value.unsqueeze(1)).squeeze(1).gt(lowest);
        const at::Tensor sound =
            allowed.logical_and(out.log_prob.le(0)).logical_and(out.log_prob.isfinite());
        const at::Tensor fell_back = out.value.eq(size - 1).logical_and(out.log_prob.isnan());
        EXPECT_TRUE(sound.where(out.valid, fell_back).all().item<bool>())
            << size << " in " << dtype;
        valid_rows += out.valid.sum().item<int64_t>();
      }
    }
  }
  EXPECT_GT(valid_rows, 12 * rows);
}

TEST_P(Sample, RepeatsWithAnyNumberOfThreads) {
  const at::Tensor logits = place(normal({3, 2, subject().slow ? 300 : 40'000}, 1).to(at::kFloat));
  const int threads = at::get_num_threads();
  at::set_num_threads(1);
  const Sampled first = draw(logits, {.top_p = 0.9});
  at::set_num_threads(2);
  const Sampled second = draw(logits, {.top_p = 0.9});
  at::set_num_threads(threads);
  EXPECT_TRUE(same_bits(first.value, second.value));
  EXPECT_TRUE(same_bits(first.log_prob, second.log_prob));
  EXPECT_FALSE(same_bits(first.value, draw(logits, {.top_p = 0.9}, 2).value));
}

TEST_P(Sample, TakesOneRowOrNone) {
  EXPECT_TRUE(same_bits(draw(vec({-kInf, 0}), {}).value, scalar(1, at::kLong)));
  EXPECT_EQ(draw(vec({}).view({2, 0, 5}), {.top_p = 0.5}).value.sizes(), (Shape{2, 0}));
}

}  // namespace
}  // namespace rlguard::test
