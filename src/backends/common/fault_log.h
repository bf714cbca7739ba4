// What the policy "guard" remembers from call to call. It lies in host memory, where a kernel can
// write too: so the host learns of a fault without waiting for the device, even from a graph's
// replay.
#pragma once

#include "backends/common/health_record.h"

namespace rlguard::kernels {

/// A health on its way to the user. The writer sets `state` last, and only if it was kEmpty.
struct FaultReport {
  enum State : uint8_t { kEmpty, kPosted, kRead };

  int64_t state;
  int64_t health[kHealthWords];
};

/// Of one operation. All 0 at first.
struct FaultLog {
  int64_t streak;  ///< Of calls that lost most of their kept positions.
  FaultReport first[Culprit::kArguments];
  FaultReport stop;
};

struct FaultLogs {
  static constexpr int kCount = 198;

  int64_t has_news;
  int64_t max_streak;
  FaultLog of[kCount];
};

/// Where a call's health goes.
struct FaultLogEntry {
  FaultLogs* logs;  ///< Null for nowhere.
  int index;
  bool any_is_most;  ///< One bad value costs the whole call.

  /// For a healthy call this is one store, and no load from the host's memory.
  template <class Fence>
  RLGUARD_INLINE void note(const int64_t* health, Fence fence) const {
    volatile FaultLog& log = logs->of[index];
    const int64_t kept = health[kKept], bad = health[kBad];
    // A bad value that is no position's, such as a mask's or a denominator's, costs the whole call.
    const int64_t used = health[kUsed];
    const bool lost_most = bad > 0 && (any_is_most || 2 * used < kept || bad > kept - used);
    // A call with nothing kept says nothing, since a dead policy often masks out all that follows.
    if (!lost_most && kept > 0) log.streak = 0;
    if (bad == 0) return;

    volatile FaultLogs& all = *logs;
    const auto post = [&](volatile FaultReport& report) {
      if (report.state != FaultReport::kEmpty) return;
      for (int w = 0; w < kHealthWords; ++w) report.health[w] = health[w];
      fence();
      report.state = FaultReport::kPosted;
      fence();
      all.has_news = 1;
    };
    post(log.first[Culprit::argument_of(health[kCulprit])]);
    if (!lost_most) return;
    const int64_t streak = log.streak + 1;
    const bool stops = streak >= all.max_streak;
    log.streak = stops ? 0 : streak;
    if (stops) post(log.stop);
  }
};

}  // namespace rlguard::kernels
