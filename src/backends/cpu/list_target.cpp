// Compiled once for each instruction set: the scan and the rescaling of a piece of a tensor.
#include "backends/cpu/highway.h"

#include "backends/cpu/convert.h"
#include "backends/cpu/lists.h"

namespace rlguard::cpu::RLGUARD_TARGET {
namespace {

using kernels::Flat;
using math::Magnitudes;

constexpr int kChains = 4;

/// A stretch of a piece in the compute type, padded with zeros to whole steps.
template <class T>
class Stretch {
 public:
  using V = Lanes<T>;
  static constexpr int kStep = kChains * kLanes<T>;
  static constexpr int kLength = kRunSteps * kStep;

  HWY_INLINE Stretch(const Flat& piece, int64_t begin)
      : size_(kernels::size_of(piece.dtype)),
        line_{static_cast<char*>(piece.data) + begin * size_, piece.dtype, 1, nullptr},
        count_(static_cast<int>(std::min<int64_t>(kLength, piece.count - begin))),
        values_(static_cast<T*>(line_.data)) {
    if (piece.dtype == kernels::kDTypeOf<T> && count_ % kStep == 0) return;
    values_ = buffer_;
    read(line_, count_, buffer_);
    std::fill_n(buffer_ + count_, -count_ & (kStep - 1), T(0));
  }

  /// The peak has no sign and no index yet.
  HWY_INLINE Magnitudes scan_norms(int64_t first) const {
    Magnitudes found{};
    const T squares = add_up(found, [](V x) HWY_ATTR { return x; }, V(1));
    // From here up, the squares that underflow are too small to matter.
    constexpr double kPlain = sizeof(T) == 4 ? 0x1p-40 : 0x1p-400;
    if (math::is_finite(squares) && (found.peak >= kPlain || found.peak == 0)) {
      found.set_energy(squares, 1);
      return found;
    }
    const auto finite = [](V x) HWY_ATTR { return only(math::is_finite(x), x); };
    if (!math::is_finite(squares)) {
      count_faults(found, first);
      add_up(found, finite, V(1));
    }
    const T unit = math::unit_for(static_cast<T>(found.peak));
    found.set_energy(add_up(found, finite, V(unit)), unit);
    return found;
  }

  /// The first position whose magnitude is `size`; there is one.
  HWY_INLINE int find(T size) const {
    int i = 0;
    while (!any(abs(V::load(values_ + i)) == V(size))) i += kLanes<T>;
    while (math::abs(values_[i]) != size) ++i;
    return i;
  }

  HWY_INLINE T operator[](int i) const { return values_[i]; }

  HWY_INLINE void rescale(V root) {
    for (int i = 0; i < count_; i += kLanes<T>) {
      fetch_ahead(i);
      math::rescaled(V::load(values_ + i), root).store(values_ + i);
    }
    if (values_ == buffer_) write(line_, count_, buffer_);
  }

 private:
  HWY_INLINE void fetch_ahead(int i) const {
    fetch_far(address_of(line_.data) + (kLength + i) * size_);
  }

  /// Sets the two largest magnitudes and the nonzero count, and gives the sum of (x * unit)^2.
  template <class Clean>
  HWY_INLINE T add_up(Magnitudes& found, Clean clean, V unit) const {
    V first(0), second(0), zeros(0);
    math::Array<V, kChains> squares{V(0), V(0), V(0), V(0)};
    int i = 0;
    for (; i < count_; i += kStep) {
      V step_first(0), step_second(0), step_zeros(0);
      math::repeat<kChains>([&](int k) HWY_ATTR {
        if (k * sizeof(V) % kCacheLine == 0) fetch_ahead(i + k * kLanes<T>);
        const V size = abs(clean(V::load(values_ + i + k * kLanes<T>)));
        squares[k] = squares[k] + (size * unit) * (size * unit);
        step_zeros = step_zeros + math::one_if<V>(size == V(0));
        math::rank_magnitude(size, step_first, step_second);
      });
      zeros = zeros + step_zeros;
      second = max(second, step_second);
      math::rank_magnitude(step_first, first, second);
    }
    const V peak(first.highest());
    const bool tied = math::one_if<V>(first == peak).sum() > 1;
    found.peak = peak.highest();
    found.runner_up = tied ? found.peak : max(second, unless(first == peak, first)).highest();
    found.nonzero = i - zeros.sum();
    return ((squares[0] + squares[1]) + (squares[2] + squares[3])).sum();
  }

  HWY_INLINE void count_faults(Magnitudes& found, int64_t first) const {
    math::Array<V, 3> counts{V(0), V(0), V(0)};
    for (int i = 0; i < count_; i += kLanes<T>) {
      const V fault = math::fault_of(V::load(values_ + i));
      math::repeat<3>([&](int k)
                          HWY_ATTR { counts[k] = counts[k] + math::one_if<V>(fault == V(k + 1)); });
    }
    int bad = 0;
    while (bad < count_ && math::is_finite(values_[bad])) ++bad;
    if (bad < count_) found.count_fault(values_[bad], first + bad);
    math::repeat<3>([&](int k) HWY_ATTR { found.faults[k] = counts[k].sum(); });
  }

  int64_t size_;
  Line line_;
  int count_;
  T* values_;
  alignas(64) T buffer_[kLength];
};

template <class T>
HWY_FLATTEN Magnitudes scan_norms_as(const Flat& piece, int64_t first) {
  Magnitudes whole{};
  for (int64_t begin = 0; begin < piece.count; begin += Stretch<T>::kLength) {
    Magnitudes part = Stretch<T>(piece, begin).scan_norms(first + begin);
    part.peak_index = static_cast<double>(begin);
    whole = merge(whole, part);
  }
  if (whole.peak == 0) return whole;
  const Stretch<T> highest(piece, static_cast<int64_t>(whole.peak_index));
  const int i = highest.find(static_cast<T>(whole.peak));
  whole.peak = highest[i];
  whole.peak_index += static_cast<double>(first + i);
  return whole;
}

template <class T>
void rescale_as(const Flat& piece, double root) {
  for (int64_t begin = 0; begin < piece.count; begin += Stretch<T>::kLength) {
    Stretch<T>(piece, begin).rescale(Lanes<T>(root));
  }
}

Magnitudes scan_piece(const Flat& piece, int64_t first) {
  return piece.dtype == DType::kFloat64 ? scan_norms_as<double>(piece, first)
                                        : scan_norms_as<float>(piece, first);
}

void rescale_piece(const Flat& piece, double root) {
  piece.dtype == DType::kFloat64 ? rescale_as<double>(piece, root) : rescale_as<float>(piece, root);
}

}  // namespace

extern constinit const ListRoutines kListRoutines{scan_piece, rescale_piece};

}  // namespace rlguard::cpu::RLGUARD_TARGET

HWY_AFTER_NAMESPACE();
