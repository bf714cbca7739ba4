// Sampling on whole tensors. Weights are integers here, so that their sums are exact on any device.
#include <ATen/ops/where.h>

#include <bit>

#include "backends/common/draws.h"
#include "backends/portable/lanes.h"
#include "backends/portable/sampler.h"

namespace rlguard::portable {
namespace {

/// Integers in the order of their logits.
at::Tensor keys_of(const at::Tensor& logits) {
  const bool wide = logits.scalar_type() == at::kDouble;
  const at::Tensor magnitudes = logits.abs().view(wide ? at::kLong : at::kInt);
  return at::where(logits.lt(0), magnitudes.neg(), magnitudes);
}

/// Which keys are at or above the highest floor at which the weights reach `wanted`, by bisection.
at::Tensor above_floor(const at::Tensor& keys, const at::Tensor& weights,
                       const at::Tensor& wanted) {
  const auto reaches = [&](const at::Tensor& floor) {
    return weights.mul(keys.ge(floor)).sum(-1, true).ge(wanted);
  };
  const int64_t bits = 8 * keys.element_size() - 1;
  at::Tensor floor = keys.new_zeros(wanted.sizes());
  floor.masked_fill_(reaches(floor).logical_not(), int64_t{-1} << bits);
  for (int64_t bit = bits - 1; bit >= 0; --bit) {
    const at::Tensor raised = floor.add(int64_t{1} << bit);
    floor = at::where(reaches(raised), raised, floor);
  }
  return keys.ge(floor);
}

/// `total * fraction / 2^53` or a little less, in integers.
at::Tensor share_of(const at::Tensor& total, const at::Tensor& fraction) {
  const auto top = [](const at::Tensor& x, int bits) { return x.bitwise_right_shift(bits); };
  const at::Tensor high = top(total, 31), low = total.bitwise_and((int64_t{1} << 31) - 1);
  const at::Tensor coarse = top(fraction, 22), fine = fraction.bitwise_and((1 << 22) - 1);
  return high.mul(coarse).add(top(high.mul(fine), 22)).add(top(low.mul(coarse), 31));
}

template <class T>
void draw_as(const ops::Job& job, const math::SampleParams& params) {
  const at::Tensor logits = job.data().to(c10::CppTypeToScalarType<T>::value);
  const ConstantScope constants(logits.options());
  const auto column = [&](int k) { return job.row_outputs[k].unsqueeze(-1); };
  const auto plan = math::from_fields<math::Draw<Lanes>>(column);
  const at::Tensor random = plan.is_random().tensor;
  const at::Tensor keys = keys_of(logits);

  const auto one =
      static_cast<double>(int64_t{1} << (62 - std::bit_width<uint64_t>(logits.size(-1))));
  at::Tensor exact =
      only({random}, math::DrawWeights<T, Lanes>(params, plan)(logits)).tensor.mul(one);
  exact = exact.mul(above_floor(keys, keys.new_ones({}), plan.top_k.tensor.to(at::kLong))
                        .logical_or(plan.top_k.tensor.eq(0)));
  const at::Tensor before_top_p = exact.to(at::kLong);
  const at::Tensor top_p = only({random}, plan.top_p).tensor.mul(math::kRandomRange).to(at::kLong);
  const at::Tensor wanted = share_of(before_top_p.sum(-1, true), top_p).clamp_min(1);
  exact = exact.mul(above_floor(keys, before_top_p, wanted).logical_or(plan.top_p.tensor.ge(1)));

  const at::Tensor running = exact.to(at::kLong).cumsum(-1);
  const at::Tensor total = running.slice(-1, -1);
  const at::Tensor uniform = job.row_inputs[kernels::kRandomInput].tensor.unsqueeze(-1);
  const at::Tensor passed = running.le(share_of(total, uniform)).sum(-1, true);
  const at::Tensor token = at::where(random, passed, plan.token.tensor.to(at::kLong));
  // What the integers left out.
  const at::Tensor rest =
      exact.frac().mul(0x1p24).to(at::kLong).sum(-1, true).to(logits.dtype()).mul(0x1p-24);
  const Lanes log_prob =
      plan.log_prob(logits.gather(-1, token), total.to(logits.dtype()).add(rest).div(one));
  job.row_outputs[kernels::kFloorOutput].copy_(
      logits.masked_fill(exact.eq(0), math::kInfinity).amin(-1));
  job.row_outputs[kernels::kTokenOutput].copy_(token.squeeze(-1));
  job.row_outputs[kernels::kLogProbOutput].copy_(
      select({random}, log_prob, plan.temperature).tensor.squeeze(-1));
}

}  // namespace

void draw(const ops::Job& job, const void* given) {
  const auto& params = *static_cast<const math::SampleParams*>(given);
  job.float64 ? draw_as<double>(job, params) : draw_as<float>(job, params);
}

}  // namespace rlguard::portable
