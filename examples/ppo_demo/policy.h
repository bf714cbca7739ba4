// A small network from observations to action logits.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/zeros.h>
#include <rlguard/normalize.h>

#include <cmath>
#include <vector>

#include "maze.h"

namespace demo {

class Policy {
 public:
  /// Banned actions get -inf.
  at::Tensor logits(const at::Tensor& observations, const at::Tensor& banned) const {
    return head_(second_(first_(observations).relu()).relu()).masked_fill(banned, -INFINITY);
  }

  std::vector<at::Tensor> parameters() const {
    return {first_.weight, first_.bias, second_.weight, second_.bias, head_.weight, head_.bias};
  }

 private:
  struct Layer {
    Layer(int64_t inputs, int64_t outputs, double norm)
        : weight(at::empty({outputs, inputs}).requires_grad_()),
          bias(at::zeros({outputs}).requires_grad_()) {
      rlguard::normc_(weight, norm);
    }
    at::Tensor operator()(const at::Tensor& x) const { return at::linear(x, weight, bias); }

    at::Tensor weight;
    at::Tensor bias;
  };

  static constexpr int64_t kWidth = 64;
  Layer first_{maze::kFeatures, kWidth, 1.0};
  Layer second_{kWidth, kWidth, 1.0};
  Layer head_{kWidth, maze::kActions, 0.01};  // Small, so that the first policy is near uniform.
};

inline at::Tensor log_probs_of(const at::Tensor& actions, const at::Tensor& logits) {
  return logits.log_softmax(-1).gather(-1, actions.unsqueeze(-1)).squeeze(-1);
}

}  // namespace demo
