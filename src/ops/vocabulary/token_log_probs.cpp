#include "ops/vocabulary/token_log_probs.h"

#include "rlguard/math/formulas/vocabulary/adjusted_log_probs.h"
#include "rlguard/math/formulas/vocabulary/token_log_probs.h"
#include "runtime/faults.h"

namespace rlguard::ops {

void TokenScoring::read(const Input& logits, const Input& tokens,
                        const Setting& given_temperature) {
  const Call& call = call_;
  if (tokens.tensor.sym_sizes() != logits.tensor.sym_sizes().slice(0, logits.tensor.dim() - 1)) {
    call.refuse_shape(tokens, "have all dimensions but the last of", logits);
  }
  const Input& temperature = temperature_ =
      row_setting(call, given_temperature, Kinds::kNumeric, 1, logits);
  dtype_ = has_float64({logits, temperature}) ? at::kDouble : at::kFloat;
  job_ = {.guard = call.guard(),
          .float64 = dtype_ == at::kDouble || needs_float64(temperature),
          .mask = call.mask(logits, true),
          .inputs = {logits},
          .row_inputs = {tokens, temperature}};
  if (support_.is_given() || softcap_ < math::kInfinity)
    job_.inputs.push_back({support_.flags(), "support", 1});
  labelled_ = job_;
  if (!support_.is_list()) return;
  labelled_.inputs[1].tensor = tokens.tensor;  // An id that is out of range is named by its row.
  job_.inputs[0].tensor = logits.tensor.gather(-1, support_.ids());
  if (!call.is_backward()) job_.row_inputs[0].tensor = support_.places_of(tokens.tensor);
}

math::TokenLogProbParams TokenScoring::params() const {
  const at::Tensor& logits = job_.data();
  return {largest_of(logits.scalar_type()),
          largest_of(dtype_),
          logits.is_meta() ? 0 : static_cast<double>(job_.shared_length.value_or(logits.size(-1))),
          static_cast<double>(first_token_),
          scale_,
          softcap_ / scale_,
          support_.is_given()};
}

void TokenScoring::share_vocabulary(const std::optional<std::vector<int64_t>>& shard) {
  if (!call_.has_group() && shard.has_value()) call_.refuse("shard", "go with a group", "none");
  if (!call_.has_group() || job_.data().is_meta()) return;
  if (support_.is_list()) call_.refuse("support", "be bool when there is a group", "ids");
  const Group group = call_.group();
  const int64_t own = job_.data().size(-1);
  const auto place = shard.value_or(std::vector{group.rank() * own, group.size() * own});
  if (own == 0)
    call_.refuse("logits", "hold a token on every rank", "shape " + shape_text(job_.data()));
  if (place.size() != 2 || place[0] < 0 || place[1] < own || place[0] > place[1] - own ||
      place[1] > math::kLargestVocabulary) {
    call_.refuse("shard",
                 c10::str("be the first of these ", own,
                          " tokens and the size of the vocabulary, at most 16777216"),
                 c10::str(at::IntArrayRef(place)));
  }
  first_token_ = place[0];
  job_.shared_length = place[1];
  group_ = group;
  // The forward pass has saved all that the logits' gradient needs of the other ranks.
  if (!call_.is_backward()) job_.group = group;
}

Tensors TokenScoring::add_results() {
  if (!job_.data().is_meta()) {
    // In int64, since a narrower comparison would wrap the index.
    const at::Tensor scored = labelled_.row_inputs[0].tensor.to(at::kLong).ne(ignore_index_);
    job_.mask = job_.mask.defined() ? scored.logical_and(job_.mask) : scored;
  }
  job_.row_outputs = {per_row(job_, dtype_), entropy_ ? per_row(job_, dtype_) : at::Tensor()};
  job_.row_used = per_row(job_, at::kBool);

  const at::Tensor state = add_row_state(job_, math::TokenLogProbs::kSaved);
  return {job_.row_outputs[0], job_.row_outputs[1], job_.row_used, {}, state};
}

at::Tensor TokenScoring::score(Job rows) const {
  if (support_.is_list() || rows.whole != nullptr) {
    rows.whole = &labelled_;
    rows.guard.raises = false;
  }
  return is_adjusted() ? run<math::AdjustedLogProbs>(rows, params())
                       : run<math::TokenLogProbs>(rows, params());
}

void TokenScoring::conclude(const at::Tensor& health) const {
  if (support_.is_list()) support_.relocate_culprit(health);
  raise_if_asked(job_.guard, health);
}

void TokenScoring::add_incoming_gradients(int k) {
  constexpr int kTemperature = 2;
  keep_rows_with_gradient(job_, call_.saved(0)[kTemperature]);
  job_.row_inputs.clear();
  add_row_inputs(job_, call_.saved(0));
  job_.row_inputs.push_back(call_.gradient(kValue));
  job_.row_inputs.push_back(entropy_ ? call_.gradient(kEntropy) : constant(0));
  if (call_.needs_gradient(k)) job_.row_outputs = {room_for_row_gradients(job_)};
}

void TokenScoring::differentiate_temperature(const Job& rows) const {
  if (rows.row_outputs.empty()) return;
  Job shared = rows;
  shared.group = group_;
  is_adjusted() ? run<math::AdjustedTemperatureGradient>(shared, params())
                : run<math::TokenTemperatureGradient>(shared, params());
}

void TokenScoring::differentiate_logits(const Job& rows, const at::Tensor& gradient) const {
  is_adjusted() ? run_gradient<math::AdjustedLogProbsGradient>(rows, params(), {gradient})
                : run_gradient<math::TokenLogProbsGradient>(rows, params(), {gradient});
}

at::Tensor TokenScoring::temperature_gradient(int k) const {
  at::Tensor gradient = call_.gradient_for(k, temperature_);
  if (!gradient.defined() || gradient.is_meta()) return gradient;
  sum_row_gradients(job_.row_outputs[0], gradient);
  // A greedy row is scored at 1, whatever its temperature.
  const at::Tensor used = temperature_.tensor.to(compute_dtype(job_));
  return gradient.masked_fill_(
      used.le(0).logical_and(used.isfinite()).logical_and(gradient.isnan().logical_not()), 0);
}

Tensors forward(const TokenLogProbsCall& call) {
  TokenScoring scoring(call, call.logits);
  scoring.share_vocabulary(call.shard);

  Tensors results = scoring.add_results();
  results[TokenScoring::kHealth] = scoring.score(scoring.job());
  if (scoring.support().is_list()) scoring.conclude(results[TokenScoring::kHealth]);
  return results;
}

Tensors backward(const TokenLogProbsCall& call) {
  Input logits = call.logits;
  const bool overwrites = call.inplace_backward && call.may_overwrite() &&
                          !logits.tensor.is_meta() && !may_overlap(logits.tensor);
  if (overwrites) {
    logits.tensor = logits.tensor.tensor_data();
    call.logits.tensor.unsafeGetTensorImpl()->bump_version();
  }
  TokenScoring scoring(call, logits);
  scoring.share_vocabulary(call.shard);
  scoring.add_incoming_gradients(1);
  scoring.differentiate_temperature(scoring.job());
  const at::Tensor of_logits = overwrites ? logits.tensor : call.gradient_for(0, logits);
  if (of_logits.defined() && scoring.support().is_list()) {
    const at::Tensor& listed = scoring.job().data();
    scoring.differentiate_logits(scoring.job(), listed);
    // All but one of the terms at any token are 0, so their order does not matter.
    of_logits.zero_().scatter_add_(-1, scoring.support().ids(), listed);
  } else if (of_logits.defined()) {
    scoring.differentiate_logits(scoring.job(), of_logits);
  }
  return {of_logits, scoring.temperature_gradient(1)};
}

}  // namespace rlguard::ops
