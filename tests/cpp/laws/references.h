// The naive formula of each operation on the used values. Masks, policies, health, saturation and
// gradients are the same for all, and are left to the oracle.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "laws/real.h"

namespace rlguard::test {

using Shape = std::vector<int64_t>;
/// Row-major indices, ascending.
using Positions = std::vector<int64_t>;

/// The token that a row of logits is scored at.
inline int64_t token_of(int64_t row, int64_t width) {
  return width == 0 ? 0 : (row * 7919 + width - 1) % width;
}

struct Tally {
  int64_t kept = 0;
  int64_t bad = 0;
};

/// If not 0, a flag is set at each position whose index is a multiple of this.
struct Flags {
  int64_t done_every = 0;
  int64_t terminated_every = 0;

  bool terminates(int64_t position) const {
    const int64_t every = terminated_every != 0 ? terminated_every : done_every;
    return every != 0 && position % every == 0;
  }
  bool ends(int64_t position) const {
    return terminates(position) || (done_every != 0 && position % done_every == 0);
  }
};

struct Problem {
  Shape shape;
  /// Each argument, broadcast to `shape`.
  std::vector<std::vector<Real>> arguments;
  /// Of each argument's dtype.
  std::vector<Wide> lowest;
  /// The used positions: all, by row, and by the scopes that are reduced together.
  Positions used;
  std::vector<Positions> rows;
  std::vector<Positions> scopes;
  std::vector<Positions> kept_rows;
  /// A row is kept, or bad, if one of its positions is.
  Tally position_tally;
  Tally row_tally;
  /// Of the result's dtype.
  Wide largest = 0;
  Wide least_normal = 0;
  Wide epsilon = 0;
  /// Otherwise the work is float32.
  bool float64_work = false;
  /// The documented error, as a share of an entry's scale.
  Wide bound = 0;
  bool guards = false;  ///< The policy is "guard".
};

struct Entry {
  Real value;
  Wide scale = 0;      ///< The error may be the bound times this; 0 asks for the exact value.
  Wide roundings = 0;  ///< It may also be off by this many of the smallest subnormal.
};

/// One tensor of a result.
struct Field {
  enum Extent : uint8_t { kPerElement, kPerScope };
  /// A count is int64. Neither it nor a share of faults is ever NaN.
  enum Kind : uint8_t { kDifferentiable, kDetached, kCount, kShareOfFaults, kFloat64State };

  Extent extent;
  Kind kind;
  std::vector<Entry> entries;
};

struct Answer {
  std::map<std::string, Field> fields;
  int64_t clamped = 0;
  /// Further positions, whose row's sum is within its error bound of the clamp.
  int64_t maybe_clamped = 0;
  /// If not empty, 1 at each used position that is left out of `valid`.
  std::vector<Entry> rejected;

  /// Adds a field of zeros.
  std::vector<Entry>& add(const Problem& problem, const std::string& name, Field::Extent extent,
                          Field::Kind kind = Field::kDifferentiable);
};

using Reference = std::function<Answer(const Problem&)>;

namespace reference {

inline constexpr double kUnbounded = std::numeric_limits<double>::infinity();

/// The moments that a RunningStats holds for one element.
struct State {
  int64_t count = 0;
  double mean = 0;
  double var = 0;
};
using StateOfElement = std::function<State(int64_t element)>;

Answer log_ratio(const Problem& problem, double clamp);
/// Without `number`, the temperature is the second argument.
Answer temperature(const Problem& problem, std::optional<double> number);
Answer token_log_probs(const Problem& problem, std::optional<double> number, bool entropy,
                       double softcap, double scale);
Answer categorical_kl(const Problem& problem);
Answer categorical_js(const Problem& problem, double beta);
Answer l2_normalize(const Problem& problem);
Answer whiten(const Problem& problem, double eps, double correction, bool center);
Answer group_normalize(const Problem& problem, bool leave_one_out, bool scale, double eps);
/// The second argument, if there is one, weighs the mean. Otherwise the baseline is the runner-up.
Answer group_baseline(const Problem& problem, bool scale, double eps);
Answer stats(const Problem& problem, double correction);
Answer mean(const Problem& problem);
Answer pearson(const Problem& problem);
Answer quantile(const Problem& problem, double q);
Answer log_sum_exp(const Problem& problem);
Answer explained_variance(const Problem& problem);
Answer running_update(const Problem& problem, const StateOfElement& before);
Answer running_normalize(const Problem& problem, int64_t elements, const StateOfElement& state,
                         double eps, double limit);

}  // namespace reference
}  // namespace rlguard::test
