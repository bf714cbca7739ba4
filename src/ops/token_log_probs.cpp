#include "ops/token_log_probs.h"

namespace rlguard::ops {

TokenScoring::TokenScoring(const Call& call, const Input& logits) : call_(call) {
  const Input tokens = call.tensor("tokens", Kinds::kInteger);
  if (tokens.tensor.sym_sizes() != logits.tensor.sym_sizes().slice(0, logits.tensor.dim() - 1)) {
    call.refuse_shape(tokens, "have all dimensions but the last of", logits);
  }
  const Input temperature = read_row_setting(call, "temperature", Kinds::kNumeric,
                                             call["temperature"].toDouble(), logits);
  dtype_ = has_float64({logits, temperature}) ? at::kDouble : at::kFloat;
  job_ = {.guard = call.guard(),
          .float64 = dtype_ == at::kDouble || needs_float64(temperature),
          .mask = read_row_mask(call, logits),
          .inputs = {logits},
          .row_inputs = {tokens, temperature}};
}

std::string TokenScoring::arguments(const std::string& own_options) {
  return "Tensor tokens, Tensor? mask=None, *, float temperature=1.0, Tensor? "
         "temperature_tensor=None, "
         "int ignore_index=-100, bool entropy=True, " +
         own_options + ", str on_nonfinite='skip'";
}

math::TokenLogProbParams TokenScoring::params() const {
  const at::Tensor& logits = job_.data();
  return {largest_of(logits.scalar_type()), largest_of(dtype_),
          logits.is_meta() ? 0 : static_cast<double>(logits.size(-1))};
}

Tensors TokenScoring::add_results() {
  if (!job_.data().is_meta()) {
    // In int64, since a narrower comparison would wrap the index.
    const at::Tensor scored =
        job_.row_inputs[0].tensor.to(at::kLong).ne(call_["ignore_index"].toInt());
    job_.mask = job_.mask.defined() ? scored.logical_and(job_.mask) : scored;
  }
  job_.row_outputs = {per_row(job_, dtype_),
                      call_.flag("entropy") ? per_row(job_, dtype_) : at::Tensor()};
  job_.row_used = per_row(job_, at::kBool);

  const at::Tensor state = add_row_state(job_, math::TokenLogProbs::kSaved);
  return {job_.row_outputs[0], job_.row_outputs[1], {}, job_.row_used, state};
}

void TokenScoring::add_incoming_gradients() {
  constexpr int kTemperature = 2;
  keep_rows_with_gradient(job_, call_.saved(0)[kTemperature]);
  job_.row_inputs.clear();
  add_row_inputs(job_, call_.saved(0));
  job_.row_inputs.push_back(call_.gradient(kValue));
  job_.row_inputs.push_back(call_.flag("entropy") ? call_.gradient(kEntropy) : constant(0));
}

namespace {

/// False if each dimension steps over all that the finer ones span.
bool may_overlap(const at::Tensor& tensor) {
  c10::SmallVector<std::pair<int64_t, int64_t>> dims;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) > 1) dims.emplace_back(tensor.stride(d), tensor.size(d));
  }
  std::ranges::sort(dims);
  int64_t span = 1;
  for (const auto& [stride, size] : dims) {
    if (stride < span) return true;
    span += stride * (size - 1);
  }
  return false;
}

Tensors forward(const Call& call) {
  const Input logits = read_logits(call, "logits");
  TokenScoring scoring(call, logits);

  Tensors results = scoring.add_results();
  results[TokenScoring::kHealth] = run<math::TokenLogProbs>(scoring.job(), scoring.params());
  return results;
}

Tensors backward(const Call& call) {
  Input logits = read_logits(call, "logits");
  const bool overwrites = call.flag("inplace_backward") && call.may_overwrite() &&
                          !logits.tensor.is_meta() && !may_overlap(logits.tensor);
  if (overwrites) {
    logits.tensor = logits.tensor.tensor_data();
    call["logits"].toTensor().unsafeGetTensorImpl()->bump_version();
  }
  TokenScoring scoring(call, logits);
  scoring.add_incoming_gradients();
  return run_gradient<math::TokenLogProbsGradient>(
      scoring.job(), scoring.params(), {overwrites ? logits.tensor : call.gradient_for(0, logits)});
}

}  // namespace

Operators token_log_prob_operators() {
  return {{"token_log_probs",
           "Tensor logits, " + TokenScoring::arguments("bool inplace_backward=False"),
           TokenScoring::kReturns,
           forward,
           {.kernel = backward, .outputs = 2, .saved = 1}}};
}

}  // namespace rlguard::ops
