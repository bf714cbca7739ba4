// An operator of one's own that calls rlguard, and gets its gradient from it.
#include <rlguard/rlguard.h>
#include <torch/library.h>

namespace {

/// The GRPO loss from logits, with the health of every part.
std::tuple<at::Tensor, at::Tensor> grpo_loss(const at::Tensor& logits, const at::Tensor& tokens,
                                             const at::Tensor& old_log_probs,
                                             const at::Tensor& rewards, const at::Tensor& mask,
                                             int64_t group_size) {
  const auto scored = rlguard::token_log_probs(logits, tokens, mask, {.entropy = false});
  const auto advantages = rlguard::group_normalize(rewards, group_size);
  const auto loss =
      rlguard::policy_loss(scored.value, old_log_probs, advantages.value, scored.valid);
  return {loss.value, (scored.health + advantages.health + loss.health).tensor()};
}

}  // namespace

// With no dispatch key, autograd follows the calls inside.
TORCH_LIBRARY(my_trainer, library) { library.def("grpo_loss", grpo_loss); }
