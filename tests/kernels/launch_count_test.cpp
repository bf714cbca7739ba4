// A loss is one CUDA kernel forward and one backward, whatever its shape and options.
#include <ATen/ops/arange.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>
#include <gtest/gtest.h>

#include "emulator/emulator.h"
#include "rlguard/gradients.h"
#include "rlguard/losses.h"
#include "runtime/scoped_backend.h"

namespace rlguard::test {
namespace {

template <class Call>
void expect_one_each_way(const at::Tensor& zeros, Call loss_of) {
  const ops::ScopedBackend emulated(kernels::cuda_backend());
  emulator::counters = {};
  const Loss loss = loss_of(zeros.clone().requires_grad_());
  EXPECT_EQ(emulator::counters.launches, 1);
  loss.value.backward(at::ones_like(loss.value));
  EXPECT_EQ(emulator::counters.launches, 2);
}

TEST(Launches, ALossIsOneEachWay) {
  for (const auto& shape : {std::vector<int64_t>{1, 20000}, {600, 3}, {24, 300}, {900}}) {
    const at::Tensor zeros = at::zeros(shape);
    const Offsets offsets = shape.size() == 1 ? Offsets(at::arange(0, 901, 100)) : std::nullopt;
    for (const char* kind : {"ppo", "gspo"}) {
      for (const char* reduction : {"token_mean", "seq_mean_token_mean", "none"}) {
        for (const char* policy : {"skip", "skip_row", "propagate"}) {
          SCOPED_TRACE(c10::str(shape[0], " rows, ", kind, ", ", reduction, ", ", policy));
          expect_one_each_way(zeros, [&](const at::Tensor& x) {
            return policy_loss(
                x, zeros, zeros, {},
                {.kind = kind, .reduction = reduction, .on_nonfinite = policy, .offsets = offsets});
          });
        }
      }
    }
  }
}

TEST(Launches, SoIsEveryOtherLoss) {
  const at::Tensor zeros = at::zeros({2, 9000});
  expect_one_each_way(zeros, [&](const at::Tensor& x) { return kl_estimate(x, zeros); });
  expect_one_each_way(zeros, [&](const at::Tensor& x) { return value_loss(x, zeros, zeros); });
  expect_one_each_way(zeros, [&](const at::Tensor& x) { return aggregate(x); });
  for (const char* kind : {"cispo", "sapo", "gmpo", "reinforce"}) {
    for (const char* reduction : {"token_mean", "none"}) {
      expect_one_each_way(zeros, [&](const at::Tensor& x) {
        return policy_loss(x, zeros, zeros, {}, {.kind = kind, .reduction = reduction});
      });
    }
  }
}

TEST(Launches, AClipIsThreeForEach160TensorsAndOneForAll) {
  const ops::ScopedBackend emulated(kernels::cuda_backend());
  std::vector<at::Tensor> parameters(161);
  for (size_t k = 0; k < parameters.size(); ++k) {
    parameters[k] = at::zeros({3}, k % 2 == 0 ? at::kHalf : at::kFloat);
    parameters[k].mutable_grad() = at::ones_like(parameters[k]);
  }
  emulator::counters = {};
  clip_grad_norm_(parameters, 1);
  EXPECT_EQ(emulator::counters.launches, 2 * 3 + 1);
}

}  // namespace
}  // namespace rlguard::test
