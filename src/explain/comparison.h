#pragma once

#include "explain/trace.h"

namespace rlguard::explanation {

struct Difference {
  Event event;
  std::string text;  ///< How the results differ.
};

/// Where two runs of one step part ways, if they do beyond rounding.
std::optional<Difference> compare(const Trace& first, const Trace& second);

}  // namespace rlguard::explanation
