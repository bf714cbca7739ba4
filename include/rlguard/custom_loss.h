// A token loss of your own, with the masks, policies, reductions and fused kernels of the
// library's. See docs/extending.md.
#pragma once

#include <array>
#include <cstring>

#include "rlguard/losses.h"
#include "rlguard/math/kernel_table.h"
#include "rlguard/math/simple_loss.h"

namespace rlguard {

struct LossNames {
  std::string loss;
  std::vector<std::string> inputs, params, metrics;
};

/// What CustomLoss tells the library.
struct LossDefinition {
  static constexpr int kMaxInputs = 4, kMaxParams = 8, kMaxMetrics = 3;

  LossNames names;
  std::vector<double> defaults;
  const kernels::KernelTable *loss, *gradient;
  /// Writes the formulas' Params.
  void (*pack)(const double* params, math::Reduction reduction, void* to);
};

/// Gives the loss's id. Python finds the newest definition of a name.
RLGUARD_API int64_t define_loss(LossDefinition definition);
RLGUARD_API Loss call_loss(int64_t id, const std::vector<at::Tensor>& inputs, const Mask& mask,
                           std::vector<double> params, const AggregateOptions& options);

/// Braces refuse to narrow a double.
template <class Params, class Count>
struct HoldsDoubles;
template <class Params, size_t... K>
            struct HoldsDoubles<Params, std::index_sequence<K...>> : std::bool_constant <
                                                                     sizeof...(K) !=
        0 &&
    requires(double* values) {
  Params{values[K]...};
}>{};

/// `L` is as for math::Simple, and its Params are all doubles. Make one at namespace scope, so that
/// `rlguard.custom_loss` finds it in Python as soon as its library is loaded.
template <class L>
class CustomLoss {
  using Params = typename L::Params;
  using Objective = math::Simple<L>;
  static constexpr size_t kParams = sizeof(Params) / sizeof(double);
  template <size_t kCount>
  using Names = std::array<const char*, kCount>;

  static_assert(L::kInputs >= 1 && L::kInputs <= LossDefinition::kMaxInputs,
                "a loss has 1 to 4 inputs");
  static_assert(L::kTerms >= 1 && L::kTerms <= 1 + LossDefinition::kMaxMetrics,
                "a loss has at most 3 metrics");
  static_assert(kParams <= LossDefinition::kMaxParams &&
                    (std::is_empty_v<Params> ||
                     HoldsDoubles<Params, std::make_index_sequence<kParams>>::value),
                "a loss's Params are at most 8 doubles");

 public:
  CustomLoss(std::string name, const Names<L::kInputs>& inputs, const Names<kParams>& params = {},
             const Names<L::kTerms - 1>& metrics = {})
      : id_(define_loss({{std::move(name), listed(inputs), listed(params), listed(metrics)},
                         numbers({}),
                         &kernels::kernels_of<math::TokenLoss<Objective>>,
                         &kernels::kernels_of<math::TokenLossGradient<Objective>>,
                         pack})) {}

  /// The first input gets a gradient. The others hold a value per token or per row.
  Loss operator()(const std::array<at::Tensor, L::kInputs>& inputs, const Mask& mask = {},
                  const Params& params = {}, const AggregateOptions& options = {}) const {
    return call_loss(id_, {inputs.begin(), inputs.end()}, mask, numbers(params), options);
  }

 private:
  template <size_t kCount>
  static std::vector<std::string> listed(const Names<kCount>& names) {
    std::vector<std::string> all;
    all.reserve(kCount);
    for (const char* name : names) all.emplace_back(name != nullptr ? name : "");
    return all;
  }

  static std::vector<double> numbers(const Params& params) {
    std::vector<double> all(kParams);
    if constexpr (kParams > 0) std::memcpy(all.data(), &params, sizeof params);
    return all;
  }

  static void pack(const double* params, math::Reduction reduction, void* to) {
    auto* packed = new (to) math::LossParams<Objective>{{}, reduction};
    if constexpr (kParams > 0)
      std::memcpy(static_cast<void*>(&packed->objective), params, sizeof(Params));
  }

  int64_t id_;
};

}  // namespace rlguard
