#pragma once

#include "backends/common/backend.h"

namespace rlguard::ops {

/// For tests: while one lives, this thread's operations on CPU tensors, and their backward passes,
/// run on the chosen back end.
class ScopedBackend {
 public:
  /// `nullptr` chooses the portable back end.
  explicit ScopedBackend(const kernels::Backend* backend);
  ScopedBackend(const ScopedBackend&) = delete;
  ScopedBackend& operator=(const ScopedBackend&) = delete;
  ~ScopedBackend();

  const kernels::Backend* backend() const { return backend_; }

 private:
  const kernels::Backend* backend_;
  const ScopedBackend* outer_;
};

}  // namespace rlguard::ops
