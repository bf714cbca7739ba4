#include "cpu/sweeper.h"

#include <cstring>

namespace rlguard::cpu {
namespace {

using kernels::Operand;

/// The number of bytes up to the last nonzero one, give or take a few.
int kept_extent(const uint8_t* keep, int count) {
  for (; count >= 32; count -= 32) {
    uint64_t words[4];
    std::memcpy(words, keep + count - 32, sizeof words);
    if ((words[0] | words[1] | words[2] | words[3]) != 0) break;
  }
  while (count > 0 && count < 32 && keep[count - 1] == 0) --count;
  return count;
}

}  // namespace

Line line_at(const Operand& operand, int64_t offset, int64_t step) {
  const auto size = kernels::visit_dtype(operand.dtype, [](auto x) { return int64_t{sizeof x}; });
  return {static_cast<char*>(operand.data) + offset * size, operand.dtype, step, nullptr};
}

template <class T>
void Sweeper<T>::sweep(Pass pass, const Rows& rows, int64_t chunk, Columns records,
                       const Orders<T>& orders) {
  const int lanes = work_.toolkit.lanes;
  Tile<T> tile{};
  tile.across = work_.schedule.across();
  tile.records = pass == Pass::kFirst && work_.passes.settles;
  tile.maps = pass != Pass::kFirst || work_.passes.maps_early;
  tile.status = buffers_.status;

  const int stride = tile.across ? kRunSteps : Schedule::kTileLength;
  for (int slot = 0; slot < (tile.across ? 1 : rows.count); ++slot) {
    if (pass == Pass::kRemap && !tile.across && orders.remap[slot] == 0) continue;
    const kernels::Span row = launch_.geometry.span(rows.first + slot);
    const kernels::Span part = work_.schedule.chunk(chunk, row.length);
    Window window{rows.index, 0, 0, 0, 0};
    window.row.at[0] += slot;
    tile.slot = slot;
    for (int64_t done = 0; done < part.length; done += stride) {
      const auto positions = static_cast<int>(std::min<int64_t>(stride, part.length - done));
      tile.first_position = part.begin + done;
      tile.fresh = done == 0;
      window.position = row.begin + tile.first_position;
      window.lines = tile.across ? positions : 1;
      window.count = tile.across ? rows.count : positions;
      window.padded = (window.count + lanes - 1) & -lanes;
      visit(pass, window, tile, records, orders);
    }
  }
}

template <class T>
void Sweeper<T>::visit(Pass pass, Window window, Tile<T>& tile, Columns records,
                       const Orders<T>& orders) {
  const int lanes = work_.toolkit.lanes;
  tile.keep = read_keep(window, pass, tile.slot, orders);

  // Padding at the end of a row is not even read.
  Window kept = window;
  if (!tile.across) {
    kept.padded = (kept_extent(tile.keep, window.padded) + lanes - 1) & -lanes;
    kept.count = std::min(window.count, kept.padded);
  }
  tile.strips = tile.across ? window.padded / lanes : 1;
  tile.steps = tile.across ? window.lines : kept.padded / lanes;
  tile.pitch = tile.across ? window.padded : lanes;
  for (int k = 0; k < work_.formula.inputs; ++k) tile.inputs[k] = read_input(k, kept);
  for (int k = 0; tile.maps && k < work_.formula.outputs; ++k) {
    const Operand& output = launch_.outputs[k];
    tile.outputs[k] = is_direct(output, window, kernels::kDTypeOf<T>)
                          ? static_cast<T*>(line(output, window, 0).data)
                          : buffers_.outputs[k];
  }

  work_.formula.visit(launch_, tile, records, orders);

  if (tile.maps) {
    const auto finish = [&](const Operand& output, T* values, bool direct) {
      if (!output.present()) return;
      std::fill(values + kept.count, values + window.count, T(0));
      if (!direct) write(output, window, values);
    };
    for (int k = 0; k < work_.formula.outputs; ++k) {
      finish(launch_.outputs[k], tile.outputs[k], tile.outputs[k] != buffers_.outputs[k]);
    }
    finish(launch_.valid, tile.status, false);
  }
  if (pass == Pass::kLate)
    tally_.words[kernels::kSaturated] += static_cast<int64_t>(tile.saturated);
  if (pass == Pass::kFirst && tile.flawed && launch_.health != nullptr) locate_faults(kept, tile);
}

template <class T>
Line Sweeper<T>::line(const Operand& operand, const Window& window, int number) const {
  const kernels::Strides& strides = operand.strides;
  const int64_t origin = window.row.offset(strides);
  if (launch_.geometry.order != nullptr) {
    Line picked = line_at(operand, origin, strides.step);
    picked.order = launch_.geometry.order + window.position;
    return picked;
  }
  return line_at(operand, origin + (window.position + number) * strides.step,
                 work_.schedule.across() ? strides.rows[0] : strides.step);
}

/// Whether whole vectors can be read or written where they lie.
template <class T>
bool Sweeper<T>::is_direct(const Operand& operand, const Window& window, DType dtype) const {
  return operand.dtype == dtype && operand.strides.step == 1 && window.count == window.padded &&
         !work_.schedule.across() && launch_.geometry.order == nullptr;
}

template <class T>
const uint8_t* Sweeper<T>::read_keep(const Window& window, Pass pass, int slot,
                                     const Orders<T>& orders) {
  const Operand& mask = launch_.mask;
  const bool across = work_.schedule.across();
  const bool drops = pass != Pass::kFirst && launch_.policy == math::Policy::kSkipRow;
  if (drops && !across && orders.dropped[slot] != 0) {
    std::memset(buffers_.keep, 0, window.padded);
    return buffers_.keep;
  }
  if (is_direct(mask, window, DType::kBool)) {
    return static_cast<const uint8_t*>(line(mask, window, 0).data);
  }
  for (int number = 0; number < window.lines; ++number) {
    uint8_t* keep = buffers_.keep + int64_t{number} * window.padded;
    if (mask.present()) {
      work_.target.read_mask(line(mask, window, number), window.count, keep);
    } else {
      std::memset(keep, 1, window.count);
    }
    std::fill(keep + window.count, keep + window.padded, 0);
    for (int row = 0; drops && across && row < window.count; ++row) {
      keep[row] = orders.dropped[row] == 0 ? keep[row] : 0;
    }
  }
  return buffers_.keep;
}

template <class T>
const T* Sweeper<T>::read_input(int k, const Window& window) {
  const Operand& input = launch_.inputs[k];
  T* buffer = buffers_.inputs[k];
  if (window.count == 0) return buffer;
  if (is_direct(input, window, kernels::kDTypeOf<T>)) {
    return static_cast<const T*>(line(input, window, 0).data);
  }
  const bool varies =
      input.strides.step != 0 || (work_.schedule.across() && input.strides.rows[0] != 0);
  if (input.present() && varies) {
    for (int number = 0; number < window.lines; ++number) {
      work_.toolkit.read(line(input, window, number), window.count,
                         buffer + int64_t{number} * window.padded);
    }
    filled_[k].count = 0;
    return buffer;
  }
  T value = static_cast<T>(input.fill);
  if (input.present()) work_.toolkit.read(line(input, window, 0), 1, &value);
  const int count = window.lines * window.padded;
  const bool same =
      value == filled_[k].value && std::signbit(value) == std::signbit(filled_[k].value);
  if (!same || count > filled_[k].count) {
    work_.toolkit.read({&value, kernels::kDTypeOf<T>, 0, nullptr}, count, buffer);
    filled_[k] = {value, count};
  }
  return buffer;
}

template <class T>
void Sweeper<T>::write(const Operand& operand, const Window& window, const T* values) const {
  for (int number = 0; number < window.lines; ++number) {
    work_.toolkit.write(line(operand, window, number), window.count,
                        values + int64_t{number} * window.padded);
  }
}

template <class T>
void Sweeper<T>::locate_faults(const Window& window, const Tile<T>& tile) {
  int64_t faults[math::kFaultKinds] = {};
  work_.toolkit.diagnose(tile, work_.formula, faults);
  for (int k = 0; k < math::kFaultKinds; ++k) tally_.count_faults(k + 1, faults[k]);

  const kernels::Geometry& geometry = launch_.geometry;
  const auto index_of = [&](int number, int i) {
    const int64_t steps = geometry.steps_to(window.position + (tile.across ? number : i));
    return window.row.offset(geometry.index) + steps * geometry.index.step +
           (tile.across ? i * geometry.index.rows[0] : 0);
  };
  // Indices rise along a line, so its first fault is the only candidate.
  for (int number = 0; number < window.lines; ++number) {
    if (kernels::Culprit::key(index_of(number, 0), 0, 0) > tally_.words[kernels::kCulprit]) return;
    const T* codes = tile.status + int64_t{number} * window.padded;
    const T* found = std::find_if(codes, codes + window.count, [](T code) { return code > 0; });
    if (found == codes + window.count) continue;
    tally_.blame(index_of(number, static_cast<int>(found - codes)), 0, static_cast<int>(*found));
  }
}

template class Sweeper<float>;
template class Sweeper<double>;

}  // namespace rlguard::cpu
