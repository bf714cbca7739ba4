#include "monitor/saved_state.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/hash.h>
#include <torch/serialize/input-archive.h>
#include <torch/serialize/output-archive.h>

#include <sstream>

namespace rlguard::monitor {
namespace {

constexpr size_t kLargestTensor = size_t{1} << 30;

std::string bytes_of(const at::Tensor& host) {
  return host.numel() == 0
             ? ""
             : std::string(static_cast<const char*>(host.const_data_ptr()), host.nbytes());
}

/// SHA-1 of each key, element size, shape and content.
at::Tensor checksum_of(const StateDict& state) {
  std::string all;
  for (const auto& [key, tensor] : state) {
    if (key == "checksum") continue;
    all += key + " " + std::to_string(tensor.element_size());
    for (const int64_t size : tensor.sizes()) all += " " + std::to_string(size);
    all += ":" + bytes_of(tensor);
  }
  return tensor_of({c10::sha1(all).str()});
}

at::Tensor host_copy(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), tensor.scalar_type()).copy_(tensor.detach());
}

}  // namespace

int64_t version_of(const char* owner, const StateDict& state,
                   std::initializer_list<const char*> keys) {
  const auto require = [&](const char* key) {
    TORCH_CHECK_VALUE(state.contains(key) && state.at(key).defined(), owner,
                      ": state must hold the tensor '", key, "', but it is missing");
  };
  require("version");
  std::ranges::for_each(keys, require);
  const at::Tensor& version = state.at("version");
  TORCH_CHECK_VALUE(version.numel() == 1 && version.scalar_type() == at::kLong, owner,
                    ": version must be one int64");
  return version.item<int64_t>();
}

StateDict sealed(StateDict state, int64_t version) {
  for (auto& [key, tensor] : state) tensor = host_copy(tensor);
  state["version"] = at::scalar_tensor(version, at::kLong);
  state.emplace("checksum", checksum_of(state));
  return state;
}

SealedState::SealedState(const char* owner, const StateDict& state, int64_t version,
                         std::initializer_list<const char*> keys)
    : owner_(owner) {
  const int64_t found = version_of(owner, state, {"checksum"});
  TORCH_CHECK_VALUE(found == version, owner, ": version must be ", version, ", but got ", found);
  version_of(owner, state, keys);
  const auto checked_copy = [&](const char* key) {
    const at::Tensor& saved = state.at(key);
    // A small file can claim any shape for an expanded or a sparse tensor.
    TORCH_CHECK_VALUE(
        saved.layout() == at::kStrided && !saved.is_meta() && saved.is_non_overlapping_and_dense(),
        owner, ": ", key, " must be a dense tensor, as it was saved, but is not");
    TORCH_CHECK_VALUE(saved.nbytes() <= kLargestTensor, owner, ": ", key,
                      " must hold at most 1 GiB, but has shape ", saved.sizes());
    return host_copy(saved);
  };
  for (const char* key : keys) state_[key] = checked_copy(key);
  state_["version"] = host_copy(state.at("version"));
  TORCH_CHECK_VALUE(bytes_of(checksum_of(state_)) == bytes_of(checked_copy("checksum")), owner,
                    ": state must be as it was saved, but its checksum does not match");
}

at::Tensor SealedState::tensor(const char* key, at::ScalarType dtype, at::IntArrayRef sizes) const {
  const at::Tensor& saved = state_.at(key);
  TORCH_CHECK_VALUE(saved.scalar_type() == dtype && saved.sizes() == sizes, owner_, ": ", key,
                    " must be ", dtype, sizes, ", but got ", saved.scalar_type(), saved.sizes());
  return saved;
}

std::vector<std::string> SealedState::texts(const char* key) const {
  std::istringstream bytes(bytes_of(tensor(key, at::kByte, {state_.at(key).numel()})));
  std::vector<std::string> texts;
  for (std::string text; std::getline(bytes, text, '\0');) texts.push_back(text);
  return texts;
}

at::Tensor tensor_of(const std::vector<std::string>& texts) {
  std::string bytes;
  for (const std::string& text : texts) bytes += text + '\0';
  at::Tensor tensor = at::empty({std::ssize(bytes)}, at::kByte);
  std::ranges::copy(bytes, tensor.mutable_data_ptr<uint8_t>());
  return tensor;
}

void write(torch::serialize::OutputArchive& archive, const StateDict& state) {
  for (const auto& [key, tensor] : state) archive.write(key, tensor, /*is_buffer=*/true);
}

StateDict read(torch::serialize::InputArchive& archive) {
  StateDict state;
  for (const std::string& key : archive.keys()) {
    c10::IValue value;
    if (archive.try_read(key, value) && value.isTensor()) state[key] = value.toTensor();
  }
  return state;
}

}  // namespace rlguard::monitor
