// Runs the best CPU kernels that this processor has, on requests from stdin. It needs no Torch.
#include <cstdio>
#include <vector>

#include "backends/common/tensor_list.h"
#include "kernels/host.h"
#include "remote/protocol.h"

using namespace rlguard;
using namespace rlguard::test::remote;

namespace {

void serve(const kernels::Backend& backend, const Request& request, char* image) {
  test::HostServices services;
  if (request.kernel == Request::kRun || request.kernel == Request::kDraw) {
    auto& launch = *reinterpret_cast<kernels::Launch*>(image);
    static const auto formulas = all_formulas();
    launch.formula = formulas[request.formula];
    return (request.kernel == Request::kRun ? backend.run : backend.draw)(launch, services);
  }
  void* other = *reinterpret_cast<void**>(image);
  const std::span tensors(reinterpret_cast<const kernels::Flat*>(image + sizeof other),
                          request.tensors);
  if (request.kernel == Request::kScanNorms)
    return backend.scan_norms({tensors, static_cast<math::Magnitudes*>(other)}, services);
  backend.rescale({tensors, static_cast<const double*>(other)}, services);
}

}  // namespace

/// With an argument, it only prints the instruction set that it would use.
int main(int argc, char** /*argv*/) try {
  const kernels::Backend backend = kernels::cpu_backends().front();
  if (argc > 1) return std::puts(backend.name) < 0 ? 1 : 0;
  for (Request request{}; receive(STDIN_FILENO, &request, sizeof request);) {
    std::vector<uint64_t> places(request.pointers);
    std::vector<char> memory(request.bytes + kAlignment);
    char* image = memory.data() + (-reinterpret_cast<uintptr_t>(memory.data()) % kAlignment);
    if (!receive(STDIN_FILENO, places.data(), places.size() * sizeof(uint64_t)) ||
        !receive(STDIN_FILENO, image, request.bytes))
      return 1;
    for (const uint64_t place : places)
      *reinterpret_cast<uintptr_t*>(image + place) += reinterpret_cast<uintptr_t>(image);
    serve(backend, request, image);
    send(STDOUT_FILENO, image, request.bytes);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
