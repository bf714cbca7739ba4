// Soft actor-critic on a pendulum, which learns to swing up through planted faults: NaN
// observations, infinite rewards and flipped gradient bits. It exits nonzero if it does not learn.
#include <fmt/format.h>
#include <rlguard/rlguard.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/utils.h>

#include <numbers>

namespace {

using torch::Tensor;
namespace nn = torch::nn;

constexpr int64_t kPendulums = 4, kEpisode = 200, kEpisodes = 16, kBatch = 128, kWidth = 64;
constexpr double kGamma = 0.98, kEntropyWeight = 0.1, kFaultShare = 0.01;

/// Gymnasium's Pendulum-v1, several at a time.
class Pendulums {
 public:
  Pendulums()
      : angle_((torch::rand({kPendulums}) * 2 - 1) * std::numbers::pi),
        speed_(torch::rand({kPendulums}) * 2 - 1) {}

  Tensor observe() const { return torch::stack({angle_.cos(), angle_.sin(), speed_}, 1); }

  /// Takes actions from -1 to 1, and gives the rewards.
  Tensor step(const Tensor& actions) {
    const Tensor torque = 2 * actions.squeeze(1), upright = angle_.sin().atan2(angle_.cos());
    const Tensor cost = upright.square() + 0.1 * speed_.square() + 0.001 * torque.square();
    speed_ = (speed_ + 0.05 * (15 * angle_.sin() + 3 * torque)).clamp(-8, 8);
    angle_ = angle_ + 0.05 * speed_;
    return -cost;
  }

 private:
  Tensor angle_, speed_;
};

Tensor with_faults(const Tensor& x, double value) {
  return x.masked_fill(torch::rand_like(x) < kFaultShare, value);
}

nn::Sequential network(int64_t inputs, int64_t outputs) {
  return nn::Sequential(nn::Linear(inputs, kWidth), nn::ReLU(), nn::Linear(kWidth, kWidth),
                        nn::ReLU(), nn::Linear(kWidth, outputs));
}

struct Critics : nn::Module {
  nn::Sequential first = register_module("first", network(4, 1));
  nn::Sequential second = register_module("second", network(4, 1));

  /// [2, batch].
  Tensor forward(const Tensor& states, const Tensor& actions) {
    const Tensor both = torch::cat({states, actions}, 1);
    return torch::cat({first->forward(both), second->forward(both)}, 1).t();
  }
};

class Agent {
 public:
  Agent() { follow_critics(1); }

  rlguard::RunningStats observations{{3}};
  rlguard::Health health;

  Tensor act(const Tensor& seen) {
    const torch::NoGradGuard no_grad;
    return draw(observations.normalize(seen).value).actions;
  }

  /// A row of `batch` is an observation, the action, the reward and the next observation.
  void learn(const Tensor& batch, bool flips_a_bit) {
    const std::vector<Tensor> parts = batch.split_with_sizes({3, 1, 1, 3}, 1);
    // A mask alone would come too late: a NaN that enters a network spoils every weight's gradient.
    // `normalize` gives 0 in its place, and says where.
    const rlguard::Guarded now = observations.normalize(parts[0]);
    const rlguard::Guarded next = observations.normalize(parts[3]);
    const Tensor has_state = now.valid.all(1), has_both = has_state & next.valid.all(1);

    const rlguard::Advantages targets = td_targets(parts[2], next.value, has_both);
    const rlguard::Loss critic_loss =
        rlguard::value_loss(critics_.forward(now.value, parts[1]), {},
                            targets.returns.t().expand({2, -1}), targets.valid.t(), {.huber = 10});
    critic_optimizer_.zero_grad();
    critic_loss.value.backward();
    if (flips_a_bit) critics_.parameters()[2].grad().view(torch::kInt)[3][5].bitwise_xor_(1 << 30);
    critic_guard_.step();

    const Drawn drawn = draw(now.value);
    const Tensor worth = critics_.forward(now.value, drawn.actions).amin(0);
    actor_optimizer_.zero_grad();
    rlguard::aggregate(kEntropyWeight * drawn.log_probs - worth, has_state)
        .value.backward({}, {}, false, actor_->parameters());
    actor_guard_.step();

    follow_critics(0.02);
    health = health + now.health + targets.health;
  }

  double skipped_steps() const {
    const char* key = "rlguard/total_skipped_steps";
    return critic_guard_.metrics().at(key) + actor_guard_.metrics().at(key);
  }

 private:
  struct Drawn {
    Tensor actions, log_probs;
  };

  Drawn draw(const Tensor& states) {
    const std::vector<Tensor> heads = actor_->forward(states).chunk(2, 1);
    const Tensor scale = heads[1].clamp(-5, 2).exp();
    const Tensor u = heads[0] + scale * torch::randn_like(scale);
    return {u.tanh(),
            rlguard::tanh_normal_log_prob(u, heads[0], scale, {}, {.sum_last_dim = true}).value};
  }

  /// Each transition is a row of one step. A pendulum has only time limits, so none terminates.
  rlguard::Advantages td_targets(const Tensor& rewards, const Tensor& next, const Tensor& mask) {
    const torch::NoGradGuard no_grad;
    const Drawn drawn = draw(next);
    const Tensor soft_values =
        targets_.forward(next, drawn.actions).amin(0) - kEntropyWeight * drawn.log_probs;
    return rlguard::discounted_returns(rewards, mask.unsqueeze(1),
                                       {.gamma = kGamma, .bootstrap = soft_values});
  }

  void follow_critics(double rate) {
    const torch::NoGradGuard no_grad;
    const std::vector<Tensor> slow = targets_.parameters(), fast = critics_.parameters();
    for (size_t k = 0; k < slow.size(); ++k) slow[k].lerp_(fast[k], rate);
  }

  nn::Sequential actor_ = network(3, 2);
  Critics critics_, targets_;
  torch::optim::Adam actor_optimizer_{actor_->parameters(), 2e-3};
  torch::optim::Adam critic_optimizer_{critics_.parameters(), 2e-3};
  rlguard::Guard actor_guard_{actor_, actor_optimizer_}, critic_guard_{critics_, critic_optimizer_};
};

}  // namespace

int main() try {
  torch::manual_seed(0);
  torch::set_num_threads(1);
  Agent agent;
  const Tensor replay = torch::empty({kEpisodes * kEpisode * kPendulums, 8});
  int64_t stored = 0;
  std::vector<double> returns;
  for (int64_t episode = 0; episode < kEpisodes; ++episode) {
    Pendulums pendulums;
    Tensor seen = with_faults(pendulums.observe(), NAN);
    double total = 0;
    for (int64_t step = 0; step < kEpisode; ++step) {
      if (episode == 0) agent.observations.update(seen);
      const Tensor actions = agent.act(seen), rewards = pendulums.step(actions);
      const Tensor next = with_faults(pendulums.observe(), NAN);
      replay.narrow(0, stored, kPendulums)
          .copy_(torch::cat({seen, actions, with_faults(rewards, INFINITY).unsqueeze(1), next}, 1));
      stored += kPendulums;
      total += rewards.mean().item<double>();
      seen = next;
      if (episode > 0) {
        agent.learn(replay.index_select(0, torch::randint(stored, {kBatch}, torch::kLong)),
                    /*flips_a_bit=*/step == 100 && episode % 5 == 0);
      }
    }
    returns.push_back(total);
    fmt::print("episode {:2}: return {:7.1f}, {} bad values so far, {} steps skipped\n", episode,
               total, agent.health.bad().item<int64_t>(), agent.skipped_steps());
  }
  const double last = std::accumulate(returns.end() - 4, returns.end(), 0.0) / 4;
  fmt::print("The mean return went from {:.0f} to {:.0f}.\n", returns[0], last);
  return last > -300 ? 0 : 1;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
