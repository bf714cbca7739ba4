// Opt-in fmt support: `fmt::format("{}", result.health)`. It uses the caller's own copy of fmt.
#pragma once

#include <fmt/format.h>

#include "rlguard/health.h"

template <>
struct fmt::formatter<rlguard::Health> : fmt::formatter<fmt::string_view> {
  template <class Context>
  auto format(const rlguard::Health& health, Context& context) const {
    return fmt::formatter<fmt::string_view>::format(health.str(), context);
  }
};
