// No operator escapes the law suite or lacks a back end.
#include <ATen/core/dispatch/Dispatcher.h>
#include <gtest/gtest.h>

#include <set>

#include "laws/operation.h"

namespace rlguard::test {
namespace {

constexpr std::string_view kPrefix = "rlguard::";

std::map<std::string, std::vector<c10::OperatorHandle>> registered_operators() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  std::map<std::string, std::vector<c10::OperatorHandle>> overloads;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with(kPrefix)) continue;
    overloads[name.name.substr(kPrefix.size())].push_back(
        dispatcher.findSchemaOrThrow(name.name.c_str(), name.overload_name.c_str()));
  }
  return overloads;
}

TEST(Dispatcher, EveryPublicOperatorIsHeldToTheLaws) {
  // These take no data that could be bad, are random, or have arguments of unrelated shapes. Each
  // has tests of its own.
  std::set<std::string> covered = {
      "normc_",          "running_stats_merge", "sample",  "linear_token_log_probs", "scan_tensors",
      "clip_grad_norm_", "masked_histogram",    "two_hot", "categorical_projection", "top_k_kl"};
  for (const Operation& operation : operations()) covered.insert(operation.name);
  std::set<std::string> registered;
  for (const auto& [name, overloads] : registered_operators()) {
    if (!name.starts_with('_')) registered.insert(name);
  }
  EXPECT_EQ(registered, covered);
}

TEST(Dispatcher, EveryOperatorHasEveryBackEnd) {
  using enum c10::DispatchKey;
  const auto operators = registered_operators();
  ASSERT_FALSE(operators.empty());
  for (const auto& [name, overloads] : operators) {
    // These run no formula.
    const auto begins = [&name = name](const char* prefix) { return name.starts_with(prefix); };
    constexpr std::array kPlain{"_health_",  "_faults_", "_loss_",        "_global_",     "_ranks_",
                                "_verdict_", "_build_",  "_explanation_", "_is_replaying"};
    if (std::ranges::any_of(kPlain, begins)) continue;
    for (const c10::OperatorHandle& overload : overloads) {
      for (const c10::DispatchKey key : {CPU, CUDA, Meta, CompositeExplicitAutograd}) {
        EXPECT_TRUE(overload.hasKernelForDispatchKey(key)) << name << " lacks " << key;
      }
    }
  }
}

}  // namespace
}  // namespace rlguard::test
