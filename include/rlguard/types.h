// The types of arguments.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "rlguard/export.h"
#include "rlguard/group.h"
#include "rlguard/health.h"

namespace rlguard {

/// Bool, or else 0 to drop and a positive whole number to keep. It has as many dimensions as the
/// data, and those of size 1 broadcast. `{}` or an undefined tensor keeps everything.
using Mask = std::optional<at::Tensor>;

/// Packs rows of different lengths: the data is then flat, and row r is positions `offsets[r]` to
/// `offsets[r + 1] - 1`. Integers that rise from 0 to the number of positions.
using Offsets = std::optional<at::Tensor>;

/// A plain number, or a tensor that is read on the device. Empty by default.
class NumberOrTensor {
 public:
  NumberOrTensor() = default;
  NumberOrTensor(std::nullopt_t /*none*/) {}
  NumberOrTensor(double number) : value_(number) {}
  NumberOrTensor(at::Tensor tensor) : value_(std::move(tensor)) {}
  NumberOrTensor(const std::optional<at::Tensor>& tensor) {
    if (tensor) value_ = *tensor;
  }

  std::optional<double> number() const { return get<double>(); }
  std::optional<at::Tensor> tensor() const { return get<at::Tensor>(); }

 private:
  template <class T>
  std::optional<T> get() const {
    const T* held = std::get_if<T>(&value_);
    return held != nullptr ? std::optional<T>(*held) : std::nullopt;
  }

  std::variant<std::monostate, double, at::Tensor> value_;
};

/// The size of consecutive groups, or an id for each position.
class SizeOrIds {
 public:
  SizeOrIds(int64_t size) : size_(size) {}
  SizeOrIds(at::Tensor ids) : ids_(std::move(ids)) {}

  std::optional<int64_t> size() const { return size_; }
  const std::optional<at::Tensor>& ids() const { return ids_; }

 private:
  std::optional<int64_t> size_;
  std::optional<at::Tensor> ids_;
};

/// Drops the tokens or rows whose statistic is out of bounds.
struct RejectionRule {
  /// "token_", "seq_sum_" or "seq_mean_" and then "k1", "k2" or "k3"; "seq_max_k2"; "seq_max_k3".
  std::string name;
  double high;                               ///< For k1, a bound on the ratio rollout / trainer...
  std::optional<double> low = std::nullopt;  ///< ... which is 1 / high by default.
};

/// Tensors with or without names: a vector, a list in braces, or a module's `named_parameters()`.
class NamedTensors {
 public:
  using Item = std::pair<std::string, at::Tensor>;

  NamedTensors() = default;
  NamedTensors(std::vector<Item> items) : items_(std::move(items)) {}
  NamedTensors(std::initializer_list<Item> items) : items_(items) {}
  NamedTensors(std::initializer_list<at::Tensor> tensors) : NamedTensors(std::vector(tensors)) {}
  NamedTensors(const std::vector<at::Tensor>& tensors) {
    for (const at::Tensor& tensor : tensors) items_.emplace_back("", tensor);
  }
  template <class OrderedDict, class = decltype(std::declval<const OrderedDict&>().pairs())>
  NamedTensors(const OrderedDict& named) : items_(named.pairs()) {}

  /// A tensor that has no name is called by its place in `argument`.
  std::vector<Item> items(const std::string& argument) const {
    std::vector<Item> named = items_;
    for (size_t k = 0; k < named.size(); ++k) {
      if (named[k].first.empty()) named[k].first = argument + "[" + std::to_string(k) + "]";
    }
    return named;
  }

 private:
  std::vector<Item> items_;
};

namespace detail {

template <class Model>
auto module_of(const Model& model, int /*preferred*/)
    -> decltype(model->named_parameters(), *model) {
  return *model;
}
template <class Model>
const Model& module_of(const Model& model, long /*otherwise*/) {
  return model;  // NOLINT(bugprone-return-const-ref-from-parameter): used within the expression.
}
/// Takes a module, or a holder of or pointer to one.
template <class Model>
const auto& module_of(const Model& model) {
  return module_of<Model>(model, 0);
}

}  // namespace detail

/// The options of an operation that has only the policy: "guard", "skip", "skip_row", "propagate",
/// "raise".
struct GuardOptions {
  std::string on_nonfinite = "guard";
};

/// 0-dim tensors by name, with no gradient.
using Metrics = std::map<std::string, at::Tensor>;

/// The metrics as plain numbers for a logger, from one device-to-host copy.
RLGUARD_API std::map<std::string, double> to_numbers(const Metrics& metrics);

}  // namespace rlguard
