#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace rlguard::ops {

/// The keys of an operator's `metrics` tensor, in its order. One that ends in "?option" is only
/// shown to a caller who set that option. The Python package reads these through `_metric_names`.
std::vector<std::string> metric_names(std::string_view operation);

}  // namespace rlguard::ops
