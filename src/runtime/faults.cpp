#include "runtime/faults.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <fmt/format.h>

#include <atomic>
#include <mutex>
#include <set>

#include "core/services.h"
#include "rlguard/faults.h"
#include "rlguard/health.h"
#include "runtime/health.h"
#include "runtime/late_reports.h"
#include "runtime/report.h"
#include "runtime/run.h"

namespace rlguard {
namespace ops {
namespace {

using kernels::FaultLogs;
using kernels::FaultReport;

constexpr int kLogsPerOperation = static_cast<int>(Streak::kKinds);
/// A group's ranks all act on a call's health so many calls later, and so stop in the same call.
constexpr size_t kSharedLag = 16;
/// The last logs, but for those of kShared.
constexpr int kListLogs[] = {FaultLogs::kCount - 6, FaultLogs::kCount - 5, FaultLogs::kCount - 3,
                             FaultLogs::kCount - 2};

thread_local int cpp_callers = 0;

void fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }

/// The Python package has the same numbers.
enum Severity : uint8_t { kWarning, kFaultError, kNonFiniteError };

/// The Python package registers this operator, which warns and raises with Python's own types.
void tell_user(const std::string& message, Severity severity) {
  const auto in_python = c10::Dispatcher::singleton().findSchema({"rlguard::_report", ""});
  if (in_python && cpp_callers == 0) {
    torch::jit::Stack arguments{message, int64_t{severity}};
    return in_python->callBoxed(arguments);
  }
  if (severity == kFaultError) throw FaultError(message);
  if (severity == kNonFiniteError) throw NonFiniteError(message);
  report(nullptr, message);
}

class FaultTracker {
 public:
  /// Never destroyed, since a device may write to it until the process ends.
  static FaultTracker& only() {
    static auto* const tracker = new FaultTracker();
    return *tracker;
  }

  FaultLogs* device_logs(const kernels::Backend& backend) {
    std::call_once(mapping_, [&] {
      auto* logs = new (backend.map_memory(sizeof(FaultLogs))) FaultLogs{};
      const std::scoped_lock lock(mutex_);
      logs->max_streak = on_host_.max_streak;
      on_device_ = logs;
    });
    return on_device_;
  }

  void note_on_host(const FaultContext& faults, const at::Tensor& health) {
    const int64_t* words = health.const_data_ptr<int64_t>();
    std::unique_lock lock(mutex_, std::defer_lock);
    if (words[kernels::kBad] > 0) lock.lock();
    kernels::FaultLogEntry{&on_host_, faults.log, faults.any_is_most}.note(words, fence);
  }

  void note_later(const FaultContext& faults, const at::Tensor& health) {
    const std::scoped_lock lock(mutex_);
    Pending& pending = pending_[faults.log];
    pending.faults = {.log = faults.log, .any_is_most = faults.any_is_most};
    pending.healths.post(health);
    const auto note = [&](const at::Tensor& arrived) { note_on_host(faults, arrived); };
    is_shared(faults.log) ? pending.healths.deliver_all_but(kSharedLag, note)
                          : pending.healths.deliver(false, note);
  }

  void note_arrived() {
    const std::scoped_lock lock(mutex_);
    for (auto& [log, pending] : pending_) {
      pending.healths.deliver(false, [&own = pending.faults, this](const at::Tensor& arrived) {
        note_on_host(own, arrived);
      });
    }
  }

  void report_news() {
    for (FaultLogs* logs : {&on_host_, on_device_.load()}) {
      if (logs == nullptr || static_cast<volatile FaultLogs*>(logs)->has_news == 0) continue;
      // Outside the lock, since Python's own lock is needed.
      for (const auto& [message, stops] : read_news(*logs))
        tell_user(message, stops ? kFaultError : kWarning);
    }
  }

  int64_t set_max_streak(int64_t calls) {
    const std::scoped_lock lock(mutex_);
    if (FaultLogs* logs = on_device_) logs->max_streak = calls;
    return std::exchange(on_host_.max_streak, calls);
  }

  int log_of_list(size_t signature) {
    const std::scoped_lock lock(mutex_);
    auto* known = std::ranges::find(lists_, signature);
    if (known == std::end(lists_)) {
      known = lists_ + lists_seen_++ % std::size(lists_);
      *known = signature;
    }
    return kListLogs[known - lists_];
  }

  void reset() {
    const std::scoped_lock lock(mutex_);
    for (FaultLogs* logs : {&on_host_, on_device_.load()}) {
      if (logs != nullptr) std::ranges::fill(logs->of, kernels::FaultLog{});
    }
    warned_.clear();
    pending_.clear();
  }

  static bool is_shared(int log) {
    return log % kLogsPerOperation == static_cast<int>(Streak::kShared);
  }

 private:
  struct Pending {
    FaultContext faults;
    LateReports healths;
  };

  /// The text of a report that has been posted, which is then left in the given state.
  static std::optional<std::string> take(volatile FaultReport& report, FaultReport::State state) {
    if (report.state != FaultReport::kPosted) return std::nullopt;
    fence();
    const at::Tensor health = at::empty({kernels::kHealthWords}, at::kLong);
    std::copy_n(report.health, kernels::kHealthWords, health.mutable_data_ptr<int64_t>());
    report.state = state;
    return describe(health);
  }

  /// Messages, and whether each stops the run. Warnings come first.
  std::vector<std::pair<std::string, bool>> read_news(volatile FaultLogs& logs) {
    const std::scoped_lock lock(mutex_);
    logs.has_news = 0;
    fence();
    std::vector<std::pair<std::string, bool>> news;
    for (int log = 0; log < FaultLogs::kCount; ++log) {
      for (int argument = 0; argument < kernels::Culprit::kArguments; ++argument) {
        const auto text = take(logs.of[log].first[argument], FaultReport::kRead);
        if (text &&
            warned_.emplace(std::min(log, kListLogs[0]) / kLogsPerOperation, argument).second) {
          news.emplace_back(*text + ". This is said once for each operation and argument.", false);
        }
      }
    }
    for (volatile kernels::FaultLog& log : logs.of) {
      if (const auto text = take(log.stop, FaultReport::kEmpty)) {
        news.emplace_back(
            fmt::format(
                "{}. That makes {} calls in a row that lost most of their data, so the run is "
                "learning nothing from them. Find where that value comes from; if the model "
                "gives it, go back to a checkpoint. If this is expected, pass "
                "on_nonfinite='skip', or allow more with rlguard's set_max_bad_calls.",
                *text, on_host_.max_streak),
            true);
      }
    }
    return news;
  }

  FaultLogs on_host_{.max_streak = 100};
  std::atomic<FaultLogs*> on_device_ = nullptr;
  std::once_flag mapping_;
  std::map<int, Pending> pending_;
  std::set<std::pair<int, int>> warned_;
  size_t lists_[std::size(kListLogs)] = {}, lists_seen_ = 0;
  std::recursive_mutex mutex_;
};

}  // namespace

int fault_log_of(std::string_view operation) {
  static std::map<std::string, int, std::less<>> numbers;
  const int log = numbers.emplace(operation, numbers.size()).first->second * kLogsPerOperation;
  TORCH_CHECK(log < kListLogs[0], "rlguard: ", operation, " is one custom loss too many; 32 fit");
  return log;
}

int fault_log_of_list(size_t signature) { return FaultTracker::only().log_of_list(signature); }

kernels::FaultLogEntry note_in_kernel(FaultContext& faults, const kernels::Backend& backend) {
  faults.noted = true;
  return {FaultTracker::only().device_logs(backend), faults.log, faults.any_is_most};
}

void track_faults(const FaultContext& faults, const at::Tensor& health) {
  FaultTracker& tracker = FaultTracker::only();
  if (health.is_cpu() && !faults.noted) {
    tracker.note_on_host(faults, health);
  } else if (!faults.noted) {
    const c10::DeviceGuard device_guard(health.device());
    const kernels::Backend* backend = backend_for(health);
    const bool captured = is_capturing(health.device());
    if (backend != nullptr && (captured || !FaultTracker::is_shared(faults.log))) {
      TorchServices services(health.device());
      backend->note({tracker.device_logs(*backend), faults.log, faults.any_is_most},
                    health.const_data_ptr<int64_t>(), services);
    } else if (!captured) {
      tracker.note_later(faults, health);
    }
  }
  tracker.report_news();
}

void raise_if_asked(const Guard& guard, const at::Tensor& health) {
  if (guard.raises && health[kernels::kBad].item<int64_t>() > 0)
    tell_user(describe(health), kNonFiniteError);
}

CppCaller::CppCaller() { ++cpp_callers; }
CppCaller::~CppCaller() { --cpp_callers; }

void report_arrived_faults() {
  FaultTracker::only().note_arrived();
  FaultTracker::only().report_news();
}

}  // namespace ops

int64_t set_max_bad_calls(int64_t calls) {
  TORCH_CHECK_VALUE(calls >= 1, "set_max_bad_calls: calls must be at least 1, but got ", calls);
  return ops::FaultTracker::only().set_max_streak(calls);
}

void report_faults() {
  const ops::CppCaller caller;
  ops::report_arrived_faults();
}

void reset_faults() { ops::FaultTracker::only().reset(); }

}  // namespace rlguard
