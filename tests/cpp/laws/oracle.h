// What the laws and an operation's reference say that a call must give.
#pragma once

#include "laws/operation.h"
#include "support/tensors.h"

namespace rlguard::test {

struct Bounded {
  Wide value = 0;
  Wide tolerance = 0;
};

struct ExpectedTensor {
  Shape shape;
  at::ScalarType dtype = at::kFloat;
  std::vector<Bounded> elements;
  bool differentiable = false;
};

struct Expected {
  std::map<std::string, ExpectedTensor> fields;
  /// More than `valid`, if the operation rejects some.
  Positions used;
  ExpectedTensor valid;
  /// Empty for an argument that gets no gradient.
  std::vector<std::optional<ExpectedTensor>> gradients;
  Counts counts;
  /// Results within the error bound of their dtype's limit, which may saturate or not.
  int64_t borderline = 0;
  int64_t maybe_clamped = 0;
  /// Such as "whiten: x[3, 17] is nan"; empty if nothing is bad.
  std::string culprit;
};

Expected expected_of(const Operation& operation, const Call& call);

/// The shape of the mask and of `valid`.
Shape positions_of(const Operation& operation, Shape data);

/// An argument as a view that broadcasts against the data.
at::Tensor aligned(const Operation& operation, const Call& call, size_t argument);

bool asks_for_gradient(const Call& call, size_t argument);

/// The seeded gradient that backward starts from, on the CPU.
at::Tensor incoming_gradient(const Call& call, const std::string& field, at::IntArrayRef shape,
                             at::ScalarType dtype);

}  // namespace rlguard::test
