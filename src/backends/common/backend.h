// The interface of the back ends that work on raw pointers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace rlguard::kernels {

struct Launch;
struct NormScan;
struct Rescaling;
struct Summary;
struct FaultLogEntry;

/// What a kernel borrows from the framework that called it.
class Services {
 public:
  Services() = default;
  Services(const Services&) = delete;
  Services& operator=(const Services&) = delete;
  virtual ~Services() = default;

  /// Calls `body(begin, end)` on disjoint ranges that cover [0, count), on any threads.
  virtual void parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& body) = 0;
  /// Memory on the operands' device, valid for all work that is queued during this launch.
  virtual void* scratch(size_t bytes) = 0;
  /// The operands' current CUDA stream.
  virtual void* stream() = 0;
  /// The `count` values of each rank, one rank after another. Both are on the operands' device.
  virtual double* gather(double* values, int64_t count) = 0;
};

struct Backend {
  using Kernel = void (*)(const Launch&, Services&);

  const char* name;
  Kernel run;
  Kernel draw;  ///< See draws.h.
  void (*scan_norms)(const NormScan&, Services&);
  void (*rescale)(const Rescaling&, Services&);
  bool on_host = true;
  void (*summarize)(const Summary&, Services&) = nullptr;  ///< Optional.
  /// The rest are null on the host, which needs none of them. This copies host memory to the device
  /// without waiting, in a way that a graph can replay.
  void (*upload)(void* to, const void* from, size_t bytes, Services&) = nullptr;
  /// Host memory that kernels can write, for the life of the process.
  void* (*map_memory)(size_t bytes) = nullptr;
  void (*note)(const FaultLogEntry&, const int64_t* health, Services&) = nullptr;
};

/// One back end for each instruction set that this build has and this machine runs, best first.
std::vector<Backend> cpu_backends();

/// Null if this build has no CUDA kernels.
const Backend* cuda_backend();

}  // namespace rlguard::kernels
