// Gathers the healths of a step, and stops a run that keeps meeting bad values.
#pragma once

#include <filesystem>

#include "rlguard/state.h"
#include "rlguard/types.h"

namespace rlguard {

/// A fault is a bad value or a saturated result.
struct MonitorOptions {
  double max_bad_share = 0.25;  ///< Of the kept positions under any one name, in one step.
  int64_t max_bad_steps = 10;   ///< In a row.
  /// A folder for the inputs of faulty calls, in files that `torch.load` opens.
  std::optional<std::filesystem::path> save_to = std::nullopt;
  int64_t max_saves = 3;
  Group group = {};  ///< Its ranks count together, and raise together.
  Reporter reporter = {};
};

class RLGUARD_API Monitor {
 public:
  using Counters = std::map<std::string, double>;

  explicit Monitor(const MonitorOptions& options = {});
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  Monitor(Monitor&&) = default;
  Monitor& operator=(Monitor&&) = default;
  ~Monitor() = default;

  /// Adds a health to this step, without waiting for its device. `inputs` are saved if it shows a
  /// fault; on a device they are held, not copied, until the step ends.
  void record(const std::string& name, const Health& health, const NamedTensors& inputs = {});

  /// Ends the step, and gives counters such as "rlguard/<name>/bad". It reports the first fault
  /// under each name, and throws FaultError beyond a limit.
  Counters step();
  /// Those of the last step, even if it threw.
  Counters counters() const;

  StateDict state_dict() const;
  /// Refuses a damaged state, and then changes nothing.
  void load_state_dict(const StateDict& state);
  void save(torch::serialize::OutputArchive& archive) const;
  void load(torch::serialize::InputArchive& archive);

 private:
  class Core;
  std::shared_ptr<Core> core_;
};

}  // namespace rlguard
