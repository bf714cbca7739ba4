// Fixtures that run a test on a subject, and tensor literals on that subject's device.
#pragma once

#include <ATen/core/Tensor.h>
#include <gtest/gtest.h>

#include <optional>
#include <string>

#include "rlguard/faults.h"
#include "runtime/scoped_backend.h"
#include "support/subject.h"
#include "support/tensors.h"

namespace rlguard::test {

/// Starts with no memory of faults, and collects this thread's warnings.
class Guarding : public testing::Test, private c10::WarningHandler {
 public:
  Guarding() { reset_faults(); }
  ~Guarding() override { set_max_bad_calls(max_bad_calls_); }

 protected:
  std::vector<std::string> take_warnings() {
    report_faults();
    return std::exchange(warnings_, {});
  }

 private:
  void process(const c10::Warning& warning) override { warnings_.push_back(warning.msg()); }

  std::vector<std::string> warnings_;
  int64_t max_bad_calls_ = set_max_bad_calls(100);
  c10::WarningUtils::WarningHandlerGuard handler_{this};
};

class OnSubject : public Guarding {
 protected:
  /// Waits for the device first.
  std::vector<std::string> take_warnings() {
    values_of(scalar(0));
    return Guarding::take_warnings();
  }

  virtual const Subject& subject() const = 0;

  void SetUp() override {
    const Subject& chosen = subject();
    if (!chosen.skip_reason.empty()) GTEST_SKIP() << chosen.skip_reason;
    if (chosen.backend) forced_.emplace(*chosen.backend);
  }

  at::Tensor place(const at::Tensor& tensor) const { return moved(tensor, subject().device); }

  at::Tensor scalar(double value, at::ScalarType dtype = at::kFloat) const {
    return place(from_values({value}, dtype).squeeze());
  }
  at::Tensor vec(const Values& values, at::ScalarType dtype = at::kFloat) const {
    return place(from_values(values, dtype));
  }
  at::Tensor mat(Rows rows, at::ScalarType dtype = at::kFloat) const {
    return place(from_rows(rows, dtype));
  }

 private:
  std::optional<ops::ScopedBackend> forced_;
};

class SubjectTest : public OnSubject, public testing::WithParamInterface<Subject> {
 protected:
  const Subject& subject() const override { return GetParam(); }
};

inline std::string subject_name(const testing::TestParamInfo<Subject>& info) {
  return "on_" + info.param.name;
}

}  // namespace rlguard::test

#define RLGUARD_ON_EVERY_SUBJECT(Suite) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(subjects()), subject_name)
