// The order of work on whole tensors: scan all rows, finish them or the pool, map.
#include "portable/backend.h"

#include <ATen/ops/constant_pad_nd.h>

#include <bit>

#include "portable/batch.h"

namespace rlguard::portable {
namespace {

template <class T>
struct Run : Batch {
  using Real = T;
  using Batch::Batch;
};

/// Merges the rows' records pairwise, into 0-dim ones.
template <class Record>
Record merge_rows(const Batch& batch, const Record& rows) {
  Record pool =
      math::map_fields<Record, Lanes>(rows, [&](const Lanes& x) { return batch.list(x); });
  const int64_t count = pool.counts.used.tensor.numel();
  auto size = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count)));
  const auto changed = [&](auto change) {
    return math::map_fields<Record, Lanes>(pool,
                                           [&](const Lanes& x) { return Lanes(change(x.tensor)); });
  };
  pool = changed([&](const at::Tensor& x) { return at::constant_pad_nd(x, {0, size - count}); });
  while ((size /= 2) > 0) {
    pool = merge(changed([&](const at::Tensor& x) { return x.narrow(0, 0, size); }),
                 changed([&](const at::Tensor& x) { return x.narrow(0, size, size); }));
  }
  return changed([](const at::Tensor& x) { return x[0]; });
}

template <class F, class T>
void run_as(const ops::Job& job, const typename F::Params& params, const int64_t* label,
            const at::Tensor& health) {
  Run<T> run(job, F::domain, math::bad_fill<F>(job.guard.policy));
  const auto in =
      math::from_fields<math::Array<Lanes, F::kRowInputs>>([&](int k) { return run.row_input(k); });
  math::PlanOf<F, Lanes> plan = math::prepare_row<F, T>(params, in);

  if constexpr (math::kFinishes<F>) {
    // The batch keeps the other counts itself.
    auto rows = math::zeroed<Lanes, math::RowRecord<F, Lanes>>();
    rows.counts.used = run.used();
    if constexpr (math::kScans<F>) rows.state = F::scan(params, plan, run);
    auto record = math::pool_row<F, T>(params, rows);
    run.count_clamped(record.counts.clamped);
    if (job.pooled) record = merge_rows(run, record);
    const LaneMask flawed = job.pooled ? LaneMask{run.flawed().tensor.any()} : run.flawed();
    const auto verdict = math::conclude<F, T>(params, job.guard.policy, record, flawed, in);
    for (int k = 0; k < F::kRowOutputs; ++k) run.write_row_output(k, verdict.row.out[k]);
    run.report(verdict.row.saturated, verdict.row.fault, F::kCountsRows);
    if constexpr (math::kPlansRows<F>) {
      plan = math::plan_pooled_row<F, T>(params, rows);
      const auto poison = math::poison_of<Lanes>(job.guard.policy, run.flawed());
      run.poison(poison);
      math::for_fields(math::saved_plan<F>(plan, poison), [&](int k, const Lanes& x) {
        job.saved_plans[k].copy_(run.list(x).tensor.view_as(job.saved_plans[k]));
      });
    } else if (!F::kMapsEarly || !job.pooled) {
      plan = verdict.plan;
      run.poison(verdict.poison);
    }
  }
  if constexpr (F::kOutputs > 0) {
    if (!job.outputs.empty()) F::map(params, plan, run);
  }
  run.close(label, health);
}

template <class F>
void run_formula(const ops::Job& job, const void* params, const int64_t* label,
                 const at::Tensor& health) {
  const auto& typed = *static_cast<const typename F::Params*>(params);
  job.float64 ? run_as<F, double>(job, typed, label, health)
              : run_as<F, float>(job, typed, label, health);
}

constexpr auto kFormulas =
    kernels::Catalog::table([]<class F>(std::type_identity<F>) { return run_formula<F>; });

}  // namespace

void run(int formula, const ops::Job& job, const void* params, const int64_t* label,
         const at::Tensor& health) {
  kFormulas[formula](job, params, label, health);
}

}  // namespace rlguard::portable
