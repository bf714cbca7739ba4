#include "runtime/run.h"

#include <ATen/Version.h>
#include <c10/core/DeviceGuard.h>

#include <cstring>

#include "backends/common/flags.h"
#include "backends/portable/sampler.h"
#include "core/flags.h"
#include "core/lowering.h"
#include "core/services.h"
#include "runtime/faults.h"
#include "runtime/health.h"
#include "runtime/scoped_backend.h"

namespace rlguard::ops {
namespace {

thread_local const ScopedBackend* innermost = nullptr;

/// The best that torch allows itself too, so that ATEN_CPU_CAPABILITY makes unlike nodes agree.
kernels::Backend choose_cpu_backend() {
  const std::string allowed = at::get_cpu_capability();
  const std::vector<kernels::Backend> backends = kernels::cpu_backends();
  return *std::ranges::find_if(
      backends,
      [&](std::string_view name) {
        return name == "avx512" ? allowed == "AVX512"
                                : name != "avx2" || allowed.starts_with("AVX");
      },
      &kernels::Backend::name);
}

/// `tensor` with the given sizes and no gaps, by the rules of Input.
at::Tensor dense(const at::Tensor& tensor, at::IntArrayRef sizes) {
  if (!tensor.defined() || tensor.numel() == 1) return tensor;
  at::DimVector aligned(tensor.sizes());
  aligned.resize(sizes.size(), 1);
  return tensor.reshape(aligned).expand(sizes).contiguous();
}

/// Whether the kernel's health is that of a whole guarded call, which no other kernel has noted.
bool gives_final_health(const Job& job) {
  const FaultContext* faults = job.guard.faults;
  return faults != nullptr && faults->guards && !faults->noted && job.guard.reports &&
         job.whole == nullptr && job.ranks() == 0;
}

/// Checks the call's mask if no job has, unless this one's kernel can do so as it reads.
bool leaves_mask_to_kernel(const Job& job, const kernels::Launch& launch) {
  if (job.guard.faults == nullptr) return false;
  const at::Tensor mask = std::exchange(job.guard.faults->unchecked_mask, {});
  if (!mask.defined()) return false;
  if (mask.is_same(job.mask) && mask.sizes() == job.data().sizes() && mask.is_contiguous() &&
      !job.order.defined() && launch.health != nullptr && !launch.in_place && !job.draws)
    return true;
  refuse_non_flags(job.guard.operation, mask, kernels::Culprit::kMask);
  return false;
}

void launch_on(kernels::Backend::Kernel kernel, const Job& job, kernels::Launch launch) {
  TorchServices services(job.data().device(), job.group);
  if (lower(job, launch)) return kernel(launch, services);
  // More separate dimensions than a kernel can index: only a permuted tensor of rank 6 or more.
  Job copy = job;
  at::DimVector row_sizes(job.data().sizes());
  row_sizes.erase(row_sizes.begin() + job.row_dim());
  copy.mask = dense(job.mask, job.data().sizes());
  for (Input& input : copy.inputs) input.tensor = dense(input.tensor, job.data().sizes());
  for (Input& input : copy.row_inputs) input.tensor = dense(input.tensor, row_sizes);
  if (launch.in_place) copy.outputs[0] = copy.data();
  TORCH_INTERNAL_ASSERT(lower(copy, launch));
  kernel(launch, services);
  if (launch.in_place) job.outputs[0].copy_(copy.outputs[0]);
}

}  // namespace

ScopedBackend::ScopedBackend(const kernels::Backend* backend)
    : backend_(backend), outer_(innermost) {
  innermost = this;
}

ScopedBackend::~ScopedBackend() { innermost = outer_; }

const kernels::Backend* backend_for(const at::Tensor& data) {
  static const kernels::Backend best_cpu = choose_cpu_backend();
  if (data.is_cpu()) return innermost != nullptr ? innermost->backend() : &best_cpu;
  return data.is_cuda() && has_cuda_streams() ? kernels::cuda_backend() : nullptr;
}

bool reads_without_waiting(const at::Tensor& tensor) {
  const kernels::Backend* backend = backend_for(tensor);
  return backend != nullptr && backend->on_host;
}

bool is_known_zero(const at::Tensor& health, kernels::HealthWord word) {
  return reads_without_waiting(health) && health.contiguous().const_data_ptr<int64_t>()[word] == 0;
}

at::Tensor run_formula(const kernels::KernelTable& formula, const Job& job, const void* params) {
  const at::Tensor& data = job.data();
  at::Tensor health;
  if (job.guard.reports) health = new_tensor(data, {kernels::kHealthWords}, at::kLong);
  if (data.is_meta()) return health;

  kernels::Launch launch{};
  launch.formula = &formula;
  launch.float64 = job.float64 || formula.is_scan;
  launch.params = params;
  if (health.defined()) {
    const kernels::Label label =
        label_of(job.whole != nullptr ? *job.whole : job, formula.counts_rows);
    std::memcpy(launch.label, &label, sizeof label);
  }

  const c10::DeviceGuard device_guard(data.device());
  const kernels::Backend* backend = backend_for(data);
  if (backend != nullptr && (backend->on_host || formula.cuda != nullptr)) {
    launch.health = health.defined() ? health.mutable_data_ptr<int64_t>() : nullptr;
    launch.in_place = !job.outputs.empty() && job.outputs[0].is_same(data);
    launch.stand_in = stand_in_of(job, formula.behavior_input);
    c10::SmallVector<kernels::UncheckedFlags, 1> unchecked;
    for (const auto& [flags, argument] : job.unchecked()) {
      unchecked.push_back(
          {{const_cast<void*>(flags.const_data_ptr()), flags.numel(), dtype_of(flags)}, argument});
    }
    launch.unchecked = unchecked.data();
    launch.unchecked_count = static_cast<int>(unchecked.size());
    if (!backend->on_host && gives_final_health(job)) {
      launch.fault_log = note_in_kernel(*job.guard.faults, *backend);
    }
    launch.checks_mask = leaves_mask_to_kernel(job, launch);
    launch_on(job.draws ? backend->draw : backend->run, job, launch);
    if (launch.checks_mask && launch.health[kernels::kCulprit] == kernels::Culprit::kWrongMask)
      refuse_non_flags(job.guard.operation, job.mask, kernels::Culprit::kMask);
  } else {
    TORCH_CHECK_VALUE(formula.portable != nullptr, job.guard.operation, ": ", job.inputs[0].name,
                      " must be on a device that this loss was compiled for, but got ",
                      data.device());
    formula.portable(job, params, launch.label, health);
    if (job.draws) portable::draw(job, params);
  }

  if (health.defined() && job.pooled) health = health_across(job.group, health);
  raise_if_asked(job.guard, health);
  return health;
}

}  // namespace rlguard::ops
