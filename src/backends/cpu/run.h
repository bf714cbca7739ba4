// A run: a few dozen vectors of a tile, as a formula sees them.
#pragma once

#include "backends/cpu/recurrence.h"
#include "backends/cpu/target.h"
#include "backends/cpu/vector_pair.h"

namespace rlguard::cpu::RLGUARD_TARGET {

/// 16 blocks of 16 pairs add up with the error of kRunSteps.
inline constexpr int kBlockSteps = kRunSteps / 2;
inline constexpr int kLongRunSteps = kBlockSteps * kBlockSteps / 2;

/// How many values ahead a run fetches. One that adds in blocks fetches at half the pace, in each
/// of two passes.
template <class F>
inline constexpr int kAhead = F::kAddsInBlocks ? kTileCapacity / 2 : 512;

template <class F>
inline constexpr bool kHasGapCheck =
    requires(typename F::Params params) { F::unclamped_range(params); };

/// Whether the fast path can end on a single step, as short rows of odd length need. Scans and
/// token losses seldom have those, and are slow to compile.
template <class F>
inline constexpr bool kTakesOddSteps =
    !math::IsScan<F> && !math::IsTotalReduction<F> && !kHasGapCheck<F>;

/// The fast path takes every position as used, and so needs no screening pass and no masks. It
/// checks the inputs as it first reads them; if one was bad, or beyond the unclamped range, all
/// that it did must be done again.
template <class F, class T, bool kFastPath>
class Run {
 public:
  using Real = T;
  using Lanes = VectorPair<T>;
  using V = VectorPair<T>;
  using Half = RLGUARD_TARGET::Lanes<T>;
  using Mask = MaskPair<T>;
  static constexpr bool kHasGap = kHasGapCheck<F>;
  static constexpr bool kHasChecks = !std::derived_from<F, math::ReadsLogits>;
  /// Logits are masked by the row, and a scan meets the padding first.
  static constexpr bool kFetchesMask = kHasChecks, kLeaps = kHasChecks && !math::IsScan<F>;

  class Position {
   public:
    static constexpr bool kUnclamped = kFastPath && kHasGap;

    /// A `single` one holds the same step twice.
    HWY_INLINE Position(Run& run, int64_t index, V offset, bool single = false)
        : run_(run), index_(index), offset_(offset), single_(single) {}

    HWY_INLINE V operator[](int k) const {
      const T* from = (k < F::kInputs ? run_.inputs_[k] : run_.temps_[k - F::kInputs]) + index_;
      return single_ ? V(Half::load(from)) : run_.load(from);
    }
    HWY_INLINE void store_temp(int k, V x) const {
      run_.store(x, run_.temps_[k - F::kInputs] + index_);
    }
    HWY_INLINE math::Place<V> place() const { return {run_.first_.block, offset_}; }

    HWY_INLINE V if_used(V x) const { return kFastPath ? x : only(used(), x); }
    HWY_INLINE void add_unmasked(V& sum, V x) const {
      sum = sum.first + (single_ ? x.first : x.first + x.second);
    }
    HWY_INLINE void add(V& sum, V x) const { add_unmasked(sum, if_used(x)); }
    HWY_INLINE void lower(V& low, V x) const {
      x = used_or(x, V(math::kInfinity));
      low = min(low.first, min(x.first, x.second));
    }
    HWY_INLINE void raise(V& high, V x) const {
      x = used_or(x, V(-math::kInfinity));
      high = max(high.first, max(x.first, x.second));
    }
    HWY_INLINE void clamped(Mask mask) const { add(run_.counts_.clamped, math::one_if<V>(mask)); }
    HWY_INLINE void saturated(Mask mask) const {
      add(run_.counts_.saturated, math::one_if<V>(mask));
    }

    HWY_INLINE void put(int k, V x) const {
      if (F::kOutputs > 1 && run_.outputs_[k] == nullptr) return;
      // The fast path's poison is 0, but the sum turns -0 into 0 as in any other run.
      const V value = kFastPath ? x + run_.poison_ : select(used(), x + run_.poison_, status());
      T* to = run_.outputs_[k] + index_;
      if (!run_.streams_[k]) return run_.store(value, to);
      value.first.stream(to);
      value.second.stream(to + kLanes<T>);
    }

   private:
    friend Run;

    HWY_INLINE V status() const { return run_.load(run_.status_ + index_); }
    HWY_INLINE Mask used() const { return status() > V(0); }
    HWY_INLINE V used_or(V x, V otherwise) const {
      return kFastPath ? x : select(used(), x, otherwise);
    }

    Run& run_;
    int64_t index_;
    V offset_;
    bool single_;
  };

  /// The steps from `first_step` on, of the strip that starts at element `origin` of
  /// the tile. Their number is even, but for kTakesOddSteps. Across rows, a run is the whole strip.
  HWY_INLINE Run(const typename F::Params& params, const Tile<T>& tile, int origin, int first_step,
                 int steps, V poison, V bad_fill)
      : tile_(tile),
        status_(tile.status),
        origin_(origin),
        steps_(steps),
        across_(tile.across),
        leap_(tile.leap),
        mask_size_(tile.mask_size),
        source_size_(tile.source_size),
        sink_size_(tile.sink_size),
        pitch_(tile.pitch),
        end_(steps * pitch_),
        advance_(tile.across ? 2 : 2 * kLanes<T>),
        poison_(poison),
        stand_in_(tile.stand_in),
        counts_{V(kFastPath ? steps : 0), V(kFastPath ? steps : 0), V(0), V(0)} {
    const int begin = origin + first_step * tile.pitch;
    // Across rows, each strip fetches its share of two steps.
    const int64_t fetched = tile.across ? 2 * begin : begin;
    keep_ = tile.keep + begin;
    turn_ = tile.turn - begin;
    mask_source_ = tile.mask_source + begin * mask_size_;
    math::repeat<F::kInputs>([&](int k) HWY_ATTR {
      inputs_[k] = tile.input(k, begin);
      sources_[k] = tile.sources[k] + fetched * source_size_;
    });
    math::repeat<F::kInputs + 1>(
        [&](int k) HWY_ATTR { fetching_passes_[k] = F::fetching_pass(params, k); });
    math::repeat<F::kTemps>([&](int k) HWY_ATTR { temps_[k] = tile.temps[k]; });
    math::repeat<F::kOutputs>([&](int k) HWY_ATTR {
      outputs_[k] =
          F::kOutputs > 1 && tile.outputs[k] == nullptr ? nullptr : tile.outputs[k] + begin;
      sinks_[k] = tile.sinks[k] + fetched * sink_size_;
      streams_[k] = tile.streams[k];
      fetches_sinks_ = fetches_sinks_ || (tile.maps && outputs_[k] != nullptr && !streams_[k]);
    });
    // Tiles are aligned, so none straddles two blocks.
    constexpr int64_t kBlock = math::Place<V>::kBlock;
    const int64_t block = tile.first_position / kBlock;
    const Half start(static_cast<double>(tile.first_position % kBlock));
    const Half offset =
        start + (tile.across ? Half(0) : Half::iota() + Half(first_step * kLanes<T>));
    first_ = {V(static_cast<double>(block)), {offset, offset + advance_.first * Half(0.5)}};
    for (int64_t i = 0; kFetchesMask && !across_ && i < end_; i += kCacheLine)
      fetch_far(address_of(keep_) + i + kMaskAhead);
    if constexpr (!kFastPath) screen(bad_fill);
  }

  template <class Body>
  HWY_INLINE void each(Body body) {
    checked(body, [&](auto step) RLGUARD_ALWAYS HWY_ATTR { walk(step); });
  }

  template <class Body, class Close>
    requires(!F::kAddsInBlocks)
  HWY_INLINE void each_in_blocks(Body body, Close close) {
    each(body);
    close();
  }

  template <class Body, class Close>
    requires F::kAddsInBlocks
  HWY_INLINE void each_in_blocks(Body body, Close close) {
    checked(body, [&](auto step) RLGUARD_ALWAYS HWY_ATTR {
      V offset = first_.offset;
      for (int64_t i = 0; i < end_; i += kBlockSteps * pitch_) {
        const int64_t end = std::min(i + kBlockSteps * pitch_, end_);
        constexpr bool kHalfPace = kFastPath && !math::IsLogitReduction<F>;
        if (kHalfPace && passes_ < 2) fetch_half(i, end);
        walk<!kHalfPace>(step, i, end, offset);
        close();
      }
      ++passes_;
    });
  }

  HWY_INLINE bool reaches(V position) const {
    const V distance = position - first_.position();
    const V span = advance_ * V(static_cast<double>(steps_) / 2);
    return any(distance >= V(0) && distance < span);
  }

  /// The fast path gives up instead, so that the code of rare work exists once.
  template <class Body>
  HWY_INLINE void each_rarely(Body body) {
    if constexpr (kFastPath) {
      clean_ = false;
    } else {
      // The body may not be inlined, and would then keep this whole run out of registers.
      Run copy = *this;
      copy.walk(body);
      counts_ = copy.counts_;
    }
  }

  template <class Step>
  HWY_INLINE void recur(int k, V last, Step step) {
    Half x = take_carry(k, last);
    const auto solve = [&](bool across) RLGUARD_ALWAYS HWY_ATTR {
      for (int64_t i = end_ - 2 * pitch_; i >= 0; i -= 2 * pitch_) {
        const Position at(*this, i, V(0));
        prefetch(end_ - 2 * pitch_ - i);
        const math::Affine<V> map = step(at);
        const V offset = kFastPath ? map.offset : select(at.used(), map.offset, at.status());
        const V gain = at.used_or(map.gain, V(1));
        const Half second = step_back<T>({offset.second, gain.second}, x, across);
        at.store_temp(k, {step_back<T>({offset.first, gain.first}, x, across), second});
      }
    };
    // In a loop of its own, the powers of a constant gain are taken once.
    if constexpr (kFastPath) {
      across_ ? solve(true) : solve(false);
    } else {
      solve(across_);
    }
    ++passes_;
    hand_on(k, x);
  }

  template <class Value>
  HWY_INLINE void look_ahead(int k, V last, Value value) {
    T* own = tile_.temps[k - F::kInputs];
    each([&](const Position& at) RLGUARD_ALWAYS HWY_ATTR { store(value(at), own + at.index_); });
    if constexpr (kFastPath) {
      // A propagated NaN has to reach every earlier position.
      if (any(math::is_nan(take_carry(k, last)))) clean_ = false;
      hand_on(k, across_ ? Half::load(own) : Half::broadcast(*own));
    } else {
      recur(k, last, [&](const Position& at) RLGUARD_ALWAYS HWY_ATTR {
        return math::Affine<V>{at[k], V(0)};
      });
    }
  }

  /// Whether what the fast path did can stand.
  HWY_INLINE bool was_clean(const typename F::Params& params) {
    if (!checked_ && kHasGap) return false;
    if (!checked_ && kHasChecks) each([](const Position& /*at*/) HWY_ATTR {});
    if constexpr (kHasGap) {
      const Half usual(math::min(F::unclamped_range(params), math::kLargest<T>));
      if (any(!(widest_gap_ <= usual))) return false;
    }
    return clean_;
  }

  HWY_INLINE V used() const { return counts_.used; }
  HWY_INLINE const math::Counts<V>& counts() const { return counts_; }

 private:
  /// Gives x just past this run, and stores it there in temporary `k`.
  HWY_INLINE Half take_carry(int k, V last) {
    const Half x = tile_.begun ? Half::load(tile_.carries[carries_] + origin_) : last.first;
    x.store((temps_[k - F::kInputs] = tile_.temps[k - F::kInputs]) + end_);
    return x;
  }

  /// Leaves x for the run before, and makes temporary `k` read one position later.
  HWY_INLINE void hand_on(int k, Half x) {
    x.store(tile_.new_carries[carries_++] + origin_);
    temps_[k - F::kInputs] += across_ ? pitch_ : 1;
  }

  /// How far inside its domain an input lies, if being finite is not enough.
  HWY_INLINE static Half margin(int k, Half x) {
    return F::domain(k) == math::Domain::kNegative ? -x : x;
  }

  static constexpr bool has_edge(int k) {
    return k == F::kBehaviorInput || (!kHasGap && F::domain(k) > math::Domain::kFinite);
  }

  /// Calls `pass(body)`, with the fast path's checks if it is the first.
  template <class Body, class Pass>
  HWY_INLINE void checked(Body body, Pass pass) {
    if constexpr (kFastPath && kHasChecks) {
      if (!std::exchange(checked_, true)) return check_while(body, pass);
    }
    pass(body);
  }

  /// The checks cost an instruction or two for each input, and leave doubtful runs to the full
  /// path.
  template <class Body, class Pass>
  HWY_INLINE void check_while(Body body, Pass pass) {
    V probe(0);  // That it can overflow only costs time.
    auto least =
        math::from_fields<math::Array<Half, F::kInputs>>([](int) HWY_ATTR { return Half(1); });
    pass([&](const Position& at) RLGUARD_ALWAYS HWY_ATTR {
      V sum(-0.0);  // The compiler drops an addition to this zero.
      math::repeat<F::kInputs>([&](int k) RLGUARD_ALWAYS HWY_ATTR {
        if (F::domain(k) != math::Domain::kUnchecked) sum = sum + at[k];
        if (!has_edge(k)) return;
        least[k] = min(least[k], margin(k, F::domain(k) == math::Domain::kNegative
                                               ? max(at[k].first, at[k].second)
                                               : min(at[k].first, at[k].second)));
      });
      if constexpr (kHasGap) {
        const V gap = at[0] - at[1];
        widest_gap_ = raised_magnitude(raised_magnitude(widest_gap_, gap.first), gap.second);
      } else {
        at.add_unmasked(probe, sum);
      }
      body(at);
    });
    auto doubtful = !math::is_finite(probe.first);
    math::repeat<F::kInputs>([&](int k) RLGUARD_ALWAYS HWY_ATTR {
      if (!has_edge(k)) return;
      doubtful = doubtful ||
                 (k == F::kBehaviorInput ? least[k] < stand_in_.first + Half(16)
                                         : !math::in_domain(F::domain(k), margin(k, least[k])));
    });
    clean_ = clean_ && !any(doubtful);
  }

  template <class Body>
  HWY_INLINE void walk(Body body) {
    V offset = first_.offset;
    walk(body, 0, end_, offset);
    ++passes_;
  }

  template <bool kFetches = true, class Body>
  HWY_INLINE void walk(Body body, int64_t begin, int64_t end, V& offset) {
    constexpr bool kMayBeOdd = kFastPath && kTakesOddSteps<F>;
    int64_t i = begin;
    const int64_t last = end - (kMayBeOdd ? pitch_ : 0);
    // GCC otherwise gives the registers to values that only live through the loop.
    for (; __builtin_expect_with_probability(i < last, true, 0.97); i += 2 * pitch_) {
      const Position at(*this, i, offset);
      if (kFetches) prefetch(i);
      body(at);
      offset = offset + advance_;
    }
    if constexpr (kMayBeOdd) {
      const Position odd(*this, i, V(offset.first), true);
      if (i < end) body(odd);
    }
  }

  HWY_INLINE V load(const T* from) const { return {Half::load(from), Half::load(from + pitch_)}; }

  HWY_INLINE void store(V x, T* to) const {
    x.first.store(to);
    x.second.store(to + pitch_);
  }

  /// Finds and counts the used positions; the others' status is 0, or `bad_fill` if they are bad.
  HWY_INLINE void screen(V bad_fill) {
    for (int64_t i = 0; i < end_; i += 2 * pitch_) {
      const Position at(*this, i, V(0));
      if (!math::IsLogitReduction<F>) prefetch(i);
      const Mask keep{load_keep<T>(keep_ + i), load_keep<T>(keep_ + i + pitch_)};
      const Mask good = math::fault_probe<F, V>(at, stand_in_) == V(0);
      const V kept = math::one_if<V>(keep);
      at.add_unmasked(counts_.kept, kept);
      at.add_unmasked(counts_.used, only(good, kept));
      store(select(good, kept, only(keep, bad_fill)), status_ + i);
    }
    if (!math::IsLogitReduction<F>) ++passes_;
  }

  /// The hardware does not fetch while a pass works in the cache. The first pass fetches what is to
  /// be written, and the formula says which ones fetch the inputs.
  HWY_INLINE void prefetch(int64_t i) const {
    // Only what a short run fetches is needed soon enough for the first-level cache.
    constexpr int kLocality =
        math::IsLogitReduction<F> || math::IsScan<F> ? kSecondLevel : kFirstLevel;
    math::repeat<F::kOutputs>([&](int k) RLGUARD_ALWAYS HWY_ATTR {
      if (passes_ == 0 && fetches_sinks_) fetch_step<kLocality>(sinks_[k], sink_size_, i);
    });
    math::repeat<F::kInputs>([&](int k) RLGUARD_ALWAYS HWY_ATTR {
      if (passes_ == fetching_passes_[k]) fetch_step<kLocality>(sources_[k], source_size_, i);
    });
    if (passes_ == fetching_passes_[F::kInputs]) fetch_mask(i);
  }

  /// For a block of one of two passes, which share the fetching.
  HWY_INLINE void fetch_half(int64_t begin, int64_t end) const {
    for (int64_t i = (passes_ * end_ + begin) / 2; i < (passes_ * end_ + end) / 2;
         i += 2 * pitch_) {
      math::repeat<F::kInputs>([&](int k) RLGUARD_ALWAYS HWY_ATTR {
        fetch_step<kSecondLevel>(sources_[k], source_size_, i);
      });
      fetch_mask(i);
    }
  }

  HWY_INLINE void fetch_mask(int64_t i) const {
    for (int64_t byte = 0; kFetchesMask && byte < 2 * kLanes<T> * mask_size_; byte += kCacheLine)
      fetch_far(mask_source_ + i * mask_size_ + byte);
  }

  template <int kLocality>
  HWY_INLINE void fetch_step(uintptr_t first, int64_t size, int64_t i) const {
    const uintptr_t address = first + (i + (kLeaps && i >= turn_ ? leap_ : 0)) * size;
    fetch<kLocality>(address);
    if (sizeof(Half) == kCacheLine && !F::kWidens) fetch<kLocality>(address + kCacheLine);
  }

  std::array<uintptr_t, F::kInputs> sources_;
  std::array<uintptr_t, F::kOutputs> sinks_;
  const T* inputs_[F::kInputs];
  T* temps_[F::kTemps + 1];
  T* outputs_[F::kOutputs + 1];
  const Tile<T>& tile_;
  T* status_;
  const uint8_t* keep_;
  int fetching_passes_[F::kInputs + 1];
  int origin_, steps_;
  bool across_, streams_[F::kOutputs + 1];
  int64_t turn_, leap_;
  uintptr_t mask_source_;
  int64_t mask_size_, source_size_, sink_size_;
  int64_t pitch_, end_;
  V advance_, poison_, stand_in_;
  math::Place<V> first_;
  math::Counts<V> counts_;
  Half widest_gap_{0.0};
  int passes_ = 0, carries_ = 0;
  bool fetches_sinks_ = false, checked_ = false;
  bool clean_ = true;
};

}  // namespace rlguard::cpu::RLGUARD_TARGET
