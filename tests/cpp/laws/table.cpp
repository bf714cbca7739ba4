#include "laws/table.h"

#include <c10/util/accumulate.h>

#include <algorithm>

#include "rlguard/rlguard.h"
#include "support/tensors.h"

namespace rlguard::test {

Partition each_position(const Shape& shape) {
  return {shape, [](int64_t position) { return position; }};
}

Partition all_positions(const Shape& /*shape*/) {
  return {{}, [](int64_t /*position*/) { return 0; }};
}

Split along(int64_t dim) {
  return [dim](Shape shape) -> Partition {
    if (shape.empty()) return all_positions(shape);
    const auto axis = (dim < 0 ? shape.end() : shape.begin()) + dim;
    const int64_t length = *axis;
    const int64_t inner = c10::multiply_integers(axis + 1, shape.end());
    shape.erase(axis);
    return {shape, [=](int64_t i) { return i / (length * inner) * inner + i % inner; }};
  };
}

namespace {

using reference::kUnbounded;

Operation over_dim(std::optional<int64_t> dim, Operation operation) {
  operation.takes_offsets = dim != 0;
  if (dim) {
    operation.rows = operation.scopes = along(*dim);
    operation.least_rank = *dim > 0 ? *dim + 1 : 0;
  }
  return operation;
}

Operation log_ratio_row(std::string variant, const LogRatioOptions& options) {
  return {
      .name = "masked_log_ratio",
      .variant = std::move(variant),
      .arguments = {{.name = "log_p", .differentiable = true, .mean = -9, .spread = 8},
                    {.name = "log_q", .differentiable = true, .mean = -9, .spread = 8}},
      .run =
          [=](const Call& c) {
            return result_of(masked_log_ratio(c.data[0], c.data[1], c.mask, for_call(options, c)));
          },
      .reference =
          [=](const Problem& p) {
            return reference::log_ratio(p, options.clamp.value_or(kUnbounded));
          },
      .second_derivative = SecondDerivative::kZero,
      .takes_offsets = true};
}

// Without `extent`, the temperature is a number.
Operation temperature_row(std::string variant, std::optional<Argument::Extent> extent,
                          bool in_place = false) {
  const std::optional<double> number = extent ? std::nullopt : std::optional(0.7);
  std::vector<Argument> arguments = {{.name = "logits", .differentiable = true, .spread = 4}};
  if (extent) arguments.push_back(temperatures(*extent));
  return {.name = in_place ? "apply_temperature_" : "apply_temperature",
          .variant = std::move(variant),
          .arguments = arguments,
          .run =
              [=](const Call& c) {
                const NumberOrTensor t = number ? NumberOrTensor(*number) : c.data[1];
                return result_of(in_place ? apply_temperature_(writable(c.data[0]), t, {c.policy})
                                          : apply_temperature(c.data[0], t, {c.policy}));
              },
          .reference = [=](const Problem& p) { return reference::temperature(p, number); },
          .rows = each_position,
          .over_vocabulary = true,
          .takes_mask = false,
          .keeps_dtype = true};
}

Operation l2_row(std::string variant, const L2NormalizeOptions& options) {
  return over_dim(options.dim,
                  {.name = "l2_normalize",
                   .variant = std::move(variant),
                   .arguments = {{.name = "x", .differentiable = true, .spread = 3}},
                   .run =
                       [=](const Call& c) {
                         return result_of(l2_normalize(c.data[0], c.mask, for_call(options, c)));
                       },
                   .reference = reference::l2_normalize,
                   .reach = Reach::kScope,
                   .keeps_dtype = true});
}

Operation whiten_row(std::string variant, const WhitenOptions& options) {
  const auto run = [=](const Call& c) {
    return result_of(whiten(c.data[0], c.mask, for_call(options, c)));
  };
  const auto formula = [=](const Problem& p) {
    return reference::whiten(p, options.eps, options.correction, options.center);
  };
  return over_dim(options.dim, {.name = "whiten",
                                .variant = std::move(variant),
                                .arguments = {numbers("x")},
                                .run = run,
                                .reference = formula,
                                .reach = Reach::kScope});
}

enum class Grouping : uint8_t { kLastDimension, kSmallSize, kScatteredIds };

int64_t group_size(Grouping grouping, const Shape& shape) {
  if (grouping == Grouping::kLastDimension) return shape.empty() ? 1 : std::max(shape.back(), 1L);
  for (const int64_t size : {8, 6, 5, 3, 2}) {
    if (c10::multiply_integers(shape) % size == 0) return size;
  }
  return 1;
}

Partition groups_of(Grouping grouping, const Shape& shape) {
  const int64_t scores = c10::multiply_integers(shape);
  if (grouping == Grouping::kScatteredIds) {
    // Interleaved groups of unequal sizes, one of which holds a third of the scores.
    const int64_t groups = (scores + 6) / 7;
    return {{groups}, [=](int64_t i) { return i >= groups && i % 3 == 0 ? 0 : i % groups; }};
  }
  const int64_t size = group_size(grouping, shape);
  return {{scores / size}, [=](int64_t i) { return i / size; }};
}

at::Tensor scattered_ids(const at::Tensor& scores) {
  const Partition groups = groups_of(Grouping::kScatteredIds, scores.sizes().vec());
  const at::Tensor ids = scores.new_empty(scores.sizes(), at::device(at::kCPU).dtype(at::kLong));
  auto* id = ids.data_ptr<int64_t>();
  for (int64_t i = 0; i < ids.numel(); ++i) {
    // An odd multiplier maps distinct groups to distinct ids all over the range of int64.
    id[i] = static_cast<int64_t>(static_cast<uint64_t>(groups.part_of(i)) * 0x9E3779B97F4A7C15U);
  }
  return ids.to(scores.device());
}

Operation group_row(std::string variant, Grouping grouping, const GroupNormalizeOptions& options,
                    bool weighted = false) {
  std::vector<Argument> arguments = {numbers("scores", false)};
  if (weighted)
    arguments.push_back(
        {.name = "weights", .may_be_integer = true, .domain = Argument::kNotNegative});
  const Split groups = [=](const Shape& shape) { return groups_of(grouping, shape); };
  const auto run = [=](const Call& c) {
    const at::Tensor& scores = c.data[0];
    GroupNormalizeOptions chosen = for_call(options, c);
    if (weighted) chosen.weights = c.data[1];
    return result_of(grouping == Grouping::kScatteredIds
                         ? group_normalize(scores, scattered_ids(scores), chosen)
                         : group_normalize(scores, group_size(grouping, c.shape()), chosen));
  };
  const auto formula = [=](const Problem& p) {
    if (weighted || options.baseline == "runner_up")
      return reference::group_baseline(p, options.scale, options.eps);
    return reference::group_normalize(p, options.baseline == "leave_one_out", options.scale,
                                      options.eps);
  };
  return {.name = "group_normalize",
          .variant = std::move(variant),
          .arguments = arguments,
          .run = run,
          .reference = formula,
          .rows = groups,
          .scopes = groups,
          .reach = Reach::kScope,
          .takes_mask = false};
}

Operation stats_row(std::string variant, const StatsOptions& options) {
  const auto run = [=](const Call& c) -> Result {
    const Stats out = masked_stats(c.data[0], c.mask, for_call(options, c));
    return {.fields = {{"count", out.count},
                       {"sum", out.sum},
                       {"mean", out.mean},
                       {"var", out.var},
                       {"std", out.std},
                       {"min", out.min},
                       {"max", out.max}},
            .health = out.health};
  };
  const auto formula = [=](const Problem& p) { return reference::stats(p, options.correction); };
  return over_dim(options.dim, {.name = "masked_stats",
                                .variant = std::move(variant),
                                .arguments = {numbers("x")},
                                .run = run,
                                .reference = formula,
                                .stay_zero = {"sum"},
                                .returns_valid = false});
}

Operation mean_row(std::string variant, const MeanOptions& options) {
  const auto run = [=](const Call& c) {
    return result_of(masked_mean(c.data[0], c.mask, for_call(options, c)));
  };
  return over_dim(options.dim, {.name = "masked_mean",
                                .variant = std::move(variant),
                                .arguments = {numbers("x")},
                                .run = run,
                                .reference = reference::mean,
                                .second_derivative = SecondDerivative::kZero,
                                .returns_valid = false});
}

Operation quantile_row(std::string variant, double q, const QuantileOptions& options) {
  const auto run = [=](const Call& c) {
    return result_of(masked_quantile(c.data[0], q, c.mask, for_call(options, c)));
  };
  return over_dim(options.dim,
                  {.name = "masked_quantile",
                   .variant = std::move(variant),
                   .arguments = {numbers("x")},
                   .run = run,
                   .reference = [=](const Problem& p) { return reference::quantile(p, q); },
                   .returns_valid = false});
}

Operation log_sum_exp_row(std::string variant, const LogSumExpOptions& options) {
  const auto run = [=](const Call& c) {
    return result_of(masked_logsumexp(c.data[0], c.mask, for_call(options, c)));
  };
  return over_dim(options.dim, {.name = "masked_logsumexp",
                                .variant = std::move(variant),
                                .arguments = {numbers("x")},
                                .run = run,
                                .reference = reference::log_sum_exp,
                                .returns_valid = false});
}

Operation explained_variance_row() {
  const auto run = [](const Call& c) {
    return result_of(explained_variance(c.data[0], c.data[1], c.mask, {c.policy}));
  };
  return {.name = "explained_variance",
          .arguments = {numbers("predictions", false), numbers("targets", false)},
          .run = run,
          .reference = reference::explained_variance,
          .returns_valid = false};
}

Operation pearson_row() {
  const auto run = [](const Call& c) {
    return result_of(pearson(c.data[0], c.data[1], c.mask, {c.policy}));
  };
  return {.name = "pearson",
          .arguments = {numbers("x"), numbers("y")},
          .run = run,
          .reference = reference::pearson,
          .returns_valid = false};
}

// The elements of a RunningStats whose shape is the data's last `rank` dimensions.
Partition elements_of(const Shape& data, int64_t rank) {
  const Shape shape(data.end() - rank, data.end());
  return {shape, [size = c10::multiply_integers(shape)](int64_t i) { return i % size; }};
}

reference::State nothing_seen(int64_t /*element*/) { return {}; }

// A stream's state, with an element that has seen nothing and one that has not varied.
reference::State something_seen(int64_t element) {
  if (element % 7 == 5) return {};
  const auto variety = static_cast<double>(element % 11);
  return {5 + element % 3, 1.1 - 0.3 * variety, element % 7 == 3 ? 0 : 0.6 + variety};
}

RunningStats running_stats(const Call& call, int64_t rank, const reference::StateOfElement& state) {
  const Shape shape = elements_of(call.shape(), rank).shape;
  Values counts;
  Values means;
  Values vars;
  for (int64_t i = 0; i < c10::multiply_integers(shape); ++i) {
    const reference::State element = state(i);
    counts.push_back(static_cast<double>(element.count));
    means.push_back(element.mean);
    vars.push_back(element.var);
  }
  RunningStats stats(shape);
  RunningStats::StateDict dict = stats.state_dict();
  dict["count"] = from_values(counts, at::kLong).view(shape);
  dict["mean"] = from_values(means, at::kDouble).view(shape);
  dict["var"] = from_values(vars, at::kDouble).view(shape);
  stats.load_state_dict(dict);
  return stats.to(call.data[0].device());
}

Operation update_row(std::string variant, int64_t rank, const reference::StateOfElement& before) {
  const auto run = [=](const Call& c) -> Result {
    RunningStats stats = running_stats(c, rank, before);
    const Health health = stats.update(c.data[0], c.mask, {c.policy});
    return {{{"count", stats.count()}, {"mean", stats.mean()}, {"var", stats.var()}}, {}, health};
  };
  return {.name = "running_stats_update",
          .variant = std::move(variant),
          .arguments = {numbers("x", false)},
          .run = run,
          .reference = [=](const Problem& p) { return reference::running_update(p, before); },
          .scopes = [=](const Shape& shape) { return elements_of(shape, rank); },
          .returns_valid = false,
          .can_propagate = false,
          .least_rank = rank};
}

Operation normalize_row(std::string variant, int64_t rank, const RunningNormalizeOptions& options) {
  const auto run = [=](const Call& c) {
    const RunningStats stats = running_stats(c, rank, something_seen);
    return result_of(stats.normalize(c.data[0], c.mask, for_call(options, c)));
  };
  const auto formula = [=](const Problem& p) {
    const int64_t elements = c10::multiply_integers(elements_of(p.shape, rank).shape);
    return reference::running_normalize(p, elements, something_seen, options.eps,
                                        options.clip.value_or(kUnbounded));
  };
  return {.name = "running_stats_normalize",
          .variant = std::move(variant),
          .arguments = {numbers("x")},
          .run = run,
          .reference = formula,
          .least_rank = rank};
}

std::vector<Operation> core_rows() {
  using enum Argument::Extent;
  using enum Grouping;
  return {
      log_ratio_row("default", {}),
      log_ratio_row("unclamped", {.clamp = std::nullopt}),

      temperature_row("number", std::nullopt),
      temperature_row("per_row", kPerRow),
      temperature_row("scalar", kScalar),
      temperature_row("number", std::nullopt, /*in_place=*/true),
      temperature_row("column", kColumn, /*in_place=*/true),

      l2_row("default", {}),
      l2_row("dim0", {.dim = 0}),

      whiten_row("default", {}),
      whiten_row("dim1_no_eps", {.dim = 1, .eps = 0}),
      whiten_row("dim0_population", {.dim = 0, .eps = 1e-3, .correction = 0}),
      whiten_row("uncentered", {.dim = -1, .center = false}),

      group_row("default", kLastDimension, {}),
      group_row("leave_one_out", kSmallSize, {.baseline = "leave_one_out", .scale = false}),
      group_row("ids", kScatteredIds, {}),
      group_row("ids_leave_one_out", kScatteredIds, {.baseline = "leave_one_out", .eps = 0}),

      stats_row("default", {}),
      stats_row("last_dim", {.dim = -1, .correction = 0}),
      stats_row("dim0", {.dim = 0, .correction = 1.5}),
      mean_row("default", {}),
      mean_row("dim0", {.dim = 0}),
      mean_row("dim1", {.dim = 1}),
      pearson_row(),
      explained_variance_row(),
      quantile_row("default", 0.75, {}),
      log_sum_exp_row("last_dim", {.dim = -1}),

      update_row("scalar", 0, nothing_seen),
      update_row("vector", 1, something_seen),
      normalize_row("scalar_clipped", 0, {.clip = 5}),
      normalize_row("vector", 1, {.eps = 0}),
  };
}

}  // namespace

std::vector<Operation> core_variations() {
  using enum Grouping;
  return {group_row("weighted", kLastDimension, {}, /*weighted=*/true),
          group_row("ids_weighted", kScatteredIds, {.scale = false}, /*weighted=*/true),
          group_row("runner_up", kSmallSize, {.baseline = "runner_up"}),
          group_row("ids_runner_up", kScatteredIds, {.baseline = "runner_up", .scale = false}),
          quantile_row("median_by_row", 0.5, {.dim = -1}),
          quantile_row("least_by_column", 0, {.dim = 0}),
          quantile_row("greatest", 1, {}),
          log_sum_exp_row("default", {}),
          log_sum_exp_row("dim0", {.dim = 0})};
}

const std::vector<Operation>& operations() {
  static const std::vector<Operation> table = [] {
    std::vector<Operation> rows = core_rows();
    std::ranges::move(step_rows(), std::back_inserter(rows));
    std::ranges::move(density_rows(), std::back_inserter(rows));
    std::ranges::move(vocabulary_rows(), std::back_inserter(rows));
    return rows;
  }();
  return table;
}

}  // namespace rlguard::test
