#include "rlguard/health.h"

#include <ATen/ops/zeros.h>

#include <ostream>

#include "runtime/health.h"

namespace rlguard {
namespace {

using namespace kernels;

at::Tensor field_of(const at::Tensor& record, HealthWord index) {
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

at::Tensor Health::kept() const { return field_of(record_, kKept); }
at::Tensor Health::used() const { return field_of(record_, kUsed); }
at::Tensor Health::bad() const { return field_of(record_, kBad); }
at::Tensor Health::nan() const { return field_of(record_, kNanCount); }
at::Tensor Health::pos_inf() const { return field_of(record_, kPosInfCount); }
at::Tensor Health::neg_inf() const { return field_of(record_, kNegInfCount); }
at::Tensor Health::out_of_domain() const { return field_of(record_, kOutOfDomainCount); }
at::Tensor Health::clamped() const { return field_of(record_, kClamped); }
at::Tensor Health::saturated() const { return field_of(record_, kSaturated); }
at::Tensor Health::empty_rows() const { return field_of(record_, kEmptyRows); }
at::Tensor Health::ok() const { return bad().add(saturated()).eq(0); }

std::string Health::str() const {
  return ops::describe(record_.defined() ? record_ : ops::empty_health(at::kCPU));
}

Health Health::operator+(const Health& later) const {
  if (!record_.defined()) return later;
  return later.record_.defined() ? Health(ops::add_healths(record_, later.record_)) : *this;
}

std::ostream& operator<<(std::ostream& out, const Health& health) { return out << health.str(); }

}  // namespace rlguard
