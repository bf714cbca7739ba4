// The gradients of the token log-probs, as functions that autograd can differentiate.
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include "ops/vocabulary/token_log_probs.h"

namespace rlguard::ops {
namespace {

enum ScoringState : uint8_t { kScoredToken, kUsedTemperature = 2 };

/// Bool, with a last dimension of 1.
at::Tensor scored_rows(const Call& call) {
  return call.saved(0)[kUsedTemperature].gt(0).unsqueeze(-1);
}

/// Those of the logits and of the temperature.
template <class C>
Tensors scoring_gradients(const C& call, const at::Tensor& logits, double lowest) {
  const at::Tensor live = scored_rows(call);
  const auto column = [&](const at::Tensor& rows, double absent) {
    if (!rows.defined()) return logits.new_full({}, absent);
    return at::where(live, (rows.dim() == logits.dim() ? rows : rows.unsqueeze(-1)), absent)
        .to(logits.scalar_type());
  };
  at::Tensor allowed = logits.gt(lowest).logical_and(live);
  if (const Support support(call, call.support, call.support_offsets, {logits, "logits"});
      support.is_given()) {
    allowed = allowed.logical_and(support.mask());
  }
  at::Tensor y = at::where(allowed, logits, 0).mul(call.logit_scale);
  at::Tensor slope = y.new_full({}, call.logit_scale);
  if (call.softcap < math::kInfinity) {
    const at::Tensor tanh = y.div(call.softcap).tanh();
    y = tanh.mul(call.softcap);
    slope = slope.mul(tanh.square().neg().add(1));
  }
  const at::Tensor& own = call.temperature.tensor;
  const at::Tensor given = column(own, own.defined() ? 1 : call.temperature.number.value_or(1));
  const at::Tensor temperature = at::where(given.gt(0), given, 1), z = y.div(temperature);

  const at::Tensor all = z.masked_fill(allowed.ne(live), -math::kInfinity).log_softmax(-1);
  const at::Tensor p = all.exp(), log_p = at::where(allowed, all, 0);
  const at::Tensor& tokens = call.tokens.tensor;
  const at::Tensor one_hot =
      at::arange(logits.size(-1), tokens.options().dtype(at::kLong)).eq(tokens.unsqueeze(-1));
  const at::Tensor of_log_prob = column(call.gradient(TokenScoring::kValue).tensor, 0)
                                     .mul(call.saved(0)[kScoredToken].ge(0).unsqueeze(-1));
  const at::Tensor of_entropy =
      column(call.entropy ? call.gradient(TokenScoring::kEntropy).tensor : at::Tensor(), 0);
  const at::Tensor of_z = of_log_prob.mul(one_hot.to(p.scalar_type()).sub(p))
                              .sub(of_entropy.mul(p).mul(log_p.sub(p.mul(log_p).sum(-1, true))));
  const at::Tensor of_y = of_z.div(temperature);
  const at::Tensor of_temperature = of_y.mul(z).sum(-1, true).neg().mul(given.gt(0));
  return {at::where(allowed, of_y.mul(slope), 0),
          own.defined() && own.dim() < logits.dim() ? of_temperature.squeeze(-1) : of_temperature};
}

}  // namespace

Tensors differentiable_backward(const TokenLogProbsCall& call, UnitGradients /*unit*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(!call.has_group(),
                              "rlguard::token_log_probs has no second derivative with a group");
  const at::Tensor& logits = call.logits.tensor;
  return scoring_gradients(call, logits.to(call.saved(0).scalar_type()),
                           -largest_of(logits.scalar_type()));
}

Tensors differentiable_backward(const LinearTokenLogProbsCall& call, UnitGradients /*unit*/) {
  const at::ScalarType dtype = call.saved(0).scalar_type();
  const at::Tensor hidden = at::where(scored_rows(call), call.hidden.tensor.to(dtype), 0);
  const at::Tensor weight = call.weight.tensor.to(dtype), &bias = call.bias.tensor;
  at::Tensor logits = hidden.matmul(weight.t());
  if (bias.defined()) logits = logits.add(with_infinite_bans(bias).to(dtype));
  const Tensors gradients = scoring_gradients(call, logits, -largest_of(dtype));
  const int64_t rows = c10::multiply_integers(hidden.sizes().slice(0, hidden.dim() - 1));
  const at::Tensor flat = gradients[0].reshape({rows, weight.size(0)});
  return {gradients[0].matmul(weight), flat.t().mm(hidden.reshape({rows, weight.size(1)})),
          flat.sum(0), gradients[1]};
}

}  // namespace rlguard::ops
