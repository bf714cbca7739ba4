// A row of the table of operations: all that the law suite needs to know about one of them.
//
// To put a new operation under every law, write its formula in references.cpp and add a row to
// table.cpp for each set of options that takes another path.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "laws/references.h"
#include "rlguard/types.h"

namespace rlguard::test {

struct Argument {
  /// For data of shape [B, T]: [B, T], [B], [B, 1] and [].
  enum Extent : uint8_t { kFull, kPerRow, kColumn, kScalar };

  std::string name;
  Extent extent = kFull;
  bool differentiable = false;
  bool may_be_integer = false;
  /// Ordinary values are normal draws, rounded to multiples of `step` if there is one.
  double mean = 0;
  double spread = 1;
  double step = 0;
};

struct Call {
  std::vector<at::Tensor> data;  ///< One for each `Argument`.
  Mask mask;
  std::string policy = "skip";
  /// Edits a field's incoming gradient. An undefined result leaves that field out of backward.
  std::function<at::Tensor(const std::string& field, at::Tensor)> edit_incoming;
  /// Otherwise every floating argument asks for a gradient.
  std::optional<size_t> only_leaf = std::nullopt;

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

struct Operation {
  std::string name;  ///< In the dispatcher.
  std::string variant;
  std::vector<Argument> arguments;
  std::function<Result(const Call&)> run;
  Reference reference;
  Split rows = along(-1);
  /// The positions that are reduced together.
  Split scopes = all_positions;
  /// A per-position result depends on its whole scope.
  bool normalizes = false;
  /// The last dimension holds logits: a position is a row of them, and -inf is a ban.
  bool over_vocabulary = false;
  bool takes_mask = true;
  bool returns_valid = true;
  bool keeps_dtype = false;
  bool can_propagate = true;
  int64_t least_rank = 0;

  std::string label() const { return variant.empty() ? name : name + "_" + variant; }
};

const std::vector<Operation>& operations();

}  // namespace rlguard::test
