// A kernel call as bytes, so that the suites can test kernels that run under an emulator.
//
// A request is a Request, the places of its pointers, and an image of all the memory that the call
// touches, which begins with its operands. Each pointer holds an offset into the image. The reply
// is the image afterwards. Both sides are 64-bit and little-endian, so structs have one layout.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <stdexcept>
#include <vector>

#include "backends/common/catalog.h"
#include "rlguard/math/kernel_table.h"

namespace rlguard::test::remote {

/// The image lies at a multiple of this, and keeps each address's remainder.
inline constexpr uint64_t kAlignment = 64;

struct Request {
  enum Kernel : uint8_t { kRun, kDraw, kScanNorms, kRescale };

  Kernel kernel;
  uint64_t formula;  ///< Its place among `all_formulas`.
  uint64_t pointers, bytes;
  uint64_t
      tensors;  ///< Of a list, whose image is a pointer to the results or the root, then the Flats.
};

inline std::vector<const kernels::KernelTable*> all_formulas() {
  std::vector<const kernels::KernelTable*> all;
  kernels::Catalog::each(
      [&]<class F>(std::type_identity<F>) { all.push_back(&kernels::kernels_of<F>); });
  return all;
}

/// False at the end of the stream.
inline bool receive(int file, void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = read(file, static_cast<char*>(data) + done, size - done);
    if (count <= 0) return false;
    done += count;
  }
  return true;
}

inline void send(int file, const void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = write(file, static_cast<const char*>(data) + done, size - done);
    if (count <= 0) throw std::runtime_error("the other process is gone");
    done += count;
  }
}

}  // namespace rlguard::test::remote
