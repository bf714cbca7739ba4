// Where a test runs: a device, and the back end that serves it.
#pragma once

#include <c10/core/Device.h>

#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "backends/common/backend.h"

namespace rlguard::test {

struct Subject {
  /// Letters, digits and underscores. Each test's name ends in "on_" and this.
  std::string name;
  c10::Device device = c10::kCPU;
  /// Forced on CPU tensors; `nullptr` is the portable back end. Empty: the library chooses.
  std::optional<const kernels::Backend*> backend = std::nullopt;
  /// If there is one, the subject's tests are reported as skipped.
  std::string skip_reason;
  /// Emulated or sanitized, and so given fewer and smaller shapes.
  bool slow = false;

  bool on_host() const { return backend && *backend != nullptr && (*backend)->on_host; }
};

inline void PrintTo(const Subject& subject, std::ostream* out) { *out << subject.name; }

/// Each program that links the suites defines this.
std::vector<Subject> subjects();

}  // namespace rlguard::test
