#include "rlguard/monitor.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <fmt/format.h>

#include <mutex>
#include <set>
#include <sstream>

#include "core/services.h"
#include "monitor/evidence.h"
#include "monitor/saved_state.h"
#include "runtime/health.h"
#include "runtime/report.h"

namespace rlguard {

using namespace monitor;

namespace {

constexpr int64_t kMonitorVersion = 1;
/// The calls that are held before they are added up.
constexpr size_t kRoom = 1024;
constexpr std::streamsize kHealthBytes = sizeof(int64_t) * kernels::kHealthWords;
constexpr const char* kFields[kernels::kCulprit] = {
    "kept",    "used",          "bad",     "nan",       "pos_inf",
    "neg_inf", "out_of_domain", "clamped", "saturated", "empty_rows"};

/// On the CPU, in the order in which their names first came.
using Healths = std::vector<std::pair<std::string, at::Tensor>>;

int64_t word(const at::Tensor& health, int k) { return health.const_data_ptr<int64_t>()[k]; }
int64_t faults_of(const at::Tensor& health) {
  return word(health, kernels::kBad) + word(health, kernels::kSaturated);
}

template <class Value>
Value& entry_of(std::vector<std::pair<std::string, Value>>& entries, const std::string& name) {
  const auto found = std::ranges::find(entries, name, &std::pair<std::string, Value>::first);
  return (found != entries.end() ? *found : entries.emplace_back(name, Value())).second;
}

/// One copy from each device.
void bring_to_host(std::vector<Recorded>& calls) {
  for (const Recorded& first : calls) {
    const at::Device device = first.health.device();
    if (device.is_cpu()) continue;
    std::vector<at::Tensor> there;
    for (const Recorded& call : calls) {
      if (call.health.device() == device) there.push_back(call.health);
    }
    const at::Tensor here = at::stack(there).cpu();
    int64_t row = 0;
    for (Recorded& call : calls) {
      if (call.health.device() == device) call.health = here[row++];
    }
  }
}

/// Adds up the healths of each name and device, so that memory is bounded however long a step
/// lasts. The first calls that hold inputs stay as they are.
std::vector<Recorded> folded(std::vector<Recorded> calls) {
  constexpr size_t kMostWithInputs = 256;
  std::vector<Recorded> kept;
  std::vector<std::pair<std::string, std::vector<Recorded>>> groups;
  for (Recorded& call : calls) {
    const bool stays = !call.inputs.empty() && kept.size() < kMostWithInputs;
    (stays ? kept : entry_of(groups, c10::str(call.health.device(), " ", call.name)))
        .push_back(std::move(call));
  }
  for (const auto& [key, group] : groups) {
    std::vector<at::Tensor> healths(group.size());
    std::ranges::transform(group, healths.begin(), &Recorded::health);
    kept.push_back({group[0].name, ops::sum_healths(healths), {}});
  }
  return kept;
}

Healths sums_by_name(const std::vector<Recorded>& calls) {
  Healths sums;
  for (const Recorded& call : calls) {
    at::Tensor& sum = entry_of(sums, call.name);
    sum = sum.defined() ? ops::add_healths(sum, call.health) : call.health;
  }
  return sums;
}

/// Ranks may have recorded different names, or none.
Healths sums_over_ranks(const Group& group, const Healths& own) {
  if (!group.name().has_value()) return own;
  std::string bytes;
  for (const auto& [name, health] : own) {
    bytes.append(name).append(1, '\0').append(static_cast<const char*>(health.const_data_ptr()),
                                              kHealthBytes);
  }
  Healths sums;
  int64_t rank = 0;
  for (const std::string& theirs : group.gather(bytes)) {
    std::istringstream stream(theirs);
    for (std::string name; std::getline(stream, name, '\0');) {
      at::Tensor& table = entry_of(sums, name);
      if (!table.defined()) table = ops::empty_health(at::kCPU).repeat({group.size(), 1});
      stream.read(static_cast<char*>(table[rank].mutable_data_ptr()), kHealthBytes);
    }
    ++rank;
  }
  for (auto& [name, table] : sums) table = ops::merge_ranks_healths(table);
  return sums;
}

}  // namespace

class Monitor::Core {
 public:
  explicit Core(const MonitorOptions& options) : options_(options) {
    TORCH_CHECK_VALUE(options.max_bad_share >= 0 && options.max_bad_share <= 1,
                      "Monitor: max_bad_share must be from 0 to 1, but got ",
                      options.max_bad_share);
    TORCH_CHECK_VALUE(options.max_bad_steps >= 0,
                      "Monitor: max_bad_steps must be at least 0, but got ", options.max_bad_steps);
    TORCH_CHECK_VALUE(options.max_saves >= 0, "Monitor: max_saves must be at least 0, but got ",
                      options.max_saves);
  }

  void record(const std::string& name, const Health& health, const NamedTensors& inputs) {
    TORCH_CHECK_VALUE(!name.empty() && name.find('\0') == std::string::npos,
                      "Monitor: name must be some text, but got '", name, "'");
    if (!health.tensor().defined()) return;
    TORCH_CHECK_VALUE(!health.tensor().is_meta(),
                      "Monitor: health must have values, but got one on the meta device");
    ops::refuse_capture("Monitor", health.tensor().device());
    const std::scoped_lock lock(mutex_);
    Recorded call{name, health.tensor().contiguous(), {}};
    const bool known = call.health.is_cpu();
    if (options_.save_to && counts_[kSaves] < options_.max_saves &&
        (!known || faults_of(call.health) > 0)) {
      for (const auto& [key, tensor] : inputs.items("inputs")) {
        if (tensor.defined())
          call.inputs.emplace_back(key, known ? tensor.detach().clone() : tensor.detach());
      }
    }
    calls_.push_back(std::move(call));
    if (calls_.size() < room_) return;
    calls_ = folded(std::move(calls_));
    room_ = kRoom + 2 * calls_.size();
  }

  Counters step() {
    const std::scoped_lock lock(mutex_);
    std::vector<Recorded> calls = std::exchange(calls_, {});
    bring_to_host(calls);
    const Healths sums = sums_over_ranks(options_.group, sums_by_name(calls));
    const int64_t step = counts_[kSteps]++;
    const Worst worst = count(sums);
    const std::string saved = save_inputs(std::move(calls), step);

    const auto text = [&](const Healths::value_type& entry) {
      return fmt::format("Monitor: at step {}, in {}: {}", step, entry.first,
                         Health(entry.second).str());
    };
    if (worst.share > options_.max_bad_share) {
      throw FaultError(fmt::format("{}; a share of {:.3g} is more than max_bad_share ({}){}",
                                   text(*worst.entry), worst.share, options_.max_bad_share, saved));
    }
    if (counts_[kStreak] > options_.max_bad_steps) {
      throw FaultError(
          fmt::format("{}; {} steps in a row with a fault are more than max_bad_steps ({}){}",
                      text(*worst.entry), counts_[kStreak], options_.max_bad_steps, saved));
    }
    for (const auto& entry : sums) {
      if (faults_of(entry.second) > 0 && warned_.insert(entry.first).second)
        ops::report(options_.reporter, text(entry) + saved);
    }
    return counters_;
  }

  Counters counters() {
    const std::scoped_lock lock(mutex_);
    return counters_;
  }

  StateDict state_dict() {
    const std::scoped_lock lock(mutex_);
    bring_to_host(calls_);
    const Healths open = sums_by_name(calls_);
    std::vector<std::string> names;
    const at::Tensor healths = at::empty({std::ssize(open), kernels::kHealthWords}, at::kLong);
    for (const auto& [name, health] : open) {
      healths[std::ssize(names)].copy_(health);
      names.push_back(name);
    }
    return sealed({{"counts", ops::sent(counts_, at::kCPU)},
                   {"warned", tensor_of({warned_.begin(), warned_.end()})},
                   {"names", tensor_of(names)},
                   {"healths", healths}},
                  kMonitorVersion);
  }

  void load_state_dict(const StateDict& given) {
    const SealedState state("Monitor", given, kMonitorVersion,
                            {"counts", "warned", "names", "healths"});
    const at::Tensor counts = state.tensor("counts", at::kLong, {kCounts});
    const std::vector<std::string> warned = state.texts("warned"), names = state.texts("names");
    const at::Tensor healths =
        state.tensor("healths", at::kLong, {std::ssize(names), kernels::kHealthWords});
    const std::scoped_lock lock(mutex_);
    std::copy_n(counts.const_data_ptr<int64_t>(), kCounts, counts_.begin());
    warned_ = {warned.begin(), warned.end()};
    counters_.clear();
    calls_.clear();
    for (const std::string& name : names) calls_.push_back({name, healths[std::ssize(calls_)], {}});
  }

 private:
  enum Count : uint8_t { kSteps, kStreak, kBadSteps, kFaults, kSaves, kCounts };

  struct Worst {
    const Healths::value_type* entry = nullptr;
    double share = 0;
  };

  /// Brings the counts and the counters up to date.
  Worst count(const Healths& sums) {
    counters_.clear();
    Worst worst;
    int64_t faults = 0;
    for (const auto& entry : sums) {
      const auto& [name, health] = entry;
      for (int k = 0; k < kernels::kCulprit; ++k)
        counters_[fmt::format("rlguard/{}/{}", name, kFields[k])] =
            static_cast<double>(word(health, k));
      faults += faults_of(health);
      const auto whole = static_cast<double>(
          std::max({word(health, kernels::kKept), faults_of(health), int64_t{1}}));
      if (const double share = static_cast<double>(faults_of(health)) / whole; share > worst.share)
        worst = {&entry, share};
    }
    counts_[kStreak] = faults > 0 ? counts_[kStreak] + 1 : 0;
    counts_[kBadSteps] += faults > 0 ? 1 : 0;
    counts_[kFaults] += faults;
    counters_.insert({{"rlguard/faults", faults},
                      {"rlguard/bad_share", worst.share},
                      {"rlguard/bad_steps_in_a_row", counts_[kStreak]},
                      {"rlguard/total_faults", counts_[kFaults]},
                      {"rlguard/total_bad_steps", counts_[kBadSteps]}});
    return worst;
  }

  /// Gives words to add to a message. A failure is only reported, since it would be this rank's
  /// alone.
  std::string save_inputs(std::vector<Recorded> calls, int64_t step) {
    std::erase_if(calls, [](const Recorded& call) {
      return call.inputs.empty() || faults_of(call.health) == 0;
    });
    if (calls.empty() || !options_.save_to) return "";
    ++counts_[kSaves];
    try {
      return "; the inputs are in " +
             save_evidence(*options_.save_to, step, options_.group.rank(), calls).string();
    } catch (const std::exception& error) {
      const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
      ops::report(
          options_.reporter,
          fmt::format("Monitor: the inputs of step {} were not saved: {}", step,
                      from_torch != nullptr ? from_torch->what_without_backtrace() : error.what()));
      return "";
    }
  }

  MonitorOptions options_;
  std::vector<Recorded> calls_;
  size_t room_ = kRoom;
  std::vector<int64_t> counts_ = std::vector<int64_t>(kCounts);
  std::set<std::string> warned_;
  Counters counters_;
  std::recursive_mutex mutex_;  ///< A reporter may call back.
};

Monitor::Monitor(const MonitorOptions& options) : core_(std::make_shared<Core>(options)) {}

void Monitor::record(const std::string& name, const Health& health, const NamedTensors& inputs) {
  core_->record(name, health, inputs);
}
Monitor::Counters Monitor::step() { return core_->step(); }
Monitor::Counters Monitor::counters() const { return core_->counters(); }
StateDict Monitor::state_dict() const { return core_->state_dict(); }
void Monitor::load_state_dict(const StateDict& state) { core_->load_state_dict(state); }
void Monitor::save(torch::serialize::OutputArchive& archive) const { write(archive, state_dict()); }
void Monitor::load(torch::serialize::InputArchive& archive) { load_state_dict(read(archive)); }

}  // namespace rlguard
