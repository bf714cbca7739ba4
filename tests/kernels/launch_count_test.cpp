// A loss is at most two CUDA kernels forward and one backward, whatever its shape and options.
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>
#include <gtest/gtest.h>

#include "emulator/emulator.h"
#include "ops/scoped_backend.h"
#include "rlguard/losses.h"

namespace rlguard::test {
namespace {

TEST(Launches, ALossIsTwoForwardAndOneBackward) {
  const ops::ScopedBackend emulated(kernels::cuda_backend());
  for (const auto& shape : {std::vector<int64_t>{1, 20000}, {2000, 3}, {24, 300}}) {
    for (const char* reduction : {"token_mean", "seq_mean_token_mean", "none"}) {
      for (const char* policy : {"skip", "skip_row", "propagate"}) {
        SCOPED_TRACE(testing::Message() << shape[0] << " rows, " << reduction << ", " << policy);
        const at::Tensor zeros = at::zeros(shape);
        const at::Tensor log_probs = at::zeros(shape).requires_grad_();
        emulator::counters = {};
        const Loss loss = policy_loss(log_probs, zeros, zeros, {},
                                      {.reduction = reduction, .on_nonfinite = policy});
        EXPECT_EQ(emulator::counters.launches, 2);
        loss.value.backward(at::ones_like(loss.value));
        EXPECT_EQ(emulator::counters.launches, 3);
      }
    }
  }
}

TEST(Launches, SoIsEveryOtherReducedLoss) {
  const ops::ScopedBackend emulated(kernels::cuda_backend());
  const at::Tensor zeros = at::zeros({2, 9000});
  const at::Tensor x = at::zeros({2, 9000}).requires_grad_();
  emulator::counters = {};
  std::vector<Loss> losses{kl_estimate(x, zeros), value_loss(x, zeros, zeros), aggregate(x)};
  for (const char* kind : {"gspo", "cispo", "sapo", "gmpo", "reinforce"}) {
    losses.push_back(policy_loss(x, zeros, zeros, {}, {.kind = kind}));
  }
  EXPECT_EQ(emulator::counters.launches, 2 * std::ssize(losses));
  for (const Loss& loss : losses) loss.value.backward();
  EXPECT_EQ(emulator::counters.launches, 3 * std::ssize(losses));
}

}  // namespace
}  // namespace rlguard::test
