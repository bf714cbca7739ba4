// Reads and writes a line of any dtype and stride as contiguous values of the compute type.
// The plain loops here are left to the compiler, which vectorises them for the target.
#pragma once

#include "backends/common/flags.h"
#include "backends/cpu/half.h"
#include "backends/cpu/target.h"

namespace rlguard::cpu::RLGUARD_TARGET {

/// Values that are converted at a time when they need a stop on the way.
inline constexpr int kBatch = 256;

template <class Stored, class To, class Change>
HWY_INLINE void gather(const Line& line, int begin, int count, To* HWY_RESTRICT to, Change change) {
  const Stored* HWY_RESTRICT from = static_cast<const Stored*>(line.data);
  const int64_t step = line.step;
  if (line.order != nullptr) {
    for (int i = 0; i < count; ++i) to[i] = change(from[line.order[begin + i] * step]);
  } else if (step == 1) {
    for (int i = 0; i < count; ++i) to[i] = change(from[begin + i]);
  } else if (step == 0) {
    const To value = change(*from);
    for (int i = 0; i < count; ++i) to[i] = value;
  } else {
    from += begin * step;
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) to[i] = change(from[i * step]);
  }
}

template <class Stored, class From, class Change>
HWY_INLINE void scatter(const Line& line, int begin, int count, const From* HWY_RESTRICT from,
                        Change change) {
  Stored* HWY_RESTRICT to = static_cast<Stored*>(line.data);
  const int64_t step = line.step;
  if (line.order != nullptr) {
    for (int i = 0; i < count; ++i) to[line.order[begin + i] * step] = change(from[i]);
  } else if (step == 1) {
    for (int i = 0; i < count; ++i) to[begin + i] = change(from[i]);
  } else {
    to += begin * step;
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) to[i * step] = change(from[i]);
  }
}

template <class To>
struct Cast {
  template <class From>
  HWY_INLINE To operator()(From x) const {
    return static_cast<To>(x);
  }
};

/// How many leading values of a line can be converted where they lie.
template <class T>
HWY_INLINE int whole_vectors(const Line& line, int count) {
  const bool direct = std::is_same_v<T, float> && line.step == 1 && line.order == nullptr;
  return direct ? count & (-2 * kLanes<float>) : 0;
}

template <class Half, class T>
HWY_INLINE void read_half(const Line& line, int count, T* values) {
  const int direct = whole_vectors<T>(line, count);
  if constexpr (std::is_same_v<T, float>) {
    const auto* from = static_cast<const uint16_t*>(line.data);
#pragma GCC unroll 4
    for (int i = 0; i < direct; i += kLanes<float>) Half::load(from + i).store(values + i);
  }
  for (int begin = direct; begin < count; begin += kBatch) {
    const int size = std::min(kBatch, count - begin);
    uint16_t bits[kBatch] = {};
    float floats[kBatch];
    gather<uint16_t>(line, begin, size, bits, Cast<uint16_t>());
    for (int i = 0; i < size; i += kLanes<float>) Half::load(bits + i).store(floats + i);
    for (int i = 0; i < size; ++i) values[begin + i] = floats[i];
  }
}

template <class Half, class T>
HWY_INLINE void write_half(const Line& line, int count, const T* values) {
  const auto narrow = [](const float* from, int size, uint16_t* to) HWY_ATTR {
    for (int i = 0; i < size; i += 2 * kLanes<float>) {
      Half::store(Lanes<float>::load(from + i), Lanes<float>::load(from + i + kLanes<float>),
                  to + i);
    }
  };
  const int direct = whole_vectors<T>(line, count);
  if constexpr (std::is_same_v<T, float>) narrow(values, direct, static_cast<uint16_t*>(line.data));
  for (int begin = direct; begin < count; begin += kBatch) {
    const int size = std::min(kBatch, count - begin);
    float floats[kBatch] = {};
    uint16_t bits[kBatch];
    for (int i = 0; i < size; ++i) floats[i] = static_cast<float>(values[begin + i]);
    narrow(floats, size, bits);
    scatter<uint16_t>(line, begin, size, bits, Cast<uint16_t>());
  }
}

/// Repeats each of the first values of a buffer, up to `count`. It may write a vector past that.
template <class T>
HWY_INLINE void stretch(T* values, int count, int repeat) {
  constexpr int kWidth = 32 / sizeof(T);
  T firsts[kTileCapacity / 2];
  const int distinct = (count + repeat - 1) / repeat;
  std::memcpy(firsts, values, distinct * sizeof(T));
  for (int row = 0; row < distinct; ++row) {
    const T value = firsts[row];
    for (int i = row * repeat; i < (row + 1) * repeat; i += kWidth) {
      for (int j = 0; j < kWidth; ++j) values[i + j] = value;
    }
  }
}

template <class T>
void read(const Line& line, int count, T* values) {
  if (line.repeat > 1) {
    read({line.data, line.dtype, line.step, nullptr}, (count + line.repeat - 1) / line.repeat,
         values);
    return stretch(values, count, line.repeat);
  }
  kernels::visit_dtype(line.dtype, [&]<class Stored>(Stored) HWY_ATTR {
    if constexpr (std::is_same_v<Stored, kernels::Float16Bits>) {
      read_half<Float16>(line, count, values);
    } else if constexpr (std::is_same_v<Stored, kernels::BFloat16Bits>) {
      read_half<BFloat16>(line, count, values);
    } else {
      gather<Stored>(line, 0, count, values, Cast<T>());
    }
  });
}

/// A bool receives whether the value is positive.
template <class T>
void write(const Line& line, int count, const T* values) {
  switch (line.dtype) {
    case DType::kBool:
      return scatter<uint8_t>(line, 0, count, values, [](T x) HWY_ATTR { return x > 0; });
    case DType::kInt64:
      return scatter<int64_t>(line, 0, count, values, Cast<int64_t>());
    case DType::kFloat16:
      return write_half<Float16>(line, count, values);
    case DType::kBFloat16:
      return write_half<BFloat16>(line, count, values);
    case DType::kFloat32:
      return scatter<float>(line, 0, count, values, Cast<float>());
    default:
      return scatter<double>(line, 0, count, values, Cast<double>());
  }
}

/// Bytes are a mask.
inline void write(const Line& line, int count, const uint8_t* used) {
  scatter<uint8_t>(line, 0, count, used, [](uint8_t x) HWY_ATTR { return x != 0; });
}

template <class T>
HWY_INLINE bool are_flags(const Line& line, int count) {
  using V = Lanes<T>;
  const auto* values = static_cast<const T*>(line.data);
  const int direct = line.step == 1 ? count & -kLanes<T> : 0;
  auto wrong = V(0) > V(0);
  for (int i = 0; i < direct; i += kLanes<T>) {
    const V x = V::load(values + i);
    wrong = wrong || !(abs(nearest_integer(x)) - x == V(0));
  }
  bool good = !any(wrong);
  for (int i = direct; i < count; ++i) good = kernels::is_flag(values[i * line.step]) && good;
  return good;
}

/// False if the mask has 32 or 64 bits, and a value that is no flag.
inline bool read(const Line& line, int count, uint8_t* keep) {
  if (line.repeat > 1) {
    const bool good = read({line.data, line.dtype, line.step, nullptr},
                           (count + line.repeat - 1) / line.repeat, keep);
    stretch(keep, count, line.repeat);
    return good;
  }
  bool good = true;
  kernels::visit_dtype(line.dtype, [&]<class Stored>(Stored) HWY_ATTR {
    std::conditional_t<sizeof(Stored) == 8, int64_t, int> signs = 0;
    gather<Stored>(line, 0, count, keep, [&](Stored x) HWY_ATTR {
      if constexpr (std::is_integral_v<Stored> && sizeof(Stored) >= 4) signs |= x;
      return kernels::is_nonzero(x);
    });
    good = signs >= 0;
    if constexpr (std::is_floating_point_v<Stored>)
      good = line.order != nullptr || are_flags<Stored>(line, count);
  });
  return good;
}

}  // namespace rlguard::cpu::RLGUARD_TARGET
