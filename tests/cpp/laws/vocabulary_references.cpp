#include "laws/terms.h"

namespace rlguard::test::reference {
namespace {

Real soft_capped(const Problem& problem, const Real& x, Wide cap) {
  if (std::isinf(cap)) return x;
  const Wide y = x.value() / cap, slope = std::abs(y) > 4000 ? 0 : std::pow(std::cosh(y), -2);
  const Wide lost = slope < 8 * problem.least_normal ? slope / problem.bound : 0;
  return function_of(x, cap * std::tanh(y), slope, slope * (1 + 2 * std::abs(y)) + lost);
}

// What the rounding of two capped logits adds to their tempered difference.
Wide noise_of(Wide cap, const Real& temperature) {
  return std::isinf(cap) ? 0 : 2 * cap / temperature.value();
}

struct Token {
  bool banned = true;
  Real log_prob, prob;
};

std::vector<Token> softmax(const Problem& problem, size_t argument, int64_t row,
                           const Real& temperature, Wide cap = kInfinity, Wide scale = 1) {
  const int64_t width = problem.shape.back();
  const auto first = problem.arguments[argument].begin() + row * width;
  const auto adjusted = [&](const Real& x) { return soft_capped(problem, x * scale, cap); };
  const Wide high =
      adjusted(*std::ranges::max_element(first, first + width, {}, &Real::value)).value();
  std::vector<Token> tokens(width);
  Real sum;
  for (int64_t v = 0; v < width; ++v) {
    if (first[v].value() <= problem.lowest[argument]) continue;
    const Real scaled = (adjusted(first[v]) - high) / temperature;
    tokens[v] = {false, scaled, rough_exp(problem, scaled, noise_of(cap, temperature))};
    sum += tokens[v].prob;
  }
  const Real log_sum = log_of(sum);
  for (Token& token : tokens) {
    if (!token.banned) token = {false, token.log_prob - log_sum, token.prob / sum};
  }
  return tokens;
}

// Calls `add(entry, p, q)` for each token of each row.
template <class Add>
Answer divergence(const Problem& problem, Add add) {
  Answer answer;
  auto& value = answer.add(problem, "value", Field::kPerScope);
  for (const int64_t row : problem.used) {
    const std::vector<Token> p = softmax(problem, 0, row, 1), q = softmax(problem, 1, row, 1);
    // Where the two are equal, the error is of second order, and this sum's own may be larger.
    value[row].scale = problem.bound + 16 * std::numeric_limits<Wide>::epsilon() / problem.bound;
    for (size_t v = 0; v < p.size(); ++v) add(value[row], p[v], q[v]);
  }
  return answer;
}

// What a term is uncertain by through its probabilities, apart from its own size.
Wide leverage(const Token& p, const Token& q) {
  const Wide a = p.prob.value(), b = q.prob.value();
  return std::abs(a - b) * (1 + (a > b ? p : q).log_prob.magnitude());
}

}  // namespace

Answer token_log_probs(const Problem& problem, std::optional<double> number, bool entropy,
                       double softcap, double scale) {
  Answer answer;
  auto& values = answer.add(problem, "value", Field::kPerScope);
  auto& entropies = answer.add(problem, "entropy", Field::kPerScope);
  const int64_t width = problem.shape.back();
  for (const int64_t row : problem.used) {
    const Real given = number ? *number : problem.arguments[1][row * width];
    const Real temperature = given.value() > 0 ? given : 1;
    const Wide noise = noise_of(softcap, temperature);
    const std::vector<Token> tokens = softmax(problem, 0, row, temperature, softcap, scale);
    const Real picked = tokens[token_of(row, width)].log_prob;
    Real sum;
    for (const Token& token : tokens) sum += -token.prob * token.log_prob;
    values[row] = {picked, 1 + noise + picked.magnitude()};
    entropies[row] = {sum, 1 + noise + sum.magnitude()};
  }
  if (!entropy) answer.fields.erase("entropy");
  return answer;
}

Answer categorical_kl(const Problem& problem) {
  return divergence(problem, [&](Entry& sum, const Token& p, const Token& q) {
    sum.scale += leverage(p, q);
    if (p.banned) return;
    if (q.banned) {
      sum.value += 4 * problem.largest;
      return;
    }
    const Real log_ratio = p.log_prob - q.log_prob;
    const Real term = p.prob * log_ratio;
    sum += {term, term.magnitude() * (1 + p.log_prob.magnitude()), 2 * log_ratio.magnitude()};
  });
}

Answer categorical_js(const Problem& problem, double beta) {
  return divergence(problem, [=](Entry& sum, const Token& p, const Token& q) {
    sum.scale += leverage(p, q);
    const Real mixture = p.prob * beta + q.prob * (1 - Wide{beta});
    for (const auto& [side, weight] : {std::pair<Token, Wide>(p, beta), {q, 1 - Wide{beta}}}) {
      // Smaller ones matter to no dtype, and their reciprocals would overflow.
      if (side.prob.value() < 1e-2000L) continue;
      sum.value += side.prob * (side.log_prob - log_of(mixture)) * weight;
    }
  });
}

}  // namespace rlguard::test::reference
