#include "monitor/evidence.h"

#include <ATen/core/jit_type.h>
#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/serialization/pickler.h>
#include <unistd.h>

namespace rlguard::monitor {
namespace {

c10::impl::GenericDict new_dict() {
  return c10::impl::GenericDict(c10::StringType::get(), c10::AnyType::get());
}

/// torch::pickle_save marks each container with its TorchScript type, which `weights_only` refuses.
void write_checkpoint(const std::filesystem::path& path, const c10::IValue& value) {
  std::string bytes;
  torch::jit::Pickler pickler([&](const char* part, size_t size) { bytes.append(part, size); },
                              nullptr, nullptr, nullptr, nullptr, /*tag_aggregates=*/false);
  pickler.protocol();
  pickler.pushIValue(value);
  pickler.stop();

  caffe2::serialize::PyTorchStreamWriter writer(path.string());
  writer.writeRecord("data.pkl", bytes.data(), bytes.size());
  int key = 0;
  for (const at::Tensor& tensor : pickler.tensorData()) {
    writer.writeRecord("data/" + std::to_string(key++), tensor.storage().data(),
                       tensor.storage().nbytes());
  }
  writer.writeEndOfFile();
}

}  // namespace

std::filesystem::path save_evidence(const std::filesystem::path& folder, int64_t step, int64_t rank,
                                    const std::vector<Recorded>& calls) {
  c10::impl::GenericList list(c10::AnyType::get());
  for (const Recorded& call : calls) {
    const auto entry = new_dict(), inputs = new_dict();
    for (const auto& [name, tensor] : call.inputs) {
      inputs.insert_or_assign(
          name, tensor.to(at::kCPU, tensor.scalar_type(), false, /*copy=*/true).to_dense());
    }
    entry.insert("name", call.name);
    entry.insert("health", Health(call.health).str());
    entry.insert("inputs", inputs);
    list.emplace_back(entry);
  }
  const auto whole = new_dict();
  whole.insert("step", step);
  whole.insert("rank", rank);
  whole.insert("calls", list);

  std::filesystem::create_directories(folder);
  const std::string stem = c10::str("rlguard-step", step, "-rank", rank);
  std::filesystem::path path = folder / (stem + ".pt");
  for (int again = 2; std::filesystem::exists(path); ++again)
    path = folder / c10::str(stem, "-", again, ".pt");
  const std::filesystem::path partial = folder / c10::str(stem, ".", getpid(), ".partial");
  try {
    write_checkpoint(partial, whole);
    std::filesystem::rename(partial, path);
  } catch (...) {
    std::error_code ignored;
    std::filesystem::remove(partial, ignored);
    throw;
  }
  return path;
}

}  // namespace rlguard::monitor
