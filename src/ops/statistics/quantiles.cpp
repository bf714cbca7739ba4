#include "ops/statistics/quantiles.h"

#include <cmath>

#include "generated/statistics.h"
#include "runtime/packing.h"

namespace rlguard::ops {
namespace {

/// For the passes before the one that reports.
Guard in_silence(const Guard& guard) {
  const bool drops = guard.policy == math::Policy::kSkipRow;
  return {guard.operation, drops ? guard.policy : math::Policy::kSkip, false, false};
}

int fraction_bits(at::ScalarType dtype) {
  return dtype == at::kDouble ? 52 : dtype == at::kHalf ? 10 : dtype == at::kBFloat16 ? 7 : 23;
}

/// A tensor of at most one dimension that is read on the host.
std::vector<double> read_list(const Call& call, const char* name, const at::Tensor& given) {
  check_type(call.guard().operation, name, Kinds::kNumeric, given);
  if (given.dim() > 1)
    call.refuse(name, "have at most one dimension", "shape " + shape_text(given));
  if (given.is_meta()) return {};
  const at::Tensor host = given.cpu().to(at::kDouble).contiguous();
  return {host.const_data_ptr<double>(), host.const_data_ptr<double>() + host.numel()};
}

std::vector<double> shares_of(const MaskedQuantileCall& call) {
  const auto& [name, number, tensor] = call.q;
  if (!tensor.defined() && !number.has_value())
    call.refuse_missing(name, "be a number or a tensor");
  const std::vector<double> shares =
      tensor.defined() ? read_list(call, name, tensor) : std::vector{number.value_or(0)};
  if (tensor.defined() && !tensor.is_meta() && shares.empty())
    call.refuse(name, "hold a value", "shape [0]");
  for (const double share : shares) call.number(name, share, {0, 1, false, "from 0 to 1"});
  return shares;
}

bool lists_shares(const MaskedQuantileCall& call) {
  return call.q.tensor.defined() && call.q.tensor.dim() > 0;
}

}  // namespace

at::Tensor select_rank(Job job, math::Rank rank) {
  using math::RankSearch;
  constexpr int kBits = RankSearch::kDigitBits;
  const int binades = job.float64 ? RankSearch::kBinades<double> : RankSearch::kBinades<float>;
  job.guard = in_silence(job.guard);
  job.row_inputs = {constant(-binades), constant(0)};
  const auto find_digit = [&](double binade_step, double fraction_step) {
    job.row_outputs.clear();
    add_row_outputs(job, RankSearch::kRowOutputs);
    run<RankSearch>(job, {rank, binade_step, fraction_step});
    job.row_inputs = {{job.row_outputs[0]}, {job.row_outputs[1]}};
  };
  for (int step = (2 * binades + 2) >> kBits; step > 0; step >>= kBits) find_digit(step, 0);
  const int bits = fraction_bits(job.data().scalar_type());
  for (int known = 0; known < bits; known += kBits)
    find_digit(0, std::ldexp(1, -std::min(known + kBits, bits)));
  return job.row_outputs[2];
}

Tensors forward(const MaskedQuantileCall& call) {
  const std::vector<double> shares = shares_of(call);
  const Job job = job_along(call, call.x, call.dim);
  c10::SymDimVector sizes = job.pooled ? c10::SymDimVector() : row_sizes(job);
  if (lists_shares(call)) sizes.insert(sizes.begin(), call.q.tensor.sym_size(0));
  const at::Tensor value = new_tensor(job.data(), sizes, compute_dtype(job));
  sizes.insert(sizes.begin(), 2);
  const at::Tensor neighbours = new_tensor(job.data(), sizes, compute_dtype(job));
  if (value.is_meta()) return {value, run<math::Quantile>(job), neighbours};

  at::Tensor health;
  for (int64_t k = 0; k < std::ssize(shares); ++k) {
    const auto own = [&](const at::Tensor& all) { return lists_shares(call) ? all[k] : all; };
    Job one = job;
    if (health.defined()) one.guard = {.policy = job.guard.policy, .reports = false};
    one.row_inputs = {{select_rank(job, {shares[k]})}};
    one.row_outputs = {own(value), own(neighbours[0]), own(neighbours[1])};
    const at::Tensor found = run<math::Quantile>(one, {shares[k]});
    if (!health.defined()) health = found;
  }
  return {value, health, neighbours};
}

Tensors backward(const MaskedQuantileCall& call) {
  const std::vector<double> shares = shares_of(call);
  Job job = job_along(call, call.x, call.dim);
  at::Tensor gradient = call.gradient_for(0, call.x);
  if (gradient.is_meta()) return {gradient};
  at::Tensor sum;
  for (int64_t k = 0; k < std::ssize(shares); ++k) {
    const auto own = [&](const at::Tensor& all) -> Input {
      return {all.defined() && lists_shares(call) ? all[k] : all};
    };
    job.row_inputs = {own(call.saved(0)[0]), own(call.saved(0)[1]), own(call.gradient(0).tensor)};
    const at::Tensor part =
        shares.size() == 1 ? gradient : per_position(gradient, compute_dtype(job));
    run_gradient<math::QuantileGradient>(job, {shares[k]}, {part});
    sum = sum.defined() ? sum.add_(part) : part;
  }
  return {gradient.copy_(sum)};
}

Tensors forward(const MaskedHistogramCall& call) {
  constexpr int64_t kMostEdges = 4096, kAtOnce = math::CountBelow::kRowOutputs;
  const std::vector<double> edges = read_list(call, "edges", call.edges);
  const int64_t count = std::ssize(edges);
  if (!call.edges.is_meta() && (count == 0 || count > kMostEdges))
    call.refuse("edges", c10::str("hold 1 to ", kMostEdges, " values"), std::to_string(count));
  for (int64_t k = 0; k < count; ++k) {
    if (std::isnan(edges[k]) || (k > 0 && edges[k] <= edges[k - 1]))
      call.refuse("edges", "rise", c10::str("edges[", k, "] = ", edges[k]));
  }
  const Job whole = job_along(call, call.x, std::nullopt);
  const at::Tensor& data = whole.data();
  if (data.is_meta())
    return {new_tensor(data, {call.edges.sym_numel() + 1}, at::kLong),
            run<math::CountBelow>(whole)};

  // 0, the count below each edge, and the count of all.
  const at::Tensor below = new_tensor(data, {count + 2}, at::kLong).zero_();
  Job job = whole;
  job.whole = &whole;
  if (job.guard.policy == math::Policy::kPropagate) job.guard.policy = math::Policy::kSkip;
  job.pool_used = row_of(below, count + 1);
  at::Tensor health;
  for (int64_t first = 0; first < count; first += kAtOnce) {
    math::CountBelow::Params params{};
    job.row_outputs.clear();
    for (int64_t k = first; k < std::min(first + kAtOnce, count); ++k) {
      params.edges[k - first] = edges[k];
      job.row_outputs.push_back(row_of(below, k + 1));
    }
    const at::Tensor found = run<math::CountBelow>(job, params);
    if (first == 0) health = found;
    job.guard = in_silence(job.guard);
  }
  return {below.diff(), health};
}

}  // namespace rlguard::ops
