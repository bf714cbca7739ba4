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
using IfStateful =
    std::enable_if_t<std::is_same_v<T, RunningStats> || std::is_same_v<T, Sentinel> ||
                     std::is_same_v<T, Monitor> || std::is_same_v<T, Guard>>;

/// These let `torch::save` and `torch::load` take such an object.
template <class T, class = IfStateful<T>>
torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                            const T& object) {
  object.save(archive);
  return archive;
}

template <class T, class = IfStateful<T>>
torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive, T& object) {
  object.load(archive);
  return archive;
}

}  // namespace rlguard
