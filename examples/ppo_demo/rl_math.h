// All that differs between the runs: textbook_math.h and guarded_math.h each fill this in.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace demo {

inline constexpr int64_t kGroupSize = 8;  ///< Episodes that share a start and a goal.
inline constexpr double kClip = 0.2;

struct PolicyLoss {
  at::Tensor value;
  at::Tensor clip_fraction;
  at::Tensor kl;
};

class RlMath {
 public:
  virtual ~RlMath() = default;

  virtual void track_observations(const at::Tensor& observations, const at::Tensor& mask) = 0;
  virtual at::Tensor normalize_observations(const at::Tensor& observations,
                                            const at::Tensor& mask) = 0;
  virtual at::Tensor apply_temperature(const at::Tensor& logits,
                                       const at::Tensor& temperatures) = 0;
  virtual at::Tensor mean_reward(const at::Tensor& rewards) = 0;
  virtual at::Tensor advantages(const at::Tensor& rewards) = 0;
  virtual PolicyLoss policy_loss(const at::Tensor& log_probs, const at::Tensor& old_log_probs,
                                 const at::Tensor& advantages, const at::Tensor& mask) = 0;
};

}  // namespace demo
