// Versions, checksums and archives for state dicts.
#pragma once

#include <vector>

#include "rlguard/state.h"

namespace rlguard::monitor {

/// Refuses a state that lacks a version or one of `keys`. `owner` begins the message.
int64_t version_of(const char* owner, const StateDict& state,
                   std::initializer_list<const char*> keys);

/// Copies the tensors to the CPU, and adds "version" and "checksum".
StateDict sealed(StateDict state, int64_t version);

/// A state that `sealed` made, and that has not changed since.
class SealedState {
 public:
  SealedState(const char* owner, const StateDict& state, int64_t version,
              std::initializer_list<const char*> keys);

  /// On the CPU.
  at::Tensor tensor(const char* key, at::ScalarType dtype, at::IntArrayRef sizes) const;
  std::vector<std::string> texts(const char* key) const;

 private:
  const char* owner_;
  StateDict state_;
};

at::Tensor tensor_of(const std::vector<std::string>& texts);

void write(torch::serialize::OutputArchive& archive, const StateDict& state);
StateDict read(torch::serialize::InputArchive& archive);

}  // namespace rlguard::monitor
