#include "laws/oracle.h"

#include <ATen/ops/arange.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <sstream>

namespace rlguard::test {
namespace {

// An argument's own values, and which of them each element of the data reads.
struct Operand {
  std::vector<Real> values;
  std::vector<int64_t> source;
};

struct Fault {
  std::string_view argument;
  at::IntArrayRef shape;
  int64_t index;  // In that argument.
  Wide value;
};

std::string coordinates(int64_t index, at::IntArrayRef shape) {
  if (shape.empty()) return {};
  Shape result(shape.size());
  for (size_t dim = shape.size(); dim-- > 0; index /= shape[dim]) result[dim] = index % shape[dim];
  return c10::str(at::IntArrayRef(result));
}

bool in_domain(Wide value, Argument::Domain domain) {
  if (!std::isfinite(value)) return false;
  if (domain == Argument::kNegative) return value < 0;
  if (domain == Argument::kPositive) return value > 0;
  return domain == Argument::kAnySign || value >= 0;
}

Wide own_rounding(at::ScalarType dtype) { return limits_of(dtype).epsilon / 2; }

class Oracle {
 public:
  Oracle(const Operation& operation, const Call& call)
      : operation_(operation),
        call_(call),
        shape_(call.shape()),
        position_shape_(positions_of(operation, shape_)),
        positions_(c10::multiply_integers(position_shape_)),
        width_(shape_.size() > position_shape_.size() ? shape_.back() : 1),
        rows_(operation.rows(position_shape_)),
        scopes_(operation.scopes(position_shape_)),
        work_(std::ranges::count(call.data, at::kDouble, &at::Tensor::scalar_type) > 0
                  ? at::kDouble
                  : at::kFloat),
        result_(operation.keeps_dtype ? call.data[0].scalar_type() : work_) {}

  Expected solve() && {
    for (size_t a = 0; a < call_.data.size(); ++a) operands_.push_back(read(a));
    screen();
    const Answer answer = operation_.reference(problem());
    expected_.counts.clamped = answer.clamped;
    expected_.maybe_clamped = answer.maybe_clamped;
    if (!answer.rejected.empty()) reject(answer.rejected);
    for (const auto& [name, field] : answer.fields) expected_.fields[name] = settle(name, field);
    tape_.replay();
    for (size_t a = 0; a < call_.data.size(); ++a) expected_.gradients.push_back(gradient(a));
    return std::move(expected_);
  }

 private:
  bool is_variable(size_t argument) const {
    return operation_.arguments[argument].differentiable && asks_for_gradient(call_, argument);
  }

  Operand read(size_t argument) const {
    const at::Tensor tensor = aligned(operation_, call_, argument);
    const bool variable = is_variable(argument);
    Operand operand;
    operand.values.reserve(tensor.numel());
    for (const double value : values_of(tensor)) {
      operand.values.push_back(variable ? Real::variable(value) : value);
    }
    const at::Tensor source =
        at::arange(tensor.numel(), at::kLong).view(tensor.sizes()).expand(shape_).contiguous();
    const auto* first = source.const_data_ptr<int64_t>();
    operand.source.assign(first, first + source.numel());
    return operand;
  }

  Wide lowest_of(size_t argument) const {
    const at::Tensor& tensor = call_.data[argument];
    return tensor.is_floating_point() ? -limits_of(tensor.scalar_type()).largest : -kInf;
  }

  static bool is_stand_in(Wide value) {
    return value == -9999 || value == -9984 || value == -10000;
  }

  bool is_unused(const std::string& argument, int64_t position) const {
    if (argument == "next_values") return operation_.flags.terminates(position);
    if (argument != "bootstrap") return false;
    const int64_t last = kept_rows_[rows_.part_of(position)].back();
    return episodes_[position] != episodes_[last] || operation_.flags.terminates(last);
  }

  void find_episodes() {
    kept_rows_.resize(c10::multiply_integers(rows_.shape));
    for (int64_t i = 0; i < positions_; ++i) {
      if (kept_[i] != 0) kept_rows_[rows_.part_of(i)].push_back(i);
    }
    episodes_.resize(positions_);
    bad_episodes_.resize(positions_);
    for (const Positions& row : kept_rows_) {
      for (size_t k = 0; k < row.size(); ++k) {
        const bool starts = k == 0 || operation_.flags.ends(row[k - 1]);
        episodes_[row[k]] = starts ? row[k] : episodes_[row[k - 1]];
      }
    }
  }

  std::optional<Fault> fault_at(int64_t position) const {
    for (size_t a = 0; a < operands_.size(); ++a) {
      const Argument& argument = operation_.arguments[a];
      if (is_unused(argument.name, position)) continue;
      const auto element = [&](int64_t column) -> Fault {
        const int64_t index = operands_[a].source[position * width_ + column];
        const Wide value = operands_[a].values[index].value();
        const bool stands_in = argument.name == operation_.behavior && is_stand_in(value);
        return {argument.name, call_.data[a].sizes(), index, stands_in ? -kInf : value};
      };
      const bool logits = operation_.over_vocabulary && argument.name.ends_with("logits");
      const Wide ban = lowest_of(a);
      Fault highest = element(0);
      for (int64_t column = 0; column < width_; ++column) {
        const Fault here = element(column);
        const bool is_ban = logits && here.value == -kInf;
        if (!is_ban && !in_domain(here.value, argument.domain)) return here;
        highest.value = std::max(highest.value, here.value);
      }
      if (logits && highest.value <= ban) return highest;
      if (logits && operation_.picks_token && element(token_of(position, width_)).value <= ban) {
        return Fault{"tokens", position_shape_, position, 0};
      }
    }
    return std::nullopt;
  }

  void count(const Fault& fault) {
    Counts& counts = expected_.counts;
    const bool nan = std::isnan(fault.value);
    const bool finite = std::isfinite(fault.value);
    counts.nan += nan ? 1 : 0;
    counts.pos_inf += fault.value == kInf ? 1 : 0;
    counts.neg_inf += fault.value == -kInf ? 1 : 0;
    counts.out_of_domain += finite ? 1 : 0;
    if (counts.bad() > 1) return;
    expected_.culprit = c10::str(operation_.name, ": ", fault.argument,
                                 coordinates(fault.index, fault.shape), " is ");
    if (!finite) expected_.culprit += c10::str(nan ? kNan : fault.value);
  }

  // Applies the mask and the policy.
  void screen() {
    kept_ = call_.mask ? values_of(call_.mask->expand(position_shape_)) : Values(positions_, 1);
    if (width_ == 0) std::ranges::fill(kept_, 0);  // A row of no logits is no row.
    find_episodes();
    bad_.resize(positions_);
    bad_scopes_.resize(c10::multiply_integers(scopes_.shape));
    last_bad_in_row_.resize(c10::multiply_integers(rows_.shape), -1);
    for (int64_t i = 0; i < positions_; ++i) {
      if (kept_[i] == 0) continue;
      ++expected_.counts.kept;
      if (const std::optional<Fault> fault = fault_at(i)) {
        count(*fault);
        bad_[i] = bad_scopes_[scopes_.part_of(i)] = bad_episodes_[episodes_[i]] = true;
        last_bad_in_row_[rows_.part_of(i)] = i;
      }
    }
    row_tally_ = {std::ssize(kept_rows_) - std::ranges::count_if(kept_rows_, &Positions::empty),
                  std::ssize(kept_rows_) - std::ranges::count(last_bad_in_row_, -1)};
    expected_.valid = {position_shape_, at::kBool, std::vector<Bounded>(positions_)};
    for (int64_t i = 0; i < positions_; ++i) {
      if (kept_[i] == 0 || skipped(i)) continue;
      expected_.used.push_back(i);
      expected_.valid.elements[i].value = 1;
    }
    expected_.counts.used = std::ssize(expected_.used);
  }

  void reject(const std::vector<Entry>& rejected) {
    for (const int64_t i : expected_.used) {
      expected_.valid.elements[i] = {1 - rejected[i].value.value(),
                                     bound(work_) * rejected[i].scale};
    }
  }

  std::vector<Positions> used_in(const Partition& partition) const {
    std::vector<Positions> parts(c10::multiply_integers(partition.shape));
    for (const int64_t i : expected_.used) parts[partition.part_of(i)].push_back(i);
    return parts;
  }

  Problem problem() {
    const Limits limits = limits_of(result_);
    Problem problem{.shape = shape_,
                    .used = expected_.used,
                    .rows = used_in(rows_),
                    .scopes = used_in(scopes_),
                    .kept_rows = kept_rows_,
                    .position_tally = {expected_.counts.kept, expected_.counts.bad()},
                    .row_tally = row_tally_,
                    .largest = limits.largest,
                    .least_normal = limits.smallest / limits.epsilon,
                    .epsilon = limits.epsilon,
                    .float64_work = work_ == at::kDouble,
                    .bound = bound(work_),
                    .guards = guards_};
    for (const Operand& operand : operands_) {
      problem.lowest.push_back(lowest_of(problem.arguments.size()));
      std::vector<Real>& argument = problem.arguments.emplace_back();
      argument.reserve(operand.source.size());
      for (const int64_t index : operand.source) argument.push_back(operand.values[index]);
    }
    for (const Positions& scope : problem.scopes) empty_scopes_.push_back(scope.empty());
    expected_.counts.empty_rows = std::ranges::count_if(problem.rows, &Positions::empty);
    return problem;
  }

  bool propagates() const { return call_.policy == "propagate"; }

  bool spoiled(int64_t position, Reach reach) const {
    if (kept_[position] == 0) return false;
    if (reach == Reach::kNoOther) return bad_[position];
    if (reach == Reach::kScope) return bad_scopes_[scopes_.part_of(position)];
    return last_bad_in_row_[rows_.part_of(position)] >= (reach == Reach::kRow ? 0 : position);
  }

  bool skipped(int64_t position) const {
    if (guards_ && operation_.reach == Reach::kEarlierInRow)
      return kept_[position] != 0 && bad_episodes_[episodes_[position]];
    return spoiled(position, skips_rows_ ? Reach::kRow : Reach::kNoOther);
  }

  Wide bound(at::ScalarType dtype) const {
    if (dtype == at::kDouble && work_ == at::kDouble) return kDoubleBound;
    return kFloatBound + (c10::isReducedFloatingType(dtype) ? own_rounding(dtype) : 0);
  }

  at::ScalarType dtype_of(const Field& field) const {
    if (field.kind == Field::kCount) return at::kLong;
    return field.kind == Field::kFloat64State ? at::kDouble : result_;
  }

  // Applies propagation and saturation to a field, and starts its backward pass.
  ExpectedTensor settle(const std::string& name, const Field& field) {
    const bool reduced = field.extent == Field::kPerScope;
    ExpectedTensor out{.shape = reduced ? scopes_.shape : shape_, .dtype = dtype_of(field)};
    Values incoming;
    if (field.kind == Field::kDifferentiable) {
      out.differentiable = true;
      gradient_is_reduced_ |= reduced;
      const at::Tensor seeded = incoming_gradient(call_, name, out.shape, out.dtype);
      if (seeded.defined()) incoming = values_of(seeded);
    }
    const bool may_be_nan =
        propagates() && field.kind != Field::kCount && field.kind != Field::kShareOfFaults;
    const bool needs_values =
        guards_ && reduced && !operation_.stay_zero.contains(name) &&
        (field.kind == Field::kDifferentiable || field.kind == Field::kDetached);
    const Limits limits = limits_of(out.dtype);
    const Wide relative = bound(out.dtype);
    out.elements.reserve(field.entries.size());
    for (int64_t i = 0; i < std::ssize(field.entries); ++i) {
      const auto& [value, scale, roundings] = field.entries[i];
      const int64_t unit = reduced ? i : i / width_;
      Bounded& element = out.elements.emplace_back(Bounded{value.value()});
      if (std::isfinite(element.value) && scale > 0) {
        element.tolerance = relative * scale + (1 + roundings) * limits.smallest;
      }
      const Wide excess = std::isinf(element.value) ? 0 : value.magnitude() - limits.largest;
      if (excess > element.tolerance) {
        // A position counts once, however many of its results saturate.
        if (reduced || saturated_.insert(unit).second) ++expected_.counts.saturated;
        element = {std::copysign(Wide{limits.largest}, element.value)};
      } else {
        if (excess > -element.tolerance) ++expected_.borderline;
        if (!incoming.empty()) tape_.seed(value, incoming[i]);
      }
      if (may_be_nan && (reduced ? bad_scopes_[i] : spoiled(unit, operation_.reach))) {
        element = {kNan};
      }
      if (needs_values && bad_scopes_[i] && empty_scopes_[i]) element = {kNan};
      if (operation_.drops_rows && bad_scopes_[i]) element = {kNan};
      if (operation_.skipped_is_nan && skipped(unit)) element = {kNan};
    }
    return out;
  }

  std::optional<ExpectedTensor> gradient(size_t argument) const {
    if (!is_variable(argument)) return std::nullopt;
    const Operand& operand = operands_[argument];
    ExpectedTensor out{call_.data[argument].sizes().vec(), call_.data[argument].scalar_type()};
    const Wide relative = 2 * bound(result_);
    const Wide rounding = out.dtype == work_ ? 0 : own_rounding(out.dtype);
    const Wide floor = 2 * limits_of(out.dtype).smallest;
    out.elements.reserve(operand.values.size());
    for (const Real& variable : operand.values) {
      const auto [value, terms] = tape_.derivative(variable);
      const Wide tolerance = terms == 0 ? 0 : relative * terms + rounding * std::abs(value) + floor;

      out.elements.push_back({value, tolerance});
    }
    if (propagates()) {
      for (int64_t i = 0; i < std::ssize(operand.source); ++i) {
        if (spoiled(i / width_, gradient_is_reduced_ ? Reach::kScope : operation_.reach)) {
          out.elements[operand.source[i]] = {kNan};
        }
      }
    }
    return out;
  }

  const Operation& operation_;
  const Call& call_;
  const Shape shape_;
  const Shape position_shape_;
  const int64_t positions_;
  const int64_t width_;  // Elements of the data in each position.
  const Partition rows_;
  const Partition scopes_;
  const at::ScalarType work_;
  const at::ScalarType result_;
  const bool skips_rows_ = call_.policy == "skip_row" || operation_.drops_rows;
  const bool guards_ = call_.policy == "guard";

  Tape tape_;
  std::vector<Operand> operands_;
  Values kept_;
  std::vector<bool> bad_;
  std::vector<Positions> kept_rows_;
  Positions episodes_;  // The first step of each position's episode.
  std::vector<bool> bad_episodes_;
  std::vector<bool> bad_scopes_;
  std::vector<bool> empty_scopes_;
  std::vector<int64_t> last_bad_in_row_;
  Tally row_tally_;
  std::set<int64_t> saturated_;
  bool gradient_is_reduced_ = false;
  Expected expected_;
};

}  // namespace

Expected expected_of(const Operation& operation, const Call& call) {
  return Oracle(operation, call).solve();
}

Shape positions_of(const Operation& operation, Shape data) {
  if (operation.over_vocabulary && !data.empty()) data.pop_back();
  return data;
}

at::Tensor aligned(const Operation& operation, const Call& call, size_t argument) {
  const at::Tensor& tensor = call.data[argument];
  const bool per_row = operation.arguments[argument].extent == Argument::kPerRow;
  return per_row && call.data[0].dim() > 0 ? tensor.unsqueeze(-1) : tensor;
}

bool asks_for_gradient(const Call& call, size_t argument) {
  return call.data[argument].is_floating_point() && call.only_leaf.value_or(argument) == argument;
}

at::Tensor incoming_gradient(const Call& call, const std::string& field, at::IntArrayRef shape,
                             at::ScalarType dtype) {
  const auto seed = static_cast<uint64_t>(std::accumulate(field.begin(), field.end(), 0));
  at::Tensor gradient = normal(shape, seed).to(dtype);
  return call.edit_incoming ? call.edit_incoming(field, std::move(gradient)) : gradient;
}

}  // namespace rlguard::test
