// The back end for any device: the same formulas, with whole tensors as lanes. It reduces all rows,
// finishes them or the pool, and maps. It uses float64 only if the job does.
#include "backends/common/catalog.h"
#include "backends/portable/batch.h"
#include "backends/portable/records.h"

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

  if constexpr (!math::IsMap<F>) {
    // The batch keeps the other counts itself.
    auto rows = math::zeroed<Lanes, math::RowRecord<F, Lanes>>();
    rows.counts.used = run.used();
    if constexpr (math::kReduces<F>) rows.state = F::reduce(params, plan, run);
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
    const auto result = math::conclude<F, T>(params, job.guard.policy, record, flawed, in);
    for (int k = 0; k < F::kRowOutputs; ++k) run.write_row_output(k, result.row.out[k]);
    run.report(result.row.saturated, result.row.fault, math::IsLogitReduction<F>);
    if constexpr (math::kPlansRows<F>) {
      plan = math::plan_pooled_row<F, T>(params, rows);
      const auto poison = math::poison_of<Lanes>(job.guard.policy, run.flawed());
      run.poison(poison);
      math::for_fields(math::saved_plan<F>(plan, poison), [&](int k, const Lanes& x) {
        job.saved_plans[k].copy_(run.list(x).tensor.view_as(job.saved_plans[k]));
      });
    } else if (!math::kSinglePass<F> || !job.pooled) {
      plan = result.plan;
      run.poison(result.poison);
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

const bool registered = kernels::Catalog::each(
    []<class F>(std::type_identity<F>) { kernels::kernels_of<F>.portable = run_formula<F>; });

}  // namespace
}  // namespace rlguard::portable
