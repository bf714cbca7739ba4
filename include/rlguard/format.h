// Opt-in fmt support: `fmt::format("{}", result.health)`. It uses the caller's own copy of fmt.
#pragma once

#include <fmt/format.h>

#include "rlguard/health.h"

namespace rlguard {
struct Verdict;
}

/// A Health or a Verdict.
template <class Result>
struct fmt::formatter<Result, char,
                      std::enable_if_t<std::is_same_v<Result, rlguard::Health> ||
                                       std::is_same_v<Result, rlguard::Verdict>>>
    : fmt::formatter<fmt::string_view> {
  template <class Context>
  auto format(const Result& result, Context& context) const {
    return fmt::formatter<fmt::string_view>::format(result.str(), context);
  }
};
