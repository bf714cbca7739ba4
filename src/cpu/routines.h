// The vectorised steps of a formula, which the driver calls through `Routines`.
#pragma once

#include "cpu/run.h"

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
  using V = Lanes<T>;
  using RowRecord = math::RowRecord<F, Wide>;
  using PoolRecord = math::PoolRecord<F, Wide>;
  using RowInputs = math::Array<Wide, F::kRowInputs>;

  HWY_INLINE static const typename F::Params& params_of(const Launch& launch) {
    return *static_cast<const typename F::Params*>(launch.params);
  }

  HWY_INLINE static RowInputs row_inputs(Panel<T>& panel, int slot) {
    return load_record<RowInputs>({&panel.inputs[0][0], kSlotStride}, slot);
  }

  HWY_INLINE static void store_plan(const math::PlanOf<F, Wide>& plan, Wide poison,
                                    Orders<T>& orders, int slot) {
    math::for_fields(plan, [&](int i, Wide x) HWY_ATTR { store_wide(x, orders.plan[i] + slot); });
    store_wide(poison, orders.poison + slot);
  }

  HWY_FLATTEN static kernels::Passes passes(const Launch& launch) {
    return kernels::Passes::of<F>(launch);
  }

  HWY_FLATTEN static void prepare(const Launch& launch, Panel<T>& panel, int rows) {
    for (int slot = 0; slot < rows; slot += kWide) {
      const auto plan = math::prepare_row<F, T>(params_of(launch), row_inputs(panel, slot));
      store_plan(plan, Wide(0), panel.orders, slot);
    }
  }

  HWY_FLATTEN static void visit(const Launch& launch, Tile<T>& tile, Columns records,
                                const Orders<T>& orders) {
    const typename F::Params params = params_of(launch);
    const V bad_fill(launch.policy == math::Policy::kPropagate ? math::kNan : 0);
    V flaws(0), saturated(0);
    for (int strip = 0; strip < tile.strips; ++strip) {
      const int origin = strip * kLanes<T>;
      const auto order = [&](const T* column) HWY_ATTR {
        return tile.across ? V::load(column + origin) : V::broadcast(column[tile.slot]);
      };
      const auto plan = math::from_fields<math::PlanOf<F, V>>(
          [&](int i) HWY_ATTR { return order(orders.plan[i]); });

      for (int step = 0; step < tile.steps; step += kRunSteps) {
        Run<F, T> run(tile, origin, step, order(orders.poison));
        run.screen(bad_fill);
        auto record = math::zeroed<V, math::RowRecord<F, V>>();
        if constexpr (math::kScans<F>) {
          if (tile.records && any(run.used() > V(0))) record.state = F::scan(params, plan, run);
        }
        if constexpr (F::kOutputs > 0) {
          if (tile.maps) F::map(params, plan, run);
        }
        record.counts = run.counts();
        flaws = flaws + (record.counts.kept - record.counts.used);
        saturated = saturated + record.counts.saturated;
        if (!tile.records) continue;
        T fields[kMaxRecordFields][kLanes<T>];
        math::for_fields(record, [&](int i, V x) HWY_ATTR { x.store(fields[i]); });
        absorb<RowRecord, T>(fields, tile.fresh && step == 0, records,
                             tile.across ? origin : tile.slot * kLanes<T>);
      }
    }
    tile.flawed = any(flaws > V(0));
    tile.saturated = saturated.sum();
  }

  HWY_FLATTEN static Settled admit(const Launch& launch, Panel<T>& panel, int rows) {
    Totals totals;
    for (int slot = 0; slot < rows; slot += kWide) {
      auto record = load_record<RowRecord>(panel.columns(), slot);
      const Wide used = record.counts.used;
      record.counts = math::admit(launch.policy, record.counts, used < record.counts.kept);
      const Wide dropped = math::one_if<Wide>(record.counts.used < used);
      store_wide(dropped, panel.orders.dropped + slot);
      store_wide(dropped, panel.orders.remap + slot);
      record.counts.used.store(panel.used + slot);
      totals.add(Wide::iota() < Wide(rows - slot), record.counts, Wide(0), dropped);
      if constexpr (math::kHasTotal<F>) {
        store_record(math::pool_row<F, T>(params_of(launch), record), panel.columns(), slot);
      } else {
        store_record(record.counts, panel.columns(), slot);
      }
    }
    return totals.sums();
  }

  HWY_FLATTEN static Settled finish(const Launch& launch, Panel<T>& panel, int rows) {
    Totals totals;
    for (int slot = 0; slot < rows; slot += kWide) {
      const auto record = load_record<PoolRecord>(panel.columns(), slot);
      const auto verdict =
          math::conclude<F, T>(params_of(launch), launch.policy, record,
                               record.counts.used < record.counts.kept, row_inputs(panel, slot));
      const math::Counts<Wide> counts = math::reported(record.counts, verdict.row);
      const Wide remap = load_wide(panel.orders.dropped + slot) + verdict.row.remap;
      store_plan(verdict.plan, verdict.poison, panel.orders, slot);
      store_wide(remap, panel.orders.remap + slot);
      store_record(verdict.row.out, {&panel.outputs[0][0], kSlotStride}, slot);
      store_record(verdict.row.fault, {&panel.faults[0][0], kSlotStride}, slot);
      counts.used.store(panel.used + slot);
      totals.add(Wide::iota() < Wide(rows - slot), counts, verdict.row.fault.kind, remap);
    }
    return totals.sums();
  }
};

template <class T>
void diagnose(const Tile<T>& tile, const Routines<T>& formula, int64_t* faults) {
  using V = Lanes<T>;
  math::Array<V, math::kFaultKinds> counts{V(0), V(0), V(0), V(0)};
  for (int step = 0; step < tile.steps; ++step) {
    for (int strip = 0; strip < tile.strips; ++strip) {
      const int i = step * tile.pitch + strip * kLanes<T>;
      const LaneMask<T> bad = load_keep<T>(tile.keep + i) && !(V::load(tile.status + i) > V(0));
      V value(0), argument(0), fault(0);
      if (any(bad)) {
        for (int k = formula.inputs - 1; k >= 0; --k) {
          const V x = V::load(tile.inputs[k] + i);
          const LaneMask<T> good = math::in_domain(formula.domains[k], x);
          value = select(good, value, x);
          argument = select(good, argument, V(k));
        }
        fault = only(bad, math::fault_of(value));
        math::repeat<math::kFaultKinds>(
            [&](int k) HWY_ATTR { counts[k] = counts[k] + math::one_if<V>(fault == V(k + 1)); });
      }
      only(bad, argument * V(kernels::Culprit::kPerArgument) + fault).store(tile.status + i);
    }
  }
  for (int k = 0; k < math::kFaultKinds; ++k) faults[k] += static_cast<int64_t>(counts[k].sum());
}

}  // namespace rlguard::cpu::RLGUARD_TARGET
