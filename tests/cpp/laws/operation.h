// A row of the table of operations: all that the law suite needs to know about one of them.
//
// To put a new operation under every law, write its formula among the references and add a row to
// one of the tables for each set of options that takes another path.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "laws/references.h"
#include "rlguard/types.h"

namespace rlguard::test {

struct Argument {
  /// For data of shape [B, T]: [B, T], [B], [B, 1], [T] and [].
  enum Extent : uint8_t { kFull, kPerRow, kColumn, kPerColumn, kScalar };
  enum Domain : uint8_t { kAnySign, kNegative, kPositive, kNotNegative };

  std::string name;
  Extent extent = kFull;
  bool differentiable = false;
  bool may_be_integer = false;
  /// Ordinary values are normal draws, rounded to multiples of `step` if there is one.
  /// In a domain of one sign, the draws are the logarithms of their magnitudes.
  double mean = 0;
  double spread = 1;
  double step = 0;
  Domain domain = kAnySign;
};

struct Call {
  std::vector<at::Tensor> data;  ///< One for each `Argument`.
  Mask mask;
  std::string policy = "guard";
  /// Edits a field's incoming gradient. An undefined result leaves that field out of backward.
  std::function<at::Tensor(const std::string& field, at::Tensor)> edit_incoming;
  /// Otherwise every floating argument asks for a gradient.
  std::optional<size_t> only_leaf = std::nullopt;
  Offsets offsets = std::nullopt;
  /// With `offsets`: the index that each position has in the padded batch, on the CPU.
  at::Tensor padded_indices;

  Shape shape() const { return data[0].sizes().vec(); }
};

struct Result {
  std::map<std::string, at::Tensor> fields;
  at::Tensor valid;
  Health health;
};

/// A division of the positions into rows or scopes.
struct Partition {
  Shape shape;  ///< Of a tensor with one value for each part.
  std::function<int64_t(int64_t position)> part_of;
};
using Split = std::function<Partition(const Shape& positions)>;

Partition each_position(const Shape& shape);
Partition all_positions(const Shape& shape);
Split along(int64_t dim);

/// The per-position results that depend on a position, besides its own.
enum class Reach : uint8_t { kNoOther, kEarlierInRow, kRow, kScope };

enum class SecondDerivative : uint8_t { kRefused, kZero, kSome };

struct Operation {
  std::string name;  ///< In the dispatcher.
  std::string variant;
  std::vector<Argument> arguments;
  std::function<Result(const Call&)> run;
  Reference reference;
  Split rows = along(-1);
  /// The positions that are reduced together.
  Split scopes = all_positions;
  Reach reach = Reach::kNoOther;
  /// The last dimension holds logits: a position is a row of them. -inf and the lowest finite value
  /// are bans, and a row of nothing but bans is bad.
  bool over_vocabulary = false;
  /// A row is also bad if its `token_of` is banned.
  bool picks_token = false;
  /// Reduced fields that "guard" leaves at 0 when all kept positions were bad.
  std::set<std::string> stay_zero;
  /// The argument in which -9999 stands for -inf.
  std::string behavior;
  /// Of a scan, whose rows they divide into episodes.
  Flags flags;
  SecondDerivative second_derivative = SecondDerivative::kRefused;
  bool takes_mask = true;
  bool takes_offsets = false;
  bool returns_valid = true;
  bool skipped_is_nan = false;
  /// Under every policy, a bad position drops its row, whose reduced result is NaN.
  bool drops_rows = false;
  bool keeps_dtype = false;
  bool can_propagate = true;
  int64_t least_rank = 0;

  std::string label() const { return variant.empty() ? name : name + "_" + variant; }
};

const std::vector<Operation>& operations();

/// Further sets of options, which get a few calls each in place of every law.
const std::vector<Operation>& variations();

}  // namespace rlguard::test
