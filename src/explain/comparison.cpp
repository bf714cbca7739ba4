#include "explain/comparison.h"

#include <fmt/format.h>

namespace rlguard::explanation {
namespace {

/// By more than a few roundings of each element, which mostly cancel in the norm.
bool differ(const Summary& a, const Summary& b) {
  const auto apart = [](double x, double y, double share) {
    return std::abs(x - y) > share * std::max(x, y);
  };
  const double rounding = 4 * a.epsilon;
  return a.bad() != b.bad() || a.count != b.count || apart(a.peak(), b.peak(), rounding) ||
         apart(a.norm(), b.norm(), rounding / std::sqrt(a.count) + std::min(rounding, 0x1p-20));
}

/// By half their digits, which no order of summation does to a whole tensor.
bool differ_widely(const Summary& a, const Summary& b) {
  return a.bad() != b.bad() ||
         std::abs(a.peak() - b.peak()) > std::sqrt(a.epsilon) * std::max(a.peak(), b.peak());
}

std::string describe(const Summary& a, const Summary& b) {
  if (a.bad() != b.bad())
    return fmt::format("{} values were not finite in one run, and {} in the other", a.bad(),
                       b.bad());
  if (a.peak() != b.peak())
    return fmt::format("the largest size was {:.6g} in one run, and {:.6g} in the other", a.peak(),
                       b.peak());
  return fmt::format("the norm was {:.9g} in one run, and {:.9g} in the other", a.norm(), b.norm());
}

struct Outcome {
  bool is_near = true;  ///< All results are finite, and within a few roundings.
  /// The first result that differs by half the digits of the step's coarsest dtype.
  std::optional<int> far = {};
};

/// A gradient is measured against the largest of all, since some are nothing but rounding.
Outcome compare_results(const Trace& first, const Trace& second) {
  if (first.results.size() != second.results.size()) return {false};
  Summary all, gradients;
  for (const Event& event : first.events) all.add(event.results);
  for (size_t k = 1; k < first.results.size(); ++k)
    gradients.add(first.events[first.results[k].first].results);

  Outcome outcome;
  for (size_t k = 0; k < first.results.size(); ++k) {
    const auto& [event, a] = first.results[k];
    const Summary& values = first.events[event].results;
    const bool has_bad = values.bad() + second.events[second.results[k].first].results.bad() > 0;
    const at::Tensor b = second.results[k].second.to(a.device());
    if (!has_bad && a.equal(b)) continue;
    if (has_bad || a.sizes() != b.sizes()) {
      outcome.is_near = false;
      continue;
    }
    const double scale = k == 0 ? std::max(values.peak(), 1.0) : gradients.peak();
    const double gap = Summary::of(a.sub(b)).peak();
    if (gap > std::sqrt(all.epsilon) * scale) return {false, event};
    if (gap > 4 * all.epsilon * scale) outcome.is_near = false;
  }
  return outcome;
}

using Index = std::unordered_map<std::string_view, int>;

Index index_of(const Trace& trace) {
  Index index;
  for (const Event& event : trace.events) index.emplace(event.key, index.size());
  return index;
}

/// The last event with results before `event`, if the other run does not have it.
const Event* unmatched_before(const Trace& trace, int event, const Index& other) {
  for (int k = event - 1; k >= 0; --k) {
    const Event& earlier = trace.events[k];
    if (earlier.results.count > 0) return other.contains(earlier.key) ? nullptr : &earlier;
  }
  return nullptr;
}

}  // namespace

std::optional<Difference> compare(const Trace& first, const Trace& second) {
  const Unobserved unobserved;
  const Outcome outcome = compare_results(first, second);
  if (outcome.is_near) return {};

  const Index in_first = index_of(first), in_second = index_of(second);
  for (int k = 0; k < std::ssize(first.events); ++k) {
    const auto found = in_second.find(first.events[k].key);
    if (found == in_second.end()) continue;
    const Summary &a = first.events[k].results, &b = second.events[found->second].results;
    if (a.count == 0 || !differ(a, b)) continue;
    const bool one_is_bad = first.suspects.empty() != second.suspects.empty();
    if (!outcome.far && !one_is_bad && !differ_widely(a, b)) return {};
    const Event* extra = unmatched_before(first, k, in_second);
    if (extra == nullptr) extra = unmatched_before(second, found->second, in_first);
    return Difference{extra != nullptr ? *extra : first.events[k], describe(a, b)};
  }
  if (outcome.far) return Difference{first.events[*outcome.far], "its gradient differed"};
  if (first.suspects.empty() == second.suspects.empty()) return {};
  const Trace& bad = first.suspects.empty() ? second : first;
  return Difference{bad.events[bad.origins[bad.suspects[0]].event], "only one run went bad"};
}

}  // namespace rlguard::explanation
