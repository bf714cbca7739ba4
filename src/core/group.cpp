#include "rlguard/group.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <map>
#include <mutex>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

namespace rlguard {

/// An operator's schema cannot hold a group, so living groups are listed by name, as c10d's are.
struct Group::State {
  static constexpr std::string_view kPrefix = "rlguard:";

  struct Directory {
    std::mutex mutex;
    std::map<std::string, std::weak_ptr<const State>> groups;
    int64_t made = 0;
  };

  static Directory& directory() {
    static Directory only;
    return only;
  }

  int64_t rank, size;
  AllGather all_gather;
  at::DeviceType carrier;
  std::string name;
};

Group::Group(int64_t rank, int64_t size, AllGather all_gather, at::DeviceType carrier) {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size,
                    "Group: rank must be from 0 to size - 1, but got rank ", rank, " of ", size);
  TORCH_CHECK_VALUE(all_gather != nullptr, "Group: all_gather must be a function, but got none");
  State::Directory& directory = State::directory();
  const std::scoped_lock lock(directory.mutex);
  std::erase_if(directory.groups, [](const auto& entry) { return entry.second.expired(); });
  const std::string name = c10::str(State::kPrefix, directory.made++);
  state_ = std::make_shared<const State>(State{rank, size, std::move(all_gather), carrier, name});
  directory.groups.emplace(name, state_);
}

Group Group::named(const std::optional<std::string>& name) {
  if (!name.has_value()) return {};
  if (!name->starts_with(State::kPrefix)) return c10d::resolve_process_group(*name);
  State::Directory& directory = State::directory();
  const std::scoped_lock lock(directory.mutex);
  Group group;
  group.state_ = directory.groups[*name].lock();
  TORCH_CHECK_VALUE(group.state_ != nullptr, "Group: '", *name,
                    "' no longer exists; keep it until the backward pass is done");
  return group;
}

std::optional<std::string> Group::name() const {
  return state_ != nullptr ? std::optional(state_->name) : std::nullopt;
}

int64_t Group::rank() const { return state_ != nullptr ? state_->rank : 0; }
int64_t Group::size() const { return state_ != nullptr ? state_->size : 1; }

at::Tensor Group::gather(const at::Tensor& own) const {
  if (state_ == nullptr) return own.unsqueeze(0);
  // Gloo's threads could not write to an inference tensor.
  const c10::InferenceMode ordinary(false);
  const c10::NoGradGuard no_grad;
  const auto options = own.is_cpu() ? own.options().device(state_->carrier) : own.options();
  const at::Tensor all = at::empty({size(), own.numel()}, options);
  if (own.numel() > 0 && !own.is_meta()) {
    std::vector<at::Tensor> outputs = all.unbind();
    state_->all_gather(outputs, at::empty(own.sizes(), options).copy_(own).view({-1}));
  }
  at::DimVector sizes(own.sizes());
  sizes.insert(sizes.begin(), size());
  return all.view(sizes).to(own.device());
}

std::vector<std::string> Group::gather(const std::string& own) const {
  const at::Tensor lengths = gather(at::scalar_tensor(std::ssize(own), at::kLong));
  const at::Tensor padded = at::zeros({lengths.max().item<int64_t>()}, at::kByte);
  std::ranges::copy(own, padded.mutable_data_ptr<uint8_t>());
  const at::Tensor all = gather(padded);
  std::vector<std::string> texts;
  for (int64_t rank = 0; rank < size(); ++rank) {
    const uint8_t* text = all.const_data_ptr<uint8_t>() + rank * padded.numel();
    texts.emplace_back(text, text + lengths.const_data_ptr<int64_t>()[rank]);
  }
  return texts;
}

}  // namespace rlguard
