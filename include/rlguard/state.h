// What the classes with state share.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <string>

namespace torch::serialize {
class InputArchive;
class OutputArchive;
}  // namespace torch::serialize

namespace rlguard {

/// Copies of an object's state, and the format's "version".
using StateDict = std::map<std::string, at::Tensor>;

/// Receives a message. If it is empty, messages become Torch warnings.
using Reporter = std::function<void(const std::string&)>;

class RunningStats;
class Sentinel;
class Monitor;
class Guard;

template <class T>
concept Stateful = std::same_as<T, RunningStats> || std::same_as<T, Sentinel> ||
                   std::same_as<T, Monitor> || std::same_as<T, Guard>;

/// These let `torch::save` and `torch::load` take such an object.
template <Stateful T>
torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                            const T& object) {
  object.save(archive);
  return archive;
}

template <Stateful T>
torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive, T& object) {
  object.load(archive);
  return archive;
}

}  // namespace rlguard
