// The Health class, and the operators through which Python shares its logic and the metrics' names.
#include "rlguard/health.h"

#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <ostream>

#include "ops/health.h"
#include "ops/metric_names.h"

namespace rlguard {
namespace {

using namespace kernels;

at::Tensor word(const at::Tensor& record, HealthWord index) {
  return record.defined() ? record[index] : at::zeros({}, at::kLong);
}

}  // namespace

Health::Health() = default;

Health::Health(at::Tensor record) : record_(std::move(record)) {
  TORCH_CHECK_VALUE(record_.defined() && record_.scalar_type() == at::kLong && record_.dim() == 1 &&
                        record_.sym_size(0) == kHealthWords,
                    "Health: record must be the health tensor of an rlguard operator, but got ",
                    record_.toString(),
                    record_.defined() ? record_.sym_sizes() : c10::SymIntArrayRef());
}

at::Tensor Health::kept() const { return word(record_, kKept); }
at::Tensor Health::used() const { return word(record_, kUsed); }
at::Tensor Health::bad() const { return word(record_, kBad); }
at::Tensor Health::nan() const { return word(record_, kNanCount); }
at::Tensor Health::pos_inf() const { return word(record_, kPosInfCount); }
at::Tensor Health::neg_inf() const { return word(record_, kNegInfCount); }
at::Tensor Health::out_of_domain() const { return word(record_, kOutOfDomainCount); }
at::Tensor Health::clamped() const { return word(record_, kClamped); }
at::Tensor Health::saturated() const { return word(record_, kSaturated); }
at::Tensor Health::empty_rows() const { return word(record_, kEmptyRows); }
at::Tensor Health::ok() const { return bad().add(saturated()).eq(0); }

std::string Health::str() const {
  return record_.defined() ? ops::describe(record_) : "ok; nothing seen";
}

Health Health::operator+(const Health& later) const {
  if (!record_.defined()) return later;
  return later.record_.defined() ? Health(ops::add_healths(record_, later.record_)) : *this;
}

std::ostream& operator<<(std::ostream& out, const Health& health) { return out << health.str(); }

TORCH_LIBRARY_FRAGMENT(rlguard, library) {
  library.def("_health_add(Tensor earlier, Tensor later) -> Tensor", ops::add_healths);
  library.def("_metric_names(str operation) -> str[]",
              [](const std::string& operation) { return ops::metric_names(operation); });
  library.def("_health_text(Tensor record) -> str",
              [](const at::Tensor& record) { return Health(record).str(); });
}

}  // namespace rlguard
