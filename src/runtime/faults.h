// The policy "guard" from call to call: warnings, streaks, and the error that stops a run.
#pragma once

#include "core/job.h"

namespace rlguard::ops {

/// The first of an operation's logs. Only a library that is loading may call this.
int fault_log_of(std::string_view operation);

/// Which of an operation's streaks a call continues. A healthy reference model, which needs no
/// gradient, must not hide a dead policy; and a group's ranks must all count the same calls.
enum class Streak : uint8_t { kPlain, kDifferentiated, kShared, kKinds };

/// What autograd makes of "guard" in a call that needs a gradient. A compiled graph keeps this
/// argument, though its tensors no longer say so.
inline constexpr const char* kGuardWithGradient = "guard, with a gradient";

/// A log for each of the last few lists of parameters, so that a healthy actor's clip does not hide
/// a dead critic's.
int fault_log_of_list(size_t signature);

/// Lets a device's kernel note the health that it writes, which saves a launch.
kernels::FaultLogEntry note_in_kernel(FaultContext& faults, const kernels::Backend& backend);

/// Ends a guarded call, after all its collectives: notes its health, and makes the reports that
/// have arrived.
void track_faults(const FaultContext& faults, const at::Tensor& health);

/// Throws NonFiniteError if the policy is "raise" and a value was bad.
void raise_if_asked(const Guard& guard, const at::Tensor& health);

/// While one lives, this thread's reports take their C++ form even inside Python.
class CppCaller {
 public:
  CppCaller();
  CppCaller(const CppCaller&) = delete;
  CppCaller& operator=(const CppCaller&) = delete;
  ~CppCaller();
};

void report_arrived_faults();

}  // namespace rlguard::ops
