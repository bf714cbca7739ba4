#include "laws/accuracy.h"

#include <cstdio>
#include <cstdlib>

namespace rlguard::test {
namespace {

class Report : public testing::Environment {
 public:
  struct Worst {
    double shares[2] = {};
    int64_t elements = 0;
  };

  void TearDown() override {
    std::puts("| Operation | Values | Gradients | Elements |\n|---|---|---|---|");
    for (const auto& [name, worst] : by_name) {
      std::printf("| `%s` | %.2f | ", name.c_str(), worst.shares[0]);
      if (worst.shares[1] > 0) std::printf("%.2f", worst.shares[1]);
      std::printf(" | %lld |\n", static_cast<long long>(worst.elements));
    }
  }

  std::map<std::string, Worst> by_name;
};

// GoogleTest owns it.
auto* const report = static_cast<Report*>(std::getenv("RLGUARD_ACCURACY") != nullptr
                                              ? testing::AddGlobalTestEnvironment(new Report)
                                              : nullptr);

}  // namespace

void note_errors(const Operation& operation, bool is_gradient, const at::Tensor& actual,
                 const ExpectedTensor& expected) {
  if (report == nullptr || !actual.defined() || actual.scalar_type() != at::kFloat ||
      actual.numel() != std::ssize(expected.elements))
    return;
  Report::Worst& worst = report->by_name[operation.name];
  const Values values = values_of(actual);
  for (size_t i = 0; i < values.size(); ++i) {
    const auto& [value, tolerance] = expected.elements[i];
    if (!std::isfinite(values[i] - value) || tolerance < 1e-39L) continue;
    double& share = worst.shares[is_gradient ? 1 : 0];
    share = std::max(share, static_cast<double>(std::abs(values[i] - value) / tolerance));
    ++worst.elements;
  }
}

}  // namespace rlguard::test
