// The order of work on the CPU: reduce rows, merge their parts, finish them or the pool, map.
#include "backends/cpu/driver.h"

#include <memory>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "backends/cpu/sharing.h"
#include "backends/cpu/sweeper.h"

namespace rlguard::cpu {
namespace {

using kernels::Operand;
using kernels::Tally;

template <class T>
struct Workspace {
  TileBuffers<T> buffers;
  alignas(64) Panel<T> panel;

  /// Kept for each thread: it is too large for a stack, and too slow to allocate for small calls.
  static Workspace& mine() {
    thread_local const auto workspace = std::make_unique<Workspace>();
    return *workspace;
  }
};

/// Records that outlive a panel.
class RecordTable {
 public:
  RecordTable(int fields, int64_t count)
      : stride_(count + 2 * int64_t{kMaxLanes}), values_(fields * stride_) {}

  Columns columns() { return {values_.data(), stride_}; }

 private:
  int64_t stride_;
  std::vector<double> values_;
};

void copy_record(int fields, Columns from, int64_t from_slot, Columns to, int64_t to_slot) {
  for (int field = 0; field < fields; ++field) to[field][to_slot] = from[field][from_slot];
}

/// Merges each of `groups` runs of `size` records pairwise, into slots 0 to groups - 1.
/// With more than one group, `size` is a power of two.
void fold(void (*halve)(Columns, int64_t), Columns records, int64_t groups, int64_t size) {
  for (; size > 1; size = divide_up(size, 2)) {
    for (int field = 0; size % 2 == 1 && field < math::kCountFields; ++field)
      records[field][size] = 0;
    halve(records, groups * divide_up(size, 2));
  }
}

/// One thread's share of a launch.
template <class T>
class Worker {
 public:
  Worker(const Work<T>& work, Tally& tally)
      : work_(work),
        launch_(work.launch),
        formula_(work.formula),
        tally_(tally),
        panel_(Workspace<T>::mine().panel),
        sweeper_(work, Workspace<T>::mine().buffers, tally) {}

  Panel<T>& panel() { return panel_; }

  /// Leaves the record of each row's chunk in the row's slot.
  void reduce(const Rows& rows, int64_t chunk) {
    read_row_inputs(rows);
    formula_.prepare(launch_, panel_, rows.count);
    const int per_row = work_.schedule.across() ? 1 : work_.toolkit.lanes;
    for (int field = 0; work_.passes.settles && field < math::kCountFields; ++field) {
      std::fill_n(panel_.records[field], rows.count * per_row, 0.0);
    }
    sweeper_.sweep(Pass::kFirst, rows, chunk, panel_.records, panel_.map_args);
    if (work_.passes.settles) fold(formula_.halve_rows, panel_.records, rows.count, per_row);
  }

  /// Applies the policy to whole rows, and says whether any needs a remap. Pooled rows end up
  /// merged in slot 0.
  bool settle(const Rows& rows) {
    Settled settled = formula_.admit(launch_, panel_, rows.count);
    if (launch_.pooled) {
      for (int k = 0; k < kernels::kMaxSavedPlanFields; ++k)
        write_row(launch_.saved_plans[k], rows, panel_.outputs[k]);
      fold(formula_.halve_pool, panel_.records, 1, rows.count);
    } else {
      settled = finish(rows);
    }
    if (work_.schedule.bundled_length() > 0) return settled.remaps;
    write_row(launch_.row_kept, rows, panel_.kept);
    write_row(launch_.row_used, rows, panel_.used);
    int64_t empty = rows.count - static_cast<int64_t>(settled.live_rows);
    for (int slot = 0; launch_.geometry.offsets != nullptr && slot < rows.count; ++slot) {
      empty -= launch_.geometry.is_spare(rows.first + slot) ? 1 : 0;
    }
    tally_.words[kernels::kEmptyRows] += empty;
    return settled.remaps;
  }

  /// Finishes the records in the panel, and reports them.
  Settled finish(const Rows& rows) {
    const Settled settled = formula_.finish(launch_, panel_, rows.count);
    tally_.add(settled.counts);
    for (int k = 0; k < formula_.row_outputs; ++k) {
      write_row(launch_.row_outputs[k], rows, panel_.outputs[k]);
    }
    for (int slot = 0; settled.faulty && slot < rows.count; ++slot) {
      kernels::RowIndex row = rows.index;
      row.at[0] += slot;
      const Columns faults = panel_.faults;
      kernels::report_bad_value(
          {faults[0][slot], faults[1][slot], {faults[2][slot], faults[3][slot]}}, launch_.geometry,
          row, tally_);
    }
    return settled;
  }

  void map(Pass pass, const Rows& rows, int64_t chunk, const MapArgs<T>& map_args) {
    sweeper_.sweep(pass, rows, chunk, panel_.records, map_args);
  }

  void read_row_inputs(const Rows& rows) {
    for (int k = 0; k < formula_.row_inputs; ++k) {
      const Operand& input = launch_.row_inputs[k];
      if (input.present()) {
        work_.target.float64.read(block_of(input, rows), panel_.inputs[k]);
      } else {
        std::fill_n(panel_.inputs[k], rows.count, input.fill);
      }
    }
  }

  void write_row(const Operand& output, const Rows& rows, const double* values) const {
    if (output.present()) work_.target.float64.write(block_of(output, rows), values);
  }

 private:
  const Work<T>& work_;
  const Launch& launch_;
  const Routines<T>& formula_;
  Tally& tally_;
  Panel<T>& panel_;
  Sweeper<T> sweeper_;
};

template <class T>
const Routines<T>& routines_of(const kernels::KernelTable& formula, const Toolkit<T>& toolkit) {
  const auto set = static_cast<int>(toolkit.set);
  const auto* routines =
      std::get<const Routines<T>*>(std::tuple(formula.cpu_float32[set], formula.cpu_float64[set]));
  if (routines != nullptr && routines->lanes == toolkit.lanes) return *routines;
  throw std::runtime_error(
      "rlguard: this formula has no kernels for the instruction set in use. Build it with "
      "rlguard_add_loss or rlguard.loss_extension, and without -march");
}

template <class T>
class Driver {
 public:
  Driver(const Target& target, const Toolkit<T>& toolkit, const Launch& launch,
         kernels::Services& services)
      : launch_(launch),
        formula_(routines_of(*launch.formula, toolkit)),
        work_{launch_,
              target,
              toolkit,
              formula_,
              Schedule(launch_, toolkit.lanes, formula_.recurs, Schedule::bundle(launch_)),
              takes_over_dropping(launch_, launch),
              formula_.passes(launch_)},
        schedule_(work_.schedule),
        services_(services),
        pool_(launch.pooled ? formula_.pool_fields : 0, schedule_.panels()) {
    if (work_.passes.maps_on_pool && launch_.policy == math::Policy::kSkipRow) {
      dropped_.resize(launch.geometry.rows);
    }
  }

  void run(const RowsDone& done) {
    if (schedule_.chunks() == 1 && !launch_.joins_rows()) {
      run_whole_rows(done);
    } else {
      run_split_rows();
      if (done) services_.parallel_for(launch_.geometry.rows, done);
    }
    if (launch_.pooled) finish_pool();
    if (launch_.health != nullptr) kernels::write_health(launch_, tally_);
  }

 private:
  /// If rows were bundled, the sweeper drops the flawed ones and the formula sees none.
  static bool takes_over_dropping(Launch& bundled, const Launch& given) {
    if (bundled.geometry.rows == given.geometry.rows || given.policy != math::Policy::kSkipRow)
      return false;
    bundled.policy = math::Policy::kSkip;
    return true;
  }

  /// Calls `body(worker, task)` for each task.
  template <class Body>
  void share_out(int64_t count, Body body) {
    const Direction direction = falls_ ? Direction::kFalling : Direction::kRising;
    falls_ = !falls_;
    cpu::share_out(services_, count, schedule_.parallel(), direction, [&](const Tasks& tasks) {
      Tally tally = Tally::empty();
      Worker<T> worker(work_, tally);
      tasks.take([&](int64_t task) { body(worker, task); });
      const std::scoped_lock lock(mutex_);
      tally_.merge(tally);
    });
  }

  /// Merges each of the first `count` records with those of the other ranks.
  void join(void (*halve)(Columns, int64_t), int fields, Columns records, int64_t count) {
    std::vector<double> own(fields * count);
    for (int64_t i = 0; i < count; ++i) copy_record(fields, records, i, {own.data(), count}, i);
    double* all = services_.gather(own.data(), std::ssize(own));
    const int64_t per_record = std::bit_ceil(static_cast<unsigned>(launch_.ranks));
    RecordTable parts(fields, count * per_record);
    for (int rank = 0; rank < launch_.ranks; ++rank, all += own.size()) {
      for (int64_t i = 0; i < count; ++i)
        copy_record(fields, {all, count}, i, parts.columns(), i * per_record + rank);
    }
    fold(halve, parts.columns(), count, per_record);
    for (int64_t i = 0; i < count; ++i) copy_record(fields, parts.columns(), i, records, i);
  }

  void join_pools() {
    const Columns pool = pool_.columns();
    const auto counts = [&] {
      return math::from_fields<math::Counts<double>>([&](int k) { return pool[k][0]; });
    };
    tally_.add(counts());
    join(formula_.halve_pool, formula_.pool_fields, pool, 1);
    tally_.add(counts(), -1);  // Finishing adds them.
  }

  /// Settles a panel, and says whether it is to be mapped now.
  bool settle(Worker<T>& worker, const Rows& rows, int64_t panel) {
    const kernels::Passes& passes = work_.passes;
    const bool maps =
        (worker.settle(rows) && passes.remaps) || (passes.maps_late && !passes.maps_on_pool);
    if (!launch_.pooled) return maps;
    copy_record(formula_.pool_fields, worker.panel().records, 0, pool_.columns(), panel);
    if (!dropped_.empty()) {
      std::copy_n(worker.panel().map_args.dropped, rows.count, dropped_.begin() + rows.first);
    }
    return maps;
  }

  Pass second_pass() const { return work_.passes.maps_late ? Pass::kLate : Pass::kRemap; }

  void run_whole_rows(const RowsDone& done) {
    share_out(schedule_.panels(), [&](Worker<T>& worker, int64_t panel) {
      const Rows rows = schedule_.panel(panel);
      worker.reduce(rows, 0);
      if (work_.passes.settles && settle(worker, rows, panel)) {
        worker.map(second_pass(), rows, 0, worker.panel().map_args);
      }
      if (done) done(rows.first, rows.first + rows.count);
    });
  }

  void run_split_rows() {
    const int64_t chunks = schedule_.chunks();
    const auto per_row = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(chunks)));
    const int fields = work_.passes.settles ? formula_.row_fields : 0;
    RecordTable parts(fields, launch_.geometry.rows * per_row);
    share_out(schedule_.panels() * chunks, [&](Worker<T>& worker, int64_t task) {
      const Rows rows = schedule_.panel(task / chunks);
      worker.reduce(rows, task % chunks);
      for (int slot = 0; slot < rows.count; ++slot) {
        copy_record(fields, worker.panel().records, slot, parts.columns(),
                    (rows.first + slot) * per_row + task % chunks);
      }
    });
    if (!work_.passes.settles) return;
    fold(formula_.halve_rows, parts.columns(), launch_.geometry.rows, per_row);
    if (launch_.joins_rows())
      join(formula_.halve_rows, fields, parts.columns(), launch_.geometry.rows);

    std::vector<std::pair<Rows, MapArgs<T>>> to_map;
    Worker<T> settler(work_, tally_);
    for (int64_t panel = 0; panel < schedule_.panels(); ++panel) {
      const Rows rows = schedule_.panel(panel);
      settler.read_row_inputs(rows);
      formula_.prepare(launch_, settler.panel(), rows.count);
      for (int slot = 0; slot < rows.count; ++slot) {
        copy_record(fields, parts.columns(), rows.first + slot, settler.panel().records, slot);
      }
      if (settle(settler, rows, panel)) to_map.emplace_back(rows, settler.panel().map_args);
    }
    share_out(std::ssize(to_map) * chunks, [&](Worker<T>& worker, int64_t task) {
      const auto& [rows, map_args] = to_map[task / chunks];
      worker.map(second_pass(), rows, task % chunks, map_args);
    });
  }

  void finish_pool() {
    fold(formula_.halve_pool, pool_.columns(), 1, schedule_.panels());
    if (launch_.ranks > 0) join_pools();
    Worker<T> finisher(work_, tally_);
    Panel<T>& panel = finisher.panel();
    const Rows whole{0, 1, {}};
    copy_record(formula_.pool_fields, pool_.columns(), 0, panel.records, 0);
    finisher.read_row_inputs(whole);
    finisher.finish(whole);
    finisher.write_row(launch_.pool_used, whole, panel.used);
    if (!work_.passes.maps_on_pool) return;

    const auto shared = std::make_unique<MapArgs<T>>();
    for (int field = 0; field < formula_.plan_fields; ++field) {
      std::fill_n(shared->plan[field], kSlotStride, panel.map_args.plan[field][0]);
    }
    std::fill_n(shared->poison, kSlotStride, panel.map_args.poison[0]);
    const int64_t chunks = schedule_.chunks();
    share_out(schedule_.panels() * chunks, [&](Worker<T>& worker, int64_t task) {
      const Rows rows = schedule_.panel(task / chunks);
      if (dropped_.empty()) return worker.map(Pass::kLate, rows, task % chunks, *shared);
      MapArgs<T>& map_args = worker.panel().map_args = *shared;
      std::copy_n(dropped_.begin() + rows.first, rows.count, map_args.dropped);
      worker.map(Pass::kLate, rows, task % chunks, map_args);
    });
  }

  Launch launch_;
  const Routines<T>& formula_;
  const Work<T> work_;
  const Schedule& schedule_;
  kernels::Services& services_;
  RecordTable pool_;  ///< A record for each panel.
  std::vector<uint8_t> dropped_;
  bool falls_ = launch_.revisits;  ///< Of the next pass.
  std::mutex mutex_;
  Tally tally_ = Tally::empty();
};

}  // namespace

void run(const Target& target, const Launch& launch, kernels::Services& services,
         const RowsDone& done) {
  if (launch.float64) {
    Driver<double>(target, target.float64, launch, services).run(done);
  } else {
    Driver<float>(target, target.float32, launch, services).run(done);
  }
}

}  // namespace rlguard::cpu
