// The vectorised steps of a formula, which the driver calls through `Routines`.
#pragma once

#include "backends/cpu/run.h"

namespace rlguard::cpu::RLGUARD_TARGET {

inline constexpr int kWide = kLanes<double>;

template <class S>
HWY_INLINE S load_record(Columns columns, int64_t slot) {
  return math::from_fields<S>([&](int i) HWY_ATTR { return Wide::load(columns[i] + slot); });
}

template <class S>
HWY_INLINE void store_record(const S& record, Columns columns, int64_t slot) {
  math::for_fields(record, [&](int i, Wide x) HWY_ATTR { x.store(columns[i] + slot); });
}

template <class S>
HWY_FLATTEN void halve(Columns columns, int64_t pairs) {
  for (int64_t slot = 0; slot < pairs; slot += kWide) {
    math::Array<Wide, math::kFieldsOf<S, Wide>> odd{};
    const S even = math::from_fields<S>([&](int i) HWY_ATTR {
      Wide lanes;
      load_pairs(columns[i] + 2 * slot, lanes, odd[i]);
      return lanes;
    });
    const S other = math::from_fields<S>([&](int i) HWY_ATTR { return odd[i]; });
    store_record(merge(even, other), columns, slot);
  }
}

/// Merges one vector of records, given field by field in T, into the wide ones from `slot` on.
template <class S, class T>
HWY_NOINLINE HWY_FLATTEN void absorb(const T (*fields)[kLanes<T>], bool fresh, Columns columns,
                                     int slot) {
  for (int part = 0; part < kLanes<T>; part += kWide) {
    S record = math::from_fields<S>([&](int i) HWY_ATTR { return load_wide(fields[i] + part); });
    if (!fresh) record = merge(load_record<S>(columns, slot + part), record);
    store_record(record, columns, slot + part);
  }
}

/// A shorter start of a run is not worth a record of its own.
inline constexpr int kFewestFastSteps = 8;

/// All the steps, or the whole pairs that come before the first masked position.
template <class T>
HWY_INLINE int kept_steps(const Tile<T>& tile, int origin, int first_step, int steps) {
  const int begin = origin + first_step * tile.pitch;
  const uint8_t* keep = tile.keep + begin;
  if (begin + (steps - 1) * tile.pitch + kLanes<T> <= tile.first_hole) return steps;
  if (tile.pitch == kLanes<T>) {
    const int hole =
        tile.first_hole >= begin ? tile.first_hole - begin : first_hole(keep, steps * kLanes<T>);
    return hole / kLanes<T> < steps ? hole / kLanes<T> & -2 : steps;
  }
  int step = 0;
  while (step < steps && !any(!load_keep<T>(keep + step * tile.pitch))) ++step;
  return step < steps ? step & -2 : steps;
}

/// And before the first bad input.
template <class F, class T>
HWY_INLINE int good_steps(const Tile<T>& tile, int origin, int first_step, int steps) {
  for (int step = 0; step < steps; ++step) {
    const auto inputs = math::from_fields<math::Array<Lanes<T>, F::kInputs>>([&](int k) HWY_ATTR {
      return Lanes<T>::load(tile.input(k, origin + (first_step + step) * tile.pitch));
    });
    if (any(math::is_nan(math::fault_probe<F, Lanes<T>>(inputs, Lanes<T>(tile.stand_in)))))
      return step & -2;
  }
  return steps;
}

/// Adds up what settled rows report.
class Totals {
 public:
  HWY_INLINE Totals()
      : counts_{Wide(0), Wide(0), Wide(0), Wide(0)}, live_(0), faults_(0), remaps_(0) {}

  HWY_INLINE void add(LaneMask<double> real, const math::Counts<Wide>& counts, Wide fault,
                      Wide remap) {
    const auto add_to = [&](Wide& sum, Wide x) HWY_ATTR { sum = sum + only(real, x); };
    add_to(counts_.kept, counts.kept);
    add_to(counts_.used, counts.used);
    add_to(counts_.clamped, counts.clamped);
    add_to(counts_.saturated, counts.saturated);
    add_to(live_, math::one_if<Wide>(counts.used > Wide(0)));
    add_to(faults_, fault);
    add_to(remaps_, remap);
  }

  HWY_INLINE Settled sums() const {
    return {
        {counts_.kept.sum(), counts_.used.sum(), counts_.clamped.sum(), counts_.saturated.sum()},
        live_.sum(),
        faults_.sum() > 0,
        remaps_.sum() > 0};
  }

 private:
  math::Counts<Wide> counts_;
  Wide live_, faults_, remaps_;
};

template <class F, class T>
struct Steps {
  using V = VectorPair<T>;
  using RowRecord = math::RowRecord<F, Wide>;
  using PoolRecord = math::PoolRecord<F, Wide>;
  using RowInputs = math::Array<Wide, F::kRowInputs>;

  HWY_INLINE static const typename F::Params& params_of(const Launch& launch) {
    return *static_cast<const typename F::Params*>(launch.params);
  }

  HWY_INLINE static RowInputs row_inputs(Panel<T>& panel, int slot) {
    return load_record<RowInputs>(panel.inputs, slot);
  }

  HWY_INLINE static void store_plan(const math::PlanOf<F, Wide>& plan, Wide poison,
                                    MapArgs<T>& map_args, int slot) {
    math::for_fields(plan, [&](int i, Wide x) HWY_ATTR { store_wide(x, map_args.plan[i] + slot); });
    store_wide(poison, map_args.poison + slot);
  }

  HWY_FLATTEN static kernels::Passes passes(const Launch& launch) {
    return kernels::Passes::of<F>(launch);
  }

  HWY_FLATTEN static void prepare(const Launch& launch, Panel<T>& panel, int rows) {
    for (int slot = 0; slot < rows; slot += kWide) {
      const auto plan = math::prepare_row<F, T>(params_of(launch), row_inputs(panel, slot));
      store_plan(plan, Wide(0), panel.map_args, slot);
    }
  }

  /// False if the fast path was wrong.
  template <bool kFastPath>
  HWY_NOINLINE HWY_FLATTEN static bool attempt(const Launch& launch, Tile<T>& tile,
                                               const MapArgs<T>& map_args, int origin,
                                               int first_step, int steps, T (*fields)[kLanes<T>]) {
    const auto order = [&](const T* column) HWY_ATTR {
      return V(tile.across ? Lanes<T>::load(column + origin)
                           : Lanes<T>::broadcast(column[tile.slot]));
    };
    const V poison = order(map_args.poison);
    if (kFastPath && any(math::is_nan(poison))) return false;
    const auto plan = math::from_fields<math::PlanOf<F, V>>(
        [&](int i) HWY_ATTR { return order(map_args.plan[i]); });
    const typename F::Params params = params_of(launch);

    Run<F, T, kFastPath> run(params, tile, origin, first_step, steps, poison,
                             V(math::bad_fill<F>(launch.policy)));
    auto record = math::zeroed<V, math::RowRecord<F, V>>();
    if constexpr (math::kReduces<F>) {
      if (tile.records && any(run.used() > V(0))) record.state = F::reduce(params, plan, run);
    }
    if constexpr (F::kOutputs > 0) {
      if (tile.maps) F::map(params, plan, run);
    }
    if constexpr (kFastPath) {
      if (!run.was_clean(params)) return false;
    }
    record.counts = run.counts();
    tile.saw_bad = !kFastPath && any(record.counts.used < record.counts.kept);
    tile.flawed = tile.flawed || tile.saw_bad;
    if (!tile.records && any(record.counts.saturated > V(0)))
      tile.saturated += record.counts.saturated.first.sum();
    math::for_fields(record, [&](int i, V x) HWY_ATTR { x.first.store(fields[i]); });
    return true;
  }

  /// Takes the fast path up to the first unused position, and gives how many steps are done. It
  /// makes no difference whether that position is masked or bad, so that both round alike.
  HWY_INLINE static int try_fast_path(const Launch& launch, Tile<T>& tile,
                                      const MapArgs<T>& map_args, int origin, int first_step,
                                      int steps, T (*fields)[kLanes<T>]) {
    // Across rows, a split would let one row change how its neighbours round. A scan would need the
    // rest first.
    const int fewest = tile.across || math::IsScan<F>
                           ? steps
                           : std::min(kFewestFastSteps, tile.untrimmed_steps - first_step);
    steps = kept_steps(tile, origin, first_step, steps);
    if (steps < fewest) return 0;
    if (!tile.saw_bad && attempt<true>(launch, tile, map_args, origin, first_step, steps, fields))
      return steps;
    const int good = good_steps<F>(tile, origin, first_step, steps);
    if (good < fewest || (good == steps && !tile.saw_bad)) return 0;
    return attempt<true>(launch, tile, map_args, origin, first_step, good, fields) ? good : 0;
  }

  /// Only the usual type on a recent CPU is worth a second copy of the formula.
  static constexpr bool kHasFastPath =
      std::is_same_v<T, std::conditional_t<F::kWidens, double, float>> &&
      (!HWY_ARCH_X86 || sizeof(Lanes<T>) >= 32);

  /// Rare work adds up without blocks, so the masked path takes a long run in pieces.
  static constexpr int kMaskedSteps = math::IsLogitReduction<F> ? kLongRunSteps : kRunSteps;
  /// A map of logits adds nothing up, and seldom has a constant input to fill a long buffer with.
  static constexpr int kFastSteps = F::kAddsInBlocks ? kLongRunSteps
                                    : math::IsMap<F> && std::derived_from<F, math::ReadsLogits>
                                        ? kTileCapacity / kMaxLanes
                                        : kRunSteps;

  HWY_INLINE static void take_run(const Launch& launch, Tile<T>& tile, Columns records,
                                  const MapArgs<T>& map_args, int origin, int first, int end) {
    T fields[kMaxRecordFields][kLanes<T>];
    int step = first;
    const auto record = [&](int steps) HWY_ATTR {
      if (tile.records) {
        absorb<RowRecord, T>(fields, !tile.begun && step == first, records,
                             tile.across ? origin : tile.slot * kLanes<T>);
      }
      step += steps;
    };
    for (int most = kFastSteps; step < end; most = kMaskedSteps) {
      const int stop = std::min(end, step + most);
      if constexpr (kHasFastPath) {
        const int odd = kTakesOddSteps<F> && tile.odd ? 1 : 0;
        const int done =
            try_fast_path(launch, tile, map_args, origin, step, stop - step - odd, fields);
        if (done > 0) record(done + odd);
      }
      if (step == stop) continue;
      const int steps = std::min(stop - step, kMaskedSteps);
      attempt<false>(launch, tile, map_args, origin, step, steps, fields);
      record(steps);
    }
  }

  static void visit(const Launch& launch, Tile<T>& tile, Columns records,
                    const MapArgs<T>& map_args) {
    const bool backward = math::IsScan<F> && tile.maps;
    tile.flawed = false;
    tile.saturated = 0;
    for (int done = 0; done < tile.steps; done += kFastSteps) {
      const int step = backward ? (tile.steps - 1) / kFastSteps * kFastSteps - done : done;
      for (int origin = 0; origin < tile.strips * kLanes<T>; origin += kLanes<T>)
        take_run(launch, tile, records, map_args, origin, step,
                 std::min(step + kFastSteps, tile.steps));
      tile.begun = true;
      if constexpr (math::IsScan<F>) std::swap(tile.carries, tile.new_carries);
    }
  }

  HWY_FLATTEN static Settled admit(const Launch& launch, Panel<T>& panel, int rows) {
    Totals totals;
    for (int slot = 0; slot < rows; slot += kWide) {
      auto record = load_record<RowRecord>(panel.records, slot);
      const Wide used = record.counts.used;
      record.counts = math::admit(launch.policy, record.counts, used < record.counts.kept);
      const Wide dropped = math::one_if<Wide>(record.counts.used < used);
      store_wide(dropped, panel.map_args.dropped + slot);
      store_wide(dropped, panel.map_args.remap + slot);
      record.counts.kept.store(panel.kept + slot);
      record.counts.used.store(panel.used + slot);
      totals.add(Wide::iota() < Wide(rows - slot), record.counts, Wide(0), dropped);
      if constexpr (math::kPlansRows<F>) {
        const auto plan = math::plan_pooled_row<F, T>(params_of(launch), record);
        const Wide poison = math::poison_of<Wide>(launch.policy, used < record.counts.kept);
        store_plan(plan, poison, panel.map_args, slot);
        store_record(math::saved_plan<F>(plan, poison), panel.outputs, slot);
      }
      if constexpr (math::IsTotalReduction<F>) {
        store_record(math::pool_row<F, T>(params_of(launch), record), panel.records, slot);
      } else {
        store_record(record.counts, panel.records, slot);
      }
    }
    return totals.sums();
  }

  HWY_FLATTEN static Settled finish(const Launch& launch, Panel<T>& panel, int rows) {
    Totals totals;
    for (int slot = 0; slot < rows; slot += kWide) {
      const auto record = load_record<PoolRecord>(panel.records, slot);
      const auto result =
          math::conclude<F, T>(params_of(launch), launch.policy, record,
                               record.counts.used < record.counts.kept, row_inputs(panel, slot));
      const math::Counts<Wide> counts = math::reported(record.counts, result.row);
      const Wide remap = load_wide(panel.map_args.dropped + slot) + result.row.remap;
      store_plan(result.plan, result.poison, panel.map_args, slot);
      store_wide(remap, panel.map_args.remap + slot);
      store_record(result.row.out, panel.outputs, slot);
      store_record(result.row.fault, panel.faults, slot);
      counts.used.store(panel.used + slot);
      totals.add(Wide::iota() < Wide(rows - slot), counts, result.row.fault.kind, remap);
    }
    return totals.sums();
  }
};

}  // namespace rlguard::cpu::RLGUARD_TARGET
