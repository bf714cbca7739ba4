// Cuts a list of tensors into pieces of a fixed size, so that results do not depend on the threads.
#include "backends/cpu/lists.h"

#include <algorithm>

#include "backends/cpu/sharing.h"

namespace rlguard::cpu {
namespace {

constexpr int64_t kPieceLength = 1 << 17;

struct Piece {
  size_t tensor;
  int64_t first;
  kernels::Flat elements;
};

class Pieces {
 public:
  explicit Pieces(std::span<const kernels::Flat> tensors) {
    for (size_t k = 0; k < tensors.size(); ++k) {
      const auto& [data, count, dtype] = tensors[k];
      for (int64_t first = 0; first < count; first += kPieceLength) {
        void* start = static_cast<char*>(data) + first * kernels::size_of(dtype);
        pieces_.push_back({k, first, {start, std::min(kPieceLength, count - first), dtype}});
      }
      elements_ += count;
    }
  }

  size_t size() const { return pieces_.size(); }
  const Piece& operator[](size_t i) const { return pieces_[i]; }

  template <class Body>
  void each(kernels::Services& services, Direction direction, Body body) const {
    share_out(services, std::ssize(pieces_), elements_ >= kPieceLength, direction,
              [&](const Tasks& tasks) { tasks.take([&](int64_t i) { body(i, pieces_[i]); }); });
  }

 private:
  std::vector<Piece> pieces_;
  int64_t elements_ = 0;
};

}  // namespace

void scan_norms(const ListRoutines& routines, const kernels::NormScan& list,
                kernels::Services& services) {
  const Pieces pieces(list.tensors);
  std::vector<math::Magnitudes> parts(pieces.size());
  pieces.each(services, Direction::kRising, [&](int64_t i, const Piece& piece) {
    parts[i] = routines.scan_norms(piece.elements, piece.first);
  });
  std::fill_n(list.results, list.tensors.size(), math::Magnitudes{});
  for (size_t i = 0; i < parts.size(); ++i) {
    math::Magnitudes& whole = list.results[pieces[i].tensor];
    whole = merge(whole, parts[i]);
  }
}

void rescale(const ListRoutines& routines, const kernels::Rescaling& list,
             kernels::Services& services) {
  if (*list.root == 1) return;
  Pieces(list.tensors).each(services, Direction::kFalling, [&](int64_t /*i*/, const Piece& piece) {
    routines.rescale(piece.elements, *list.root);
  });
}

}  // namespace rlguard::cpu
