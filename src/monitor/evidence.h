// The file in which a Monitor saves the inputs of faulty calls.
#pragma once

#include <filesystem>

#include "rlguard/types.h"

namespace rlguard::monitor {

struct Recorded {
  std::string name;
  at::Tensor health;
  std::vector<NamedTensors::Item> inputs;
};

/// Gives the file's path. It appears whole or not at all, and replaces no other.
std::filesystem::path save_evidence(const std::filesystem::path& folder, int64_t step, int64_t rank,
                                    const std::vector<Recorded>& calls);

}  // namespace rlguard::monitor
