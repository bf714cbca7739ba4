#pragma once

#include "rlguard/state.h"

namespace rlguard::ops {

inline void report(const Reporter& reporter, const std::string& message) {
  if (reporter != nullptr) return reporter(message);
  TORCH_WARN(message);
}

}  // namespace rlguard::ops
