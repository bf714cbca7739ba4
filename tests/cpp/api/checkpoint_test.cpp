// Saving and loading a RunningStats.
#include <torch/serialize.h>

#include <sstream>

#include "rlguard/running_stats.h"
#include "support/tensors.h"

namespace rlguard::test {
namespace {

RunningStats trained(uint64_t seed, const RunningStatsOptions& options = {}) {
  RunningStats stats({2}, options);
  stats.update(normal({5 + static_cast<int64_t>(seed), 2}, seed));
  return stats;
}

void expect_same_state(const RunningStats& actual, const RunningStats& expected) {
  EXPECT_TRUE(same_bits(actual.count(), expected.count()));
  EXPECT_TRUE(same_bits(actual.mean(), expected.mean()));
  EXPECT_TRUE(same_bits(actual.var(), expected.var()));
}

TEST(Checkpoint, AStateDictHoldsCopies) {
  RunningStats stats = trained(1);
  const RunningStats::StateDict state = stats.state_dict();
  EXPECT_EQ(state.size(), 4);
  EXPECT_TRUE(equals(state.at("version"), {1}));

  RunningStats loaded({2});
  loaded.load_state_dict(state);
  expect_same_state(loaded, stats);
  for (RunningStats* continued : {&stats, &loaded}) continued->update(normal({3, 2}, 2));
  expect_same_state(loaded, stats);
  EXPECT_TRUE(same_bits(state.at("mean"), trained(1).mean()));
}

TEST(Checkpoint, LoadingKeepsTheDtypeAndTheTensors) {
  RunningStats narrow({2}, {.dtype = at::kFloat});
  const at::Tensor mean = narrow.mean();
  narrow.load_state_dict(trained(1).state_dict());
  EXPECT_TRUE(same_bits(mean, trained(1).mean().to(at::kFloat)));
}

TEST(Checkpoint, ADamagedStateIsRefusedAndChangesNothing) {
  struct Damage {
    const char* key;
    at::Tensor value;  // If undefined, the key is removed.
    const char* message;
  };
  const Damage damages[] = {
      {"version", {}, "RunningStats: state must hold the tensor 'version', but it is missing"},
      {"version", from_values({2}, at::kLong).squeeze(),
       "running_stats_load: version must be 1, but got 2"},
      {"var", {}, "RunningStats: state must hold the tensor 'var', but it is missing"},

      {"count", from_values({3, -1}, at::kLong),
       "running_stats_load: count must be at least 0, but got -1"},
      {"count", from_values({3, 1.5}),
       "running_stats_load: count must be an integer tensor, but got float32"},
      {"mean", from_values({0, kNan}, at::kDouble),
       "running_stats_load: mean must be finite, but got nan"},
      {"mean", from_values({0, 0, 0}, at::kDouble),
       "running_stats_load: mean must have the shape of this object [2], but got shape [3]"},
      {"var", from_values({1, kInf}, at::kDouble),
       "running_stats_load: var must be finite and at least 0, but got inf"},
      {"var", from_values({1, -1}, at::kDouble),
       "running_stats_load: var must be finite and at least 0, but got -1"},
      {"var", from_values({1}, at::kDouble),
       "running_stats_load: var must have the shape of mean [2], but got shape [1]"},
  };
  for (const auto& [key, value, message] : damages) {
    RunningStats::StateDict state = trained(2).state_dict();
    state[key] = value;
    if (!value.defined()) state.erase(key);
    RunningStats stats = trained(1);
    EXPECT_EQ(message_of<c10::Error>([&] { stats.load_state_dict(state); }), message);
    expect_same_state(stats, trained(1));
  }
}

TEST(Checkpoint, AStateThatDoesNotFitFloat32IsRefused) {
  RunningStats::StateDict state = trained(2).state_dict();
  state["var"] = from_values({1, 1e300}, at::kDouble);
  RunningStats narrow = trained(1, {.dtype = at::kFloat});
  EXPECT_THROW(narrow.load_state_dict(state), c10::ValueError);
  expect_same_state(narrow, trained(1, {.dtype = at::kFloat}));
}

TEST(Checkpoint, TorchSaveAndLoadRestoreEveryBit) {
  std::stringstream file;
  torch::save(trained(1), file);
  RunningStats loaded({2});
  torch::load(loaded, file);
  expect_same_state(loaded, trained(1));
}

TEST(Checkpoint, AnArchiveOfSomethingElseIsRefused) {
  torch::serialize::OutputArchive other_shape;
  RunningStats({3}).save(other_shape);
  torch::serialize::OutputArchive other_object;
  other_object.write("weight", from_values({1}));
  for (torch::serialize::OutputArchive* written : {&other_shape, &other_object}) {
    std::stringstream file;
    written->save_to(file);
    torch::serialize::InputArchive archive;
    archive.load_from(file);
    RunningStats stats = trained(1);
    EXPECT_THROW(stats.load(archive), c10::ValueError);
    expect_same_state(stats, trained(1));
  }
}

TEST(Checkpoint, TheStateMovesBetweenDevices) {
  RunningStats stats = trained(1);
  stats.to(at::kMeta).merge(RunningStats({2}, {.device = at::kMeta}));
  for (const at::Tensor& state : {stats.count(), stats.mean(), stats.var()}) {
    EXPECT_TRUE(state.is_meta());
  }
}

}  // namespace
}  // namespace rlguard::test
