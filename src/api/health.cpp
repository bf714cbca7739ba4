// The Health class, and the two operators through which Python shares its logic.
#include "rlguard/health.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <ostream>

#include "ops/health_text.h"

namespace rlguard {
namespace {

using namespace kernels;

at::Tensor word(const at::Tensor& record, HealthWord index) {
  return record.defined() ? record[index] : at::zeros({}, at::kLong);
}

at::Tensor add_records(const at::Tensor& earlier, const at::Tensor& later) {
  TORCH_CHECK_VALUE(earlier.device() == later.device(),
                    "Health: both terms of a sum must be on one device, but got ", earlier.device(),
                    " and ", later.device());
  // The sum speaks for the first term with a bad value, or else the first that saturated.
  const auto gravity = [](const at::Tensor& record) {
    return at::where(record[kBad].gt(0), 2, record[kSaturated].clamp_max(1));
  };
  const at::Tensor rest = at::where(gravity(later).gt(gravity(earlier)), later, earlier);
  return at::cat(
      {earlier.slice(0, 0, kCulprit).add(later.slice(0, 0, kCulprit)), rest.slice(0, kCulprit)});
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
  return later.record_.defined() ? Health(add_records(record_, later.record_)) : *this;
}

std::ostream& operator<<(std::ostream& out, const Health& health) { return out << health.str(); }

TORCH_LIBRARY_FRAGMENT(rlguard, library) {
  library.def("_health_add(Tensor earlier, Tensor later) -> Tensor", add_records);
  library.def("_health_text(Tensor record) -> str",
              [](const at::Tensor& record) { return Health(record).str(); });
}

}  // namespace rlguard
