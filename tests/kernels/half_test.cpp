// Every float16 and bfloat16 pattern through every back end's loads and stores.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "kernels/host.h"
#include "rlguard/math/formulas/temperature.h"
#include "support/subject.h"

namespace rlguard::test {
namespace {

using kernels::DType;

struct Format {
  DType dtype;
  int mantissa_bits;

  int infinity() const { return 0x7fff >> mantissa_bits << mantissa_bits; }

  /// By the definition of the format; the infinite pattern reads as the next power of two.
  double magnitude(int bits) const {
    const int bias = (1 << (14 - mantissa_bits)) - 1;
    const int exponent = bits >> mantissa_bits;
    const int mantissa = bits & ((1 << mantissa_bits) - 1);
    return std::ldexp(mantissa + (exponent > 0 ? 1 << mantissa_bits : 0),
                      std::max(exponent, 1) - bias - mantissa_bits);
  }
};

constexpr Format kFormats[] = {{DType::kFloat16, 10}, {DType::kBFloat16, 7}};

std::vector<kernels::Backend> all_backends() {
  std::vector<kernels::Backend> backends;
  for (const Subject& subject : subjects()) {
    if (const kernels::Backend* backend = subject.backend.value_or(nullptr))
      backends.push_back(*backend);
  }
  return backends;
}

/// The gradient of logits at a temperature of 1 is a copy of the incoming one, NaN and all.
template <class To, class From>
std::vector<To> copy(const kernels::Backend& backend, std::vector<From> from, DType from_dtype,
                     DType to_dtype) {
  std::vector<To> to(from.size());
  const math::TemperatureParams params{1};
  auto launch = one_row<math::TemperatureLogitGradient>(std::ssize(from), params);
  launch.inputs[1] = operand(from, from_dtype);
  launch.row_inputs[0].fill = 1;
  launch.outputs[0] = operand(to, to_dtype);
  run(backend, launch);
  return to;
}

TEST(Half, EveryPatternLoadsExactly) {
  std::vector<uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  for (const kernels::Backend& backend : all_backends()) {
    for (const Format& format : kFormats) {
      const auto loaded = copy<float>(backend, patterns, format.dtype, DType::kFloat32);
      for (const int bits : patterns) {
        const int size = bits & 0x7fff;
        if (size > format.infinity()) {
          ASSERT_TRUE(std::isnan(loaded[bits])) << backend.name << " " << bits;
          continue;
        }
        const double value = size == format.infinity() ? math::kInfinity : format.magnitude(size);
        ASSERT_EQ(loaded[bits], bits == size ? value : -value) << backend.name << " " << bits;
      }
    }
  }
}

TEST(Half, StoresRoundToNearestEvenAndKeepNonfiniteValues) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const Format& format : kFormats) {
    std::vector<float> values{kInfinity, std::numeric_limits<float>::max()};
    std::vector<int> expected(2, format.infinity());
    for (int bits = 1; bits < format.infinity(); ++bits) {
      const auto tie =
          static_cast<float>((format.magnitude(bits) + format.magnitude(bits + 1)) / 2);
      values.insert(values.end(), {static_cast<float>(format.magnitude(bits)),
                                   std::nextafter(tie, 0.0F), tie, std::nextafter(tie, kInfinity)});
      expected.insert(expected.end(), {bits, bits, bits + bits % 2, bits + 1});
    }
    for (size_t i = 0, count = values.size(); i < count; ++i) {
      values.push_back(-values[i]);
      expected.push_back(expected[i] | 0x8000);
    }
    values.push_back(std::nanf(""));

    for (const kernels::Backend& backend : all_backends()) {
      const auto stored = copy<uint16_t>(backend, values, DType::kFloat32, format.dtype);
      for (size_t i = 0; i < expected.size(); ++i)
        ASSERT_EQ(stored[i], expected[i]) << backend.name << " " << values[i];
      EXPECT_GT(stored.back() & 0x7fff, format.infinity()) << backend.name;
    }
  }
}

}  // namespace
}  // namespace rlguard::test
