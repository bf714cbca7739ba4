#include "remote/client.h"

#include <spawn.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "backends/common/launch.h"
#include "backends/common/tensor_list.h"
#include "remote/protocol.h"

namespace rlguard::test::remote {
namespace {

int start_server() {
  int ends[2];
  posix_spawn_file_actions_t actions;
  pid_t server = 0;
  std::string shell = "/bin/sh", flag = "-c", command = std::getenv("RLGUARD_REMOTE");
  char* arguments[] = {shell.data(), flag.data(), command.data(), nullptr};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0 ||
      posix_spawn_file_actions_init(&actions) != 0 ||
      posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO) != 0 ||
      posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO) != 0 ||
      posix_spawn(&server, arguments[0], &actions, nullptr, arguments, environ) != 0) {
    throw std::runtime_error("cannot start " + command);
  }
  close(ends[1]);
  return ends[0];
}

/// Collects the memory that the pointers in some operands lead to.
class Parcel {
 public:
  Parcel(void* operands, size_t size) : operands_(static_cast<char*>(operands)), size_(size) {}

  /// `pointer` is a member of the operands.
  template <class Pointer>
  void add(const Pointer& pointer, int64_t bytes, bool written) {
    if (pointer == nullptr) return;
    auto* begin = const_cast<char*>(reinterpret_cast<const char*>(pointer));
    regions_.push_back({begin, begin + bytes,
                        static_cast<uint64_t>(reinterpret_cast<const char*>(&pointer) - operands_),
                        written, 0});
  }

  void exchange(Request::Kernel kernel, uint64_t tensors, uint64_t formula = 0) {
    std::vector<char> image(operands_, operands_ + size_);
    std::vector<uint64_t> places;
    // Regions that overlap stay so.
    std::ranges::sort(regions_, {}, &Region::begin);
    char* end = nullptr;
    for (Region& region : regions_) {
      if (end == nullptr || region.begin > end) {
        end = region.begin;
        image.resize(image.size() + (reinterpret_cast<uintptr_t>(end) - image.size()) % kAlignment);
      }
      region.offset = image.size() - (end - region.begin);
      if (region.end > end) image.insert(image.end(), std::exchange(end, region.end), region.end);
      std::memcpy(&image[places.emplace_back(region.place)], &region.offset, sizeof region.offset);
    }

    static std::mutex mutex;
    const std::scoped_lock lock(mutex);
    static const int server = start_server();
    const Request request{kernel, formula, places.size(), image.size(), tensors};
    send(server, &request, sizeof request);
    send(server, places.data(), places.size() * sizeof(uint64_t));
    send(server, image.data(), image.size());
    if (!receive(server, image.data(), image.size()))
      throw std::runtime_error("the server has crashed");
    for (const Region& region : regions_) {
      if (region.written)
        std::copy_n(image.data() + region.offset, region.end - region.begin, region.begin);
    }
  }

 private:
  struct Region {
    char *begin, *end;
    uint64_t place;
    bool written;
    uint64_t offset;
  };

  char* operands_;
  size_t size_;
  std::vector<Region> regions_;
};

/// From an operand's first element to the end of its last.
int64_t bytes_of(const kernels::Operand& operand, const kernels::Geometry& geometry) {
  int64_t last = std::max<int64_t>(geometry.length - 1, 0) * operand.strides.step;
  for (int d = 0; d < kernels::kMaxRowDims; ++d)
    last += std::max<int64_t>(geometry.row_sizes[d] - 1, 0) * operand.strides.rows[d];
  return (last + 1) * kernels::size_of(operand.dtype);
}

template <Request::Kernel kKernel>
void launch_there(const kernels::Launch& given, kernels::Services& /*services*/) {
  static const auto formulas = all_formulas();
  kernels::Launch launch = given;
  const kernels::Geometry& geometry = launch.geometry;
  Parcel parcel(&launch, sizeof launch);
  const auto add = [&](std::span<const kernels::Operand> operands, bool written,
                       bool per_position) {
    const bool empty = per_position && geometry.rows * geometry.length == 0;
    for (const kernels::Operand& operand : operands)
      parcel.add(operand.data, empty ? 0 : bytes_of(operand, geometry), written);
  };
  add({&launch.mask, 1}, false, true);
  add(launch.inputs, false, true);
  add(launch.outputs, true, true);
  add({&launch.valid, 1}, true, true);
  add(launch.row_inputs, false, false);
  add(launch.row_outputs, true, false);
  add(launch.saved_plans, true, false);
  for (const auto* counts : {&launch.row_kept, &launch.row_used, &launch.pool_used})
    add({counts, 1}, true, false);
  parcel.add(geometry.offsets, (geometry.rows + 1) * 8, false);
  parcel.add(geometry.order, geometry.length * 8, false);
  parcel.add(launch.health, int64_t{kernels::kHealthWords} * 8, true);
  parcel.add(launch.params, launch.formula->params_size, false);
  parcel.exchange(kKernel, 0, std::ranges::find(formulas, launch.formula) - formulas.begin());
}

void list_there(Request::Kernel kernel, std::span<const kernels::Flat> tensors, const void* other,
                int64_t other_bytes) {
  std::vector<const void*> operands(1 + tensors.size_bytes() / sizeof other, other);
  std::memcpy(static_cast<void*>(&operands[1]), tensors.data(), tensors.size_bytes());
  Parcel parcel(static_cast<void*>(operands.data()), operands.size() * sizeof other);
  parcel.add(operands[0], other_bytes, kernel == Request::kScanNorms);
  for (size_t k = 0; k < tensors.size(); ++k) {
    parcel.add(operands[1 + k * sizeof(kernels::Flat) / sizeof other],
               tensors[k].count * kernels::size_of(tensors[k].dtype), kernel == Request::kRescale);
  }
  parcel.exchange(kernel, tensors.size());
}

}  // namespace

const kernels::Backend* backend() {
  static constexpr kernels::Backend kBackend{
      "remote", launch_there<Request::kRun>, launch_there<Request::kDraw>,
      [](const kernels::NormScan& list, kernels::Services& /*services*/) {
        list_there(Request::kScanNorms, list.tensors, list.results,
                   std::ssize(list.tensors) * int64_t{sizeof(math::Magnitudes)});
      },
      [](const kernels::Rescaling& list, kernels::Services& /*services*/) {
        list_there(Request::kRescale, list.tensors, list.root, sizeof(double));
      }};
  return std::getenv("RLGUARD_REMOTE") != nullptr ? &kBackend : nullptr;
}

}  // namespace rlguard::test::remote
