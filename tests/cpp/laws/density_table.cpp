#include "laws/step_references.h"
#include "laws/table.h"
#include "rlguard/densities.h"

namespace rlguard::test {
namespace {

using Tensors = std::vector<at::Tensor>;

Operation log1mexp_row() {
  return {.name = "log1mexp",
          .arguments = {{.name = "x",
                         .differentiable = true,
                         .mean = -0.5,
                         .spread = 1.5,
                         .domain = Argument::kNegative}},
          .run = [](const Call& c) { return result_of(log1mexp(c.data[0], c.mask, {c.policy})); },
          .reference = reference::log1mexp,
          .skipped_is_nan = true};
}

Argument parameter(std::string name, Argument::Extent extent = Argument::kFull) {
  return {.name = std::move(name), .extent = extent, .differentiable = true};
}

/// The variant "summed" sums over the last dimension.
Operation density_row(std::string name, const std::string& variant, std::vector<Argument> arguments,
                      Guarded (*function)(const Tensors&, const Mask&, const DensityOptions&),
                      reference::Density formula) {
  const bool summed = variant == "summed", linear = arguments.size() == 1;
  const auto run = [=](const Call& c) {
    Result result = result_of(function(c.data, c.mask, {c.policy, summed}));
    if (summed) result.valid.reset();
    return result;
  };
  return {.name = std::move(name),
          .variant = variant,
          .arguments = std::move(arguments),
          .run = run,
          .reference = [=](const Problem& p) { return reference::density(p, formula, summed); },
          .scopes = summed ? along(-1) : Split(all_positions),
          .second_derivative = linear ? SecondDerivative::kZero : SecondDerivative::kSome,
          .returns_valid = !summed,
          .skipped_is_nan = !summed,
          .drops_rows = summed};
}

Operation tanh_normal_row(const std::string& variant, Argument::Extent loc,
                          Argument::Extent scale) {
  return density_row(
      "tanh_normal_log_prob", variant,
      {{.name = "u", .differentiable = true, .spread = 3},
       parameter("loc", loc),
       {.name = "scale", .extent = scale, .differentiable = true, .domain = Argument::kPositive}},
      [](const Tensors& x, const Mask& mask, const DensityOptions& o) {
        return tanh_normal_log_prob(x[0], x[1], x[2], mask, o);
      },
      reference::tanh_normal_log_prob);
}

Operation normal_row(const std::string& variant, Argument::Extent log_scale) {
  return density_row(
      "normal_log_prob", variant,
      {parameter("x"), parameter("loc"), parameter("log_scale", log_scale)},
      [](const Tensors& x, const Mask& mask, const DensityOptions& o) {
        return normal_log_prob(x[0], x[1], x[2], mask, o);
      },
      reference::normal_log_prob);
}

Operation entropy_row(const std::string& variant) {
  return density_row(
      "normal_entropy", variant, {parameter("log_scale")},
      [](const Tensors& x, const Mask& mask, const DensityOptions& o) {
        return normal_entropy(x[0], mask, o);
      },
      reference::normal_entropy);
}

Operation normal_kl_row(const std::string& variant, Argument::Extent q_loc) {
  return density_row(
      "normal_kl", variant,
      {parameter("p_loc"), parameter("p_log_scale"), parameter("q_loc", q_loc),
       parameter("q_log_scale")},
      [](const Tensors& x, const Mask& mask, const DensityOptions& o) {
        return normal_kl(x[0], x[1], x[2], x[3], mask, o);
      },
      reference::normal_kl);
}

}  // namespace

std::vector<Operation> density_rows() {
  using enum Argument::Extent;
  return {log1mexp_row(), tanh_normal_row("shared_scale", kFull, kPerColumn),
          normal_row("full", kFull), entropy_row("full"), normal_kl_row("full", kFull)};
}

std::vector<Operation> density_variations() {
  using enum Argument::Extent;
  return {tanh_normal_row("full", kFull, kFull),
          tanh_normal_row("broadcast", kColumn, kScalar),
          tanh_normal_row("summed", kFull, kFull),
          normal_row("summed", kPerColumn),
          entropy_row("summed"),
          normal_kl_row("summed", kColumn)};
}

}  // namespace rlguard::test
