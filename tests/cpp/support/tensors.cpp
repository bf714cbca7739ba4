#include "support/tensors.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cmath>
#include <cstring>

namespace rlguard::test {
namespace {

template <class T>
Limits limits_of() {
  using Type = std::numeric_limits<T>;
  return {Type::max(), Type::denorm_min(), Type::epsilon()};
}

}  // namespace

Limits limits_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf:
      return limits_of<at::Half>();
    case at::kBFloat16:
      return limits_of<at::BFloat16>();
    case at::kFloat:
      return limits_of<float>();
    default:
      return limits_of<double>();
  }
}

at::Tensor from_values(const Values& values, at::ScalarType dtype) {
  const at::Tensor tensor = at::empty({std::ssize(values)}, at::kDouble);
  std::ranges::copy(values, tensor.data_ptr<double>());
  return tensor.to(dtype);
}

at::Tensor from_rows(Rows rows, at::ScalarType dtype) {
  Values flat;
  for (const auto& row : rows) flat.insert(flat.end(), row);
  return from_values(flat, dtype).view({std::ssize(rows), std::ssize(*rows.begin())}).clone();
}

Values values_of(const at::Tensor& tensor) {
  const at::Tensor wide = tensor.detach().cpu().to(at::kDouble).contiguous();
  const double* first = wide.const_data_ptr<double>();
  return {first, first + wide.numel()};
}

at::Tensor normal(at::IntArrayRef shape, uint64_t seed) {
  // Drawing afresh would take longer than the operations under test.
  static const Values pool =
      values_of(at::empty({500'009}, at::kDouble).normal_(0, 1, at::detail::createCPUGenerator(0)));
  const at::Tensor draws = at::empty(shape, at::kDouble);
  auto* out = draws.data_ptr<double>();
  size_t first = (seed * 0x9E3779B97F4A7C15U >> 32) % pool.size();
  for (size_t left = draws.numel(); left > 0; first = 0) {
    const size_t count = std::min(left, pool.size() - first);
    out = std::copy_n(&pool[first], count, out);
    left -= count;
  }
  return draws;
}

at::Tensor moved(const at::Tensor& tensor, at::Device device) {
  if (tensor.device() == device) return tensor;
  const auto stored = static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize());
  return tensor.as_strided({stored}, {1}, 0)
      .to(device)
      .as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
}

testing::AssertionResult near(const at::Tensor& actual, const Values& expected, double relative) {
  if (!actual.defined()) return testing::AssertionFailure() << "the tensor is undefined";
  const Values values = values_of(actual);
  const auto close = [&](double value, double wanted) {
    if (std::isnan(wanted)) return std::isnan(value);
    if (std::isinf(wanted)) return value == wanted;
    return std::abs(value - wanted) <= relative * std::abs(wanted);
  };
  if (std::ranges::equal(values, expected, close)) return testing::AssertionSuccess();
  testing::AssertionResult failure = testing::AssertionFailure() << "got";
  for (size_t i = 0; i < std::min<size_t>(values.size(), 32); ++i) failure << " " << values[i];
  return failure;
}

testing::AssertionResult same_bits(const at::Tensor& actual, const at::Tensor& expected) {
  if (actual.defined() != expected.defined()) {
    return testing::AssertionFailure() << "only one tensor is defined";
  }
  if (!actual.defined()) return testing::AssertionSuccess();
  if (actual.sizes() != expected.sizes() || actual.dtype() != expected.dtype()) {
    return testing::AssertionFailure() << actual.dtype() << actual.sizes() << " is not "
                                       << expected.dtype() << expected.sizes();
  }
  const at::Tensor left = actual.detach().cpu().contiguous();
  const at::Tensor right = expected.detach().cpu().contiguous();
  const auto* left_bytes = static_cast<const char*>(left.const_data_ptr());
  const auto* right_bytes = static_cast<const char*>(right.const_data_ptr());
  if (left.numel() == 0 || std::memcmp(left_bytes, right_bytes, left.nbytes()) == 0) {
    return testing::AssertionSuccess();
  }
  const char* different = std::mismatch(left_bytes, left_bytes + left.nbytes(), right_bytes).first;
  const size_t index = (different - left_bytes) / left.itemsize();
  return testing::AssertionFailure() << "element " << index << " is " << values_of(left)[index]
                                     << ", not " << values_of(right)[index];
}

std::ostream& operator<<(std::ostream& out, const Counts& counts) {
  return out << "{kept " << counts.kept << ", used " << counts.used << ", nan " << counts.nan
             << ", pos_inf " << counts.pos_inf << ", neg_inf " << counts.neg_inf
             << ", out_of_domain " << counts.out_of_domain << ", clamped " << counts.clamped
             << ", saturated " << counts.saturated << ", empty_rows " << counts.empty_rows << "}";
}

Counts counts_of(const Health& health) {
  const Counts counts{.kept = health.kept().item<int64_t>(),
                      .used = health.used().item<int64_t>(),
                      .nan = health.nan().item<int64_t>(),
                      .pos_inf = health.pos_inf().item<int64_t>(),
                      .neg_inf = health.neg_inf().item<int64_t>(),
                      .out_of_domain = health.out_of_domain().item<int64_t>(),
                      .clamped = health.clamped().item<int64_t>(),
                      .saturated = health.saturated().item<int64_t>(),
                      .empty_rows = health.empty_rows().item<int64_t>()};
  EXPECT_EQ(health.bad().item<int64_t>(), counts.bad());
  EXPECT_EQ(health.ok().item<bool>(), counts.bad() == 0 && counts.saturated == 0);
  return counts;
}

testing::AssertionResult contains(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << '"' << text << "\" lacks \"" << part << '"';
}

}  // namespace rlguard::test
