// The order of work on whole tensors: scan all rows, finish them or the pool, map.
#include "portable/backend.h"

#include "portable/batch.h"
#include "portable/records.h"

namespace rlguard::portable {
namespace {

template <class T>
struct Run : Batch {
  using Real = T;
  using Batch::Batch;
};

template <class F, class T>
void run_as(const ops::Job& job, const typename F::Params& params, const int64_t* label,
            const at::Tensor& health) {
  Run<T> run(job, F::domain, F::kBehaviorInput, math::bad_fill<F>(job.guard.policy));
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
    LaneMask flawed = run.flawed();
    if (job.pooled) {
      record = merge_all(math::map_fields<decltype(record), Lanes>(
          record, [&](const Lanes& x) { return run.list(x); }));
      flawed = {flawed.tensor.any()};
    }
    if (job.ranks() > 0) {
      record.counts.kept = math::one_if<Lanes>(flawed);  // The field is otherwise unused here.
      record = merge_ranks(job.group, record);
      flawed = record.counts.kept > Lanes(0.0);
    }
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
