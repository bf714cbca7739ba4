#include "backends/cpu/sweeper.h"

#include <array>
#include <atomic>
#include <cstring>
#include <span>

namespace rlguard::cpu {
namespace {

using kernels::Operand;

/// The padding of a shorter row is not worth looking for.
constexpr int kShortestTrimmed = 512;
/// An output of so many bytes would be gone from the caches before anyone read it.
constexpr int64_t kStreamedBytes = 8 << 20;

constexpr auto kAllKept = [] {
  std::array<uint8_t, kTileCapacity> ones{};
  ones.fill(1);
  return ones;
}();

int even(int count) { return count + count % 2; }

/// The number of bytes up to the last nonzero one, give or take a few.
int kept_extent(const uint8_t* keep, int count) {
  const auto drop_zeros = [&]<int kBytes>() {
    for (; count >= kBytes; count -= kBytes) {
      uint64_t words[kBytes / 8];
      std::memcpy(words, keep + count - kBytes, kBytes);
      if (std::accumulate(words, std::end(words), uint64_t{0}, std::bit_or()) != 0) break;
    }
  };
  drop_zeros.operator()<256>();
  drop_zeros.operator()<32>();
  while (count > 0 && count < 32 && keep[count - 1] == 0) --count;
  return count;
}

/// The C library has this in the widest vectors.
bool all_alike(const uint8_t* bytes, int count) {
  return count == 0 || std::memcmp(bytes, bytes + 1, count - 1) == 0;
}

/// In bytes, among the operands that vary along a row.
int widest_of(std::span<const Operand> operands) {
  int64_t widest = 0;
  for (const Operand& x : operands)
    widest = std::max(widest, x.strides.step != 0 ? kernels::size_of(x.dtype) : 0);
  return static_cast<int>(widest);
}

int count_empty_rows(const uint8_t* used, int count, int length) {
  int empty = 0;
  for (const uint8_t* row = used; row < used + count; row += length) {
    if (row[0] == 0) empty += kept_extent(row, length) == 0 ? 1 : 0;
  }
  return empty;
}

}  // namespace

template <class T>
[[gnu::flatten]] void Sweeper<T>::sweep(Pass pass, const Rows& rows, int64_t chunk, Columns records,
                                        const MapArgs<T>& map_args) {
  const int grain = work_.toolkit.lanes * (work_.schedule.across() ? 1 : 2);
  Tile<T>& tile = tile_;
  tile.across = work_.schedule.across();
  tile.records = pass == Pass::kFirst && work_.passes.settles;
  tile.maps = pass != Pass::kFirst || work_.passes.single_pass;
  tile.status = buffers_.status;
  tile.carries = buffers_.carries[0];
  tile.new_carries = buffers_.carries[1];
  tile.source_size = widest_of(launch_.inputs);
  tile.sink_size = widest_of(launch_.outputs);
  std::ranges::copy(buffers_.temps, tile.temps);
  const bool backward = work_.formula.recurs && tile.maps;

  const int stride = work_.schedule.tile_length();
  reuses_buffers_ = pass != Pass::kFirst && rows.first == held_rows_;
  const bool holds = pass == Pass::kFirst && tile.across && launch_.geometry.length <= stride &&
                     launch_.policy != math::Policy::kSkipRow;
  held_rows_ = holds ? rows.first : -1;
  for (int slot = 0; slot < (tile.across ? 1 : rows.count); ++slot) {
    if (pass == Pass::kRemap && !tile.across && map_args.remap[slot] == 0) continue;
    const kernels::Span row = launch_.geometry.span(rows.first + slot);
    const kernels::Span part = work_.schedule.chunk(chunk, row.length);
    Window window{rows.index, 0, 0, 0, 0};
    window.row.at[0] += slot;
    tile.slot = slot;
    const auto [extent, is_solid] =
        tile.across || backward ? Extent{part.length}
                                : extent_of(window.row, row.begin + part.begin, part.length);
    const int64_t to_next_row = launch_.geometry.offsets != nullptr || part.length < row.length
                                    ? part.length
                                    : launch_.inputs[0].strides.rows[0];
    tile.leap = work_.formula.ahead > 0 && extent < part.length ? to_next_row - extent : 0;
    // What is converted is needed a tile at a time.
    const bool converts = tile.leap != 0 && launch_.inputs[0].dtype != kernels::kDTypeOf<T>;
    ahead_ = converts ? static_cast<int>(std::min<int64_t>(stride, extent)) : work_.formula.ahead;
    tile.begun = false;
    for (int64_t passed = 0; passed < part.length; passed += stride) {
      const int64_t done = backward ? (part.length - 1) / stride * stride - passed : passed;
      const auto positions = static_cast<int>(std::min<int64_t>(stride, part.length - done));
      tile.first_position = part.begin + done;
      tile.turn = extent - done - ahead_;
      window.position = row.begin + tile.first_position;
      window.lines = tile.across ? positions : 1;
      window.count = tile.across ? rows.count : positions;
      window.padded = (window.count + grain - 1) & -grain;
      to_next_tile_ = converts ? ahead_ : window.lines * window.count;
      if (backward && !tile.across) to_next_tile_ = done > 0 ? -stride : to_next_row + passed;
      if (is_solid)
        window.solid = static_cast<int>(std::clamp<int64_t>(extent - done, 0, positions));
      visit(pass, window, tile, records, map_args);
    }
  }
  // Streamed stores are not ordered with others.
  if (tile.maps) std::atomic_thread_fence(std::memory_order_seq_cst);
}

/// Where the padding of a row begins, if that is cheap to see and worth not fetching.
template <class T>
auto Sweeper<T>::extent_of(const kernels::RowIndex& row, int64_t begin, int64_t length) const
    -> Extent {
  const Operand& mask = launch_.mask;
  if (mask.dtype != DType::kBool || mask.strides.step != 1 || launch_.geometry.order != nullptr ||
      length < kShortestTrimmed || length > INT32_MAX)
    return {length};
  const uint8_t* keep = static_cast<const uint8_t*>(mask.data) + row.offset(mask.strides) + begin;
  const auto count = static_cast<int>(length);
  const int hole = first_hole(keep, count);
  if (!all_alike(keep + hole, count - hole)) return {kept_extent(keep, count)};
  // A row that is dropped has a mask of its own.
  return {hole, launch_.policy != math::Policy::kSkipRow && !work_.drops_in_tiles};
}

template <class T>
void Sweeper<T>::visit(Pass pass, const Window& window, Tile<T>& tile, Columns records,
                       const MapArgs<T>& map_args) {
  const int bundled = work_.schedule.bundled_length();
  const Window kept = reuses_buffers_ ? window : load(pass, window, tile, map_args);
  const kernels::Geometry& geometry = launch_.geometry;
  const int64_t positions = geometry.length * (geometry.offsets != nullptr ? 1 : geometry.rows);
  const bool is_large = !launch_.in_place && positions * int64_t{sizeof(T)} >= kStreamedBytes;
  for (int k = 0; k < work_.formula.outputs; ++k) {
    const Operand& output = launch_.outputs[k];
    tile.sinks[k] = address_of(buffers_.outputs[k]);
    tile.streams[k] = false;
    tile.outputs[k] =
        output.present() || work_.formula.outputs == 1 ? buffers_.outputs[k] : nullptr;
    if (!output.present() || !tile.maps) continue;
    const Block target = block(output, window);
    if (is_direct(output, window, kernels::kDTypeOf<T>)) {
      tile.outputs[k] = static_cast<T*>(target.first.data);
      tile.streams[k] = is_large && address_of(target.first.data) % kCacheLine == 0;
    }
    if (!tile.streams[k]) tile.sinks[k] = upcoming(target, tile.outputs[k], ahead_);
  }

  if (tile.maps && !tile.across && launch_.valid.present() && launch_.valid.strides.step == 1) {
    const uintptr_t valid = address_of(block(launch_.valid, window).first.data);
    for (int i = 0; i < window.count; i += kCacheLine) fetch_far(valid + i);
  }

  work_.formula.visit(launch_, tile, records, map_args);

  const uint8_t* used = tile.keep;
  if (tile.flawed && (launch_.health != nullptr || launch_.valid.present()))
    used = diagnose(pass, window, kept, tile);
  if (pass == Pass::kLate) {
    tally_.words[kernels::kSaturated] += static_cast<int64_t>(tile.saturated);
  }
  if (pass == Pass::kFirst && bundled > 0 && launch_.health != nullptr) {
    tally_.words[kernels::kEmptyRows] += count_empty_rows(used, window.count, bundled);
  }
  if (tile.maps) store(window, kept, tile, used);
}

/// Gives the part of the window that was read.
template <class T>
auto Sweeper<T>::load(Pass pass, const Window& window, Tile<T>& tile, const MapArgs<T>& map_args)
    -> Window {
  tile.stand_in = static_cast<T>(launch_.stand_in);
  tile.keep = read_keep(window, pass, tile.slot, map_args);
  const Operand& mask = launch_.mask;
  const bool fetches_mask =
      !tile.across && mask.strides.step == 1 && kernels::size_of(mask.dtype) > 1;
  tile.mask_size = fetches_mask ? static_cast<int>(kernels::size_of(mask.dtype)) : 0;
  if (fetches_mask) tile.mask_source = upcoming(block(mask, window), nullptr, 0);
  const Window kept = fit(window, tile);
  for (int k = 0; k < work_.formula.inputs; ++k) read_input(k, kept, tile);
  if (!work_.drops_in_tiles) return kept;
  drop_flawed_rows(pass, window, kept, tile);
  return fit(window, tile);
}

template <class T>
void Sweeper<T>::store(const Window& window, const Window& kept, const Tile<T>& tile,
                       const uint8_t* used) {
  for (int k = 0; k < work_.formula.outputs; ++k) {
    if (!launch_.outputs[k].present()) continue;
    if (tile.streams[k]) {
      work_.toolkit.clear(tile.outputs[k] + kept.count, window.count - kept.count);
      continue;
    }
    std::fill(tile.outputs[k] + kept.count, tile.outputs[k] + window.count, T(0));
    if (tile.outputs[k] == buffers_.outputs[k])
      work_.toolkit.write(block(launch_.outputs[k], window), tile.outputs[k]);
  }
  if (launch_.valid.present()) work_.target.write_mask(block(launch_.valid, window), used);
}

/// Sets the tile's sizes, and gives the window without the padding at the end of a row, which is
/// then not even read.
template <class T>
auto Sweeper<T>::fit(const Window& window, Tile<T>& tile) const -> Window {
  const int lanes = work_.toolkit.lanes;
  Window kept = window;
  const int size = window.lines * window.padded;
  if (window.solid.has_value()) {
    tile.first_hole = *window.solid;
  } else {
    tile.first_hole = tile.keep == kAllKept.data() ? size : first_hole(tile.keep, size);
  }
  if (!tile.across && tile.first_hole < size) {
    const int extent = window.solid ? *window.solid : kept_extent(tile.keep, window.padded);
    kept.padded = (extent + 2 * lanes - 1) & (-2 * lanes);
    kept.count = std::min(window.count, kept.padded);
    // No run will pass here to do this.
    const int wide = std::max(tile.mask_size, 1);
    const uintptr_t next = wide > 1 ? tile.mask_source : address_of(tile.keep) + kMaskAhead;
    for (int i = kept.padded * wide; i < window.padded * wide; i += kCacheLine) fetch_far(next + i);
  }
  tile.strips = tile.across ? window.padded / lanes : 1;
  tile.steps = tile.across ? even(window.lines) : kept.padded / lanes;
  tile.odd = tile.across && window.lines % 2 == 1;
  tile.untrimmed_steps = tile.across ? tile.steps : window.padded / lanes;
  tile.pitch = tile.across ? window.padded : lanes;
  return kept;
}

/// Gives the bytes of the used positions. The first pass reports the bad ones.
template <class T>
const uint8_t* Sweeper<T>::diagnose(Pass pass, const Window& window, const Window& kept,
                                    const Tile<T>& tile) {
  int64_t faults[math::kFaultKinds] = {};
  work_.toolkit.diagnose(tile, work_.formula, buffers_.used, faults);
  std::fill(buffers_.used + kept.count, buffers_.used + window.count, 0);
  if (pass == Pass::kFirst && launch_.health != nullptr) report_faults(kept, tile, faults);
  return buffers_.used;
}

/// "skip_row" for bundled rows: each lies whole in a tile, so it can be masked out beforehand.
template <class T>
void Sweeper<T>::drop_flawed_rows(Pass pass, const Window& window, const Window& kept,
                                  Tile<T>& tile) {
  const int length = work_.schedule.bundled_length();
  const uint8_t* used = diagnose(pass, window, kept, tile);
  const auto count = [&](const uint8_t* row) { return length - std::count(row, row + length, 0); };
  for (int begin = 0; begin < window.count; begin += length) {
    const int64_t row_kept = count(tile.keep + begin);
    const bool flawed = count(used + begin) < row_kept;
    if (flawed && pass == Pass::kFirst) tally_.words[kernels::kKept] += row_kept;
    for (int i = begin; i < begin + length; ++i) buffers_.keep[i] = flawed ? 0 : used[i];
    if (!launch_.row_used.present()) continue;
    const T row_used = flawed ? 0 : row_kept;
    const int64_t row = (window.position + begin) / length;
    work_.toolkit.write({line_at(launch_.row_used, row * launch_.row_used.strides.rows[0], 1), 1},
                        &row_used);
  }
  std::fill(buffers_.keep + window.count, buffers_.keep + window.padded, 0);
  tile.keep = buffers_.keep;
}

template <class T>
Block Sweeper<T>::block(const Operand& operand, const Window& window) const {
  const kernels::Strides& strides = operand.strides;
  const int64_t origin = window.row.offset(strides);
  if (repeats(operand)) {
    const int length = work_.schedule.bundled_length();
    Line rows = line_at(operand, window.position / length * strides.rows[0], strides.rows[0]);
    rows.repeat = length;
    return {rows, window.count};
  }
  if (launch_.geometry.order != nullptr) {
    Line picked = line_at(operand, origin, strides.step);
    picked.order = launch_.geometry.order + window.position;
    return {picked, window.count};
  }
  return {line_at(operand, origin + window.position * strides.step,
                  work_.schedule.across() ? strides.rows[0] : strides.step),
          window.count,
          window.lines,
          strides.step,
          window.padded,
          work_.formula.recurs};
}

/// Where a run is to fetch from: `ahead` values on, or the next block if this one is converted all
/// at once.
template <class T>
uintptr_t Sweeper<T>::upcoming(const Block& block, const T* buffer, int ahead) const {
  const Line& line = block.first;
  if (line.data == buffer) return address_of(buffer) + ahead * sizeof(T);
  if (work_.schedule.across() ? !block.holds_whole_rows() : line.step != 1)
    return address_of(buffer);
  return address_of(line.data) + to_next_tile_ * kernels::size_of(line.dtype);
}

/// Whether whole vectors can be read or written where they lie.
template <class T>
bool Sweeper<T>::is_direct(const Operand& operand, const Window& window, DType dtype) const {
  return operand.dtype == dtype && operand.strides.step == 1 && window.count == window.padded &&
         !work_.schedule.across() && launch_.geometry.order == nullptr;
}

template <class T>
const uint8_t* Sweeper<T>::read_keep(const Window& window, Pass pass, int slot,
                                     const MapArgs<T>& map_args) {
  const Operand& mask = launch_.mask;
  const bool across = work_.schedule.across();
  const bool drops = pass != Pass::kFirst && launch_.policy == math::Policy::kSkipRow;
  if (drops && !across && map_args.dropped[slot] != 0) {
    std::memset(buffers_.keep, 0, window.padded);
    return buffers_.keep;
  }
  const auto read = [&](const Block& from, uint8_t* to) {
    if (!work_.target.read_mask(from, to) && launch_.checks_mask)
      tally_.words[kernels::kCulprit] = kernels::Culprit::kWrongMask;
  };
  if (!across && window.count == window.padded && mask.strides.step == 0 && !repeats(mask)) {
    uint8_t keeps = 1;
    if (mask.present()) read({block(mask, window).first, 1}, &keeps);
    if (keeps != 0) return kAllKept.data();
  }
  if (is_direct(mask, window, DType::kBool)) {
    return static_cast<const uint8_t*>(block(mask, window).first.data);
  }
  if (mask.present()) {
    read(block(mask, window), buffers_.keep);
  } else {
    std::memset(buffers_.keep, 1, int64_t{window.lines} * window.padded);
  }
  for (int number = 0; number < window.lines; ++number) {
    uint8_t* keep = buffers_.keep + int64_t{number} * window.padded;
    std::fill(keep + window.count, keep + window.padded, 0);
    for (int row = 0; drops && across && row < window.count; ++row) {
      keep[row] = map_args.dropped[row] == 0 ? keep[row] : 0;
    }
  }
  if (across && window.lines % 2 == 1)
    std::memset(buffers_.keep + int64_t{window.lines} * window.padded, 0, window.padded);
  return buffers_.keep;
}

template <class T>
void Sweeper<T>::read_input(int k, const Window& window, Tile<T>& tile) {
  const Operand& input = launch_.inputs[k];
  T* buffer = buffers_.inputs[k];
  tile.inputs[k] = buffer;
  tile.index_masks[k] = -1;
  // What has nothing to fetch repeats the first input, since a leap could take it anywhere.
  tile.sources[k] = k > 0 ? tile.sources[0] : address_of(buffer);
  if (window.count == 0) return;
  const bool varies = input.strides.step != 0 || repeats(input) ||
                      (work_.schedule.across() && input.strides.rows[0] != 0);
  if (input.present() && varies) {
    const Block source = block(input, window);
    if (is_direct(input, window, kernels::kDTypeOf<T>)) {
      tile.inputs[k] = static_cast<const T*>(source.first.data);
    } else {
      work_.toolkit.read(source, buffer);
      filled_[k].count = 0;
    }
    tile.sources[k] = upcoming(source, tile.inputs[k], ahead_ > 0 ? ahead_ : kTileCapacity);
    return;
  }
  T value = static_cast<T>(input.fill);
  if (input.present()) work_.toolkit.read({block(input, window).first, 1}, &value);
  int count = window.lines * window.padded;
  if (!tile.across) {
    const int run_length = work_.formula.run_steps * work_.toolkit.lanes;
    tile.index_masks[k] = run_length - 1;
    count = std::min(count, run_length);
  }
  const bool same =
      value == filled_[k].value && std::signbit(value) == std::signbit(filled_[k].value);
  if (!same || count > filled_[k].count) {
    work_.toolkit.read({{&value, kernels::kDTypeOf<T>, 0, nullptr}, count}, buffer);
    filled_[k] = {value, count};
  }
}

template <class T>
void Sweeper<T>::report_faults(const Window& window, const Tile<T>& tile, const int64_t* faults) {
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
    const int line = number * window.padded;
    int i = line;
    while (i < line + window.count && (tile.keep[i] == 0 || buffers_.used[i] != 0)) ++i;
    for (int k = 0; i < line + window.count && k < work_.formula.inputs; ++k) {
      T value = *tile.input(k, i);
      if (k == work_.formula.behavior_input) value = math::without_stand_in(value, tile.stand_in);
      if (math::in_domain(work_.formula.domains[k], value)) continue;
      tally_.blame(index_of(number, i - line), k, static_cast<int>(math::fault_of(value)));
    }
  }
}

template class Sweeper<float>;
template class Sweeper<double>;

}  // namespace rlguard::cpu
