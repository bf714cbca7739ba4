// Launches formulas on plain vectors, with no Torch in between.
#pragma once

#include <memory>
#include <vector>

#include "backends/common/backend.h"
#include "backends/common/launch.h"

namespace rlguard::test {

/// Scratch comes in exact sizes and uninitialised, so that ASan sees any misuse.
class HostServices final : public kernels::Services {
 public:
  void parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& body) override {
    for (int64_t task = count - 1; task >= 0; --task) body(task, task + 1);
  }
  void* scratch(size_t bytes) override {
    return scratch_.emplace_back(std::make_unique_for_overwrite<char[]>(bytes)).get();
  }
  void* stream() override { return this; }
  double* gather(double* values, int64_t /*count*/) override { return values; }

 private:
  std::vector<std::unique_ptr<char[]>> scratch_;
};

template <class T>
kernels::Operand operand(std::vector<T>& values, kernels::DType dtype) {
  return {.data = values.data(), .strides = {.rows = {}, .step = 1}, .fill = 0, .dtype = dtype};
}

/// A launch of F on one row, with no operands yet.
template <class F>
kernels::Launch one_row(int64_t length, const typename F::Params& params) {
  kernels::Launch launch{};
  launch.formula = &kernels::kernels_of<F>;
  launch.geometry = {.rows = 1, .length = length, .row_sizes = {1, 1, 1, 1}};
  launch.params = &params;
  return launch;
}

inline void run(const kernels::Backend& backend, const kernels::Launch& launch) {
  HostServices services;
  backend.run(launch, services);
}

}  // namespace rlguard::test
