// The part of the Observer that decides where the bad values in a result came from.
#include "explain/causes.h"
#include "explain/observed_call.h"

namespace rlguard::explanation {
namespace {

/// Once NaN has spread, every later fault would be carried along too.
constexpr size_t kMostOrigins = 8;

}  // namespace

/// Code that refuses a bad value has compared it, or else an operator has thrown on it.
void Observer::note_check(const Call& call) {
  const Unobserved unobserved;
  Origins origins = inherit(call).origins;
  std::erase_if(origins, [&](int k) { return trace_.origins[k].may_be_mask; });
  if (!origins.empty()) checked_ = std::move(origins);
}

bool Observer::must_repair(const Origins& origins) {
  bool must = false;
  for (const int k : origins) {
    const Origin& origin = trace_.origins[k];
    if (origin.key == plan_.spared) {
      met_spared_ = true;
      return false;
    }
    must = must || plan_.rivals.contains(origin.key) || (met_spared_ && !origin.may_be_mask);
  }
  return must;
}

int Observer::add_origin(Origin origin) {
  trace_.origins.push_back(std::move(origin));
  return static_cast<int>(trace_.origins.size()) - 1;
}

/// Of a tensor with bad values. If no operator put them there, they are a new origin.
Origins Observer::origins_in(const at::Tensor& tensor, const Summary& values, int reader) {
  Provenance::Entry& entry = provenance_[tensor];
  if (!entry.origins.empty()) return entry.origins;
  const std::string key = trace_.events[reader].key + "/" + c10::str(tensor.sizes());
  if (entry.is_new) return entry.origins = {add_origin({Origin::kMade, key, entry.writer})};
  const std::string* name = name_of(tensor);
  // The user knows it by the shape that it had before any flattening, and after any squeeze.
  const bool is_reshaped = tensor.is_view() && tensor._base().numel() == tensor.numel() &&
                           (tensor.dim() >= tensor._base().dim() ||
                            at::Tensor(tensor._base()).squeeze().sizes() != tensor.sizes());
  return entry.origins = {add_origin({name != nullptr ? Origin::kWeight : Origin::kInput, key,
                                      reader, values.has_only_neg_inf(),
                                      is_reshaped ? at::Tensor(tensor._base()) : tensor,
                                      name != nullptr ? *name : ""})};
}

auto Observer::inherit(const Call& call) -> Inherited {
  Inherited inherited;
  const auto take = [&](Origins origins, const Summary& values) {
    inherited.origins.merge(origins);
    inherited.values.add(values);
    inherited.shares += values.bad() / values.count;
  };
  for (const auto& [origins, values] : call.overwritten) take(origins, values);
  inherited.all_from_forward = call.overwritten.empty();
  for (const at::Tensor& tensor : call.read) {
    const Summary values = Summary::of(tensor);
    if (values.bad() == 0) continue;
    take(origins_in(tensor, values, call.event), values);
    const int writer = provenance_[tensor].writer;
    if (writer >= 0 && trace_.events[writer].is_backward) inherited.all_from_forward = false;
  }
  return inherited;
}

/// The origins of the bad values that a call has given.
Origins Observer::blame(const Call& call, const Summary& made, const Inherited& inherited) {
  const Event& event = trace_.events[call.event];
  const auto own = [&](Origin::Kind kind) {
    return add_origin(
        {kind, event.key, call.event, kind != Origin::kMade && made.has_only_neg_inf()});
  };
  if (call.op->is_literal)
    return {own(made.count == 1 || call.is_in_function ? Origin::kConstant : Origin::kInput)};
  const auto all_inherited = [&](auto holds) {
    return std::ranges::all_of(inherited.origins, [&](int k) { return holds(trace_.origins[k]); });
  };
  Origins origins = inherited.origins;
  Summary given = inherited.values;
  given.add(call.constants);
  const bool is_log_of_mask = event.operation == "aten::log" && made.has_only_neg_inf() &&
                              made.peak() == 0 && made.bad() < made.count;
  if (given.bad() == 0) return {own(is_log_of_mask ? Origin::kConstant : Origin::kMade)};

  if (made.has_nan() && !given.has_nan()) {
    // A mask's -inf is no cause: the operation that cannot take it is.
    const bool only_masks = call.constants.has_only_neg_inf() &&
                            all_inherited([](const Origin& o) { return o.may_be_mask; });
    const bool only_constants =
        all_inherited([](const Origin& o) { return o.kind == Origin::kConstant; });
    if (only_masks &&
        (only_constants || is_softmax(event.operation) || is_product(event.operation)))
      return {own(Origin::kMade)};
  }
  // An operation's bad result was masked away, but its derivative is taken there all the same.
  if (event.forward >= 0 && inherited.all_from_forward && !origins.empty() &&
      all_inherited([&](const Origin& o) {
        const Event &maker = trace_.events[o.event], &forward = trace_.events[event.forward];
        return o.kind == Origin::kMade && maker.operation == forward.operation &&
               maker.module == forward.module && !maker.is_backward;
      })) {
    return {own(Origin::kMade)};
  }

  if (call.constants.bad() > 0) {
    origins.insert(
        add_origin({Origin::kConstant, event.key, call.event, call.constants.has_only_neg_inf()}));
  } else if ((made.has_inf() && !given.has_inf()) ||
             (call.op->handle.hasTag(at::Tag::pointwise) &&
              made.bad() > inherited.shares * made.count + 0.5)) {
    // It made more than it was given.
    origins.insert(own(Origin::kMade));
  }
  if (origins.size() > kMostOrigins) {
    if (!std::ranges::all_of(origins, [&](int k) { return trace_.origins[k].may_be_mask; }))
      std::erase_if(origins, [&](int k) { return trace_.origins[k].may_be_mask; });
    while (origins.size() > kMostOrigins) origins.erase(std::prev(origins.end()));
  }
  return origins;
}

void Observer::suspect(const Origins& origins) {
  const auto is_fault = [&](int k) { return !trace_.origins[k].may_be_mask; };
  std::ranges::copy_if(origins, std::back_inserter(trace_.suspects), is_fault);
  const bool has_fault = !trace_.suspects.empty();
  for (const int k : origins) {
    if (!is_fault(k) && (!has_fault || trace_.origins[k].kind == Origin::kInput))
      trace_.suspects.push_back(k);
  }
  if (trace_.suspects.size() > kMostOrigins) trace_.suspects.resize(kMostOrigins);
}

}  // namespace rlguard::explanation
