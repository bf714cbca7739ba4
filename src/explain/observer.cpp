#include "explain/observer.h"

#include <ATen/Context.h>
#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/function.h>

#include "explain/observed_call.h"

namespace rlguard::explanation {
namespace {

thread_local Observer* current = nullptr;

/// The Python package registers the operator that knows.
std::string source_line() {
  const auto op = c10::Dispatcher::singleton().findSchema({"rlguard::_source_line", ""});
  if (!op.has_value()) return {};
  torch::jit::Stack stack;
  op->callBoxed(stack);
  return stack[0].toStringRef();
}

bool gives_flags(const std::vector<c10::IValue>& results) {
  return results.size() == 1 && results[0].isTensor() && results[0].toTensor().defined() &&
         results[0].toTensor().scalar_type() == at::kBool;
}

c10::IValue copy_of(const c10::IValue& value) {
  if (!value.isTensor() || !is_plain(value.toTensor())) return value;
  const at::Tensor copy = value.toTensor().clone();
  if (value.toTensor().unsafeGetTensorImpl()->is_wrapped_number())
    copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  return copy;
}

}  // namespace

bool is_replaying() { return current != nullptr; }

Observer::Observer(const Model& model, Plan plan)
    : model_(model), plan_(std::move(plan)), first_node_(at::sequence_number::peek()) {
  TORCH_CHECK_VALUE(current == nullptr, "explain: step must not call explain itself");
  {
    const Unobserved unobserved;
    snapshot_.keep_state(at::globalContext().defaultGenerator(at::kCPU));
    for (const auto* items : {&model.parameters, &model.buffers}) {
      for (const NamedTensors::Item& item : *items) {
        if (!is_plain(item.second)) continue;
        weights_.emplace(item.second.storage().unsafeGetStorageImpl(), &item);
        note_argument(item.second);
      }
    }
    // A custom kernel may write to them unseen.
    for (const auto& [name, buffer] : model.buffers) snapshot_.keep_values(buffer);
    for (const at::Tensor& tensor : plan_.repaired) {
      snapshot_.keep_values(tensor);
      repair(tensor);
    }
  }
  at::autocast::clear_cache();
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  c10::AutogradState::get_tls_state().set_grad_mode(true);
  callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(on_start, on_end)
                                             .needsInputs(true)
                                             .needsOutputs(true)
                                             .scopes({at::RecordScope::FUNCTION}));
  current = this;
}

Observer::~Observer() {
  current = nullptr;
  at::autocast::clear_cache();
  at::removeCallback(callback_);
  c10::AutogradState::set_tls_state(autograd_before_);
}

std::unique_ptr<at::ObserverContext> Observer::on_start(const at::RecordFunction& function) {
  Observer* self = current;
  if (self == nullptr || self->is_in_call_ || self->failure_) return nullptr;
  try {
    // This one spans a node's hooks too, and the sums of what it gives.
    if (std::string_view(function.name()).starts_with("autograd::engine::evaluate_function")) {
      self->begin_node();
      return std::make_unique<Call>();
    }
    const Operator* op = self->operator_of(function);
    if (op == nullptr || op->is_composite) return nullptr;
    auto call = std::make_unique<Call>();
    call->op = op;
    self->claim_nodes(-1);
    self->begin_call(*call, function.inputs());
    self->is_in_call_ = true;
    return call;
  } catch (...) {
    self->failure_ = std::current_exception();
    return nullptr;
  }
}

void Observer::on_end(const at::RecordFunction& function, at::ObserverContext* context) {
  Observer* self = current;
  if (self == nullptr || context == nullptr) return;
  Call& call = *static_cast<Call*>(context);
  if (call.op == nullptr) return self->running_nodes_.pop_back();
  try {
    self->claim_nodes(call.event);
    // If the operator threw, its results were never made.
    const bool returned = function.outputs().size() == function.num_outputs();
    if (returned) self->end_call(call, function.outputs());
    if (!returned || gives_flags(function.outputs())) self->note_check(call);
  } catch (...) {
    self->failure_ = std::current_exception();
  }
  self->is_in_call_ = false;
}

auto Observer::operator_of(const at::RecordFunction& function) -> const Operator* {
  if (const auto found = operators_.find(function.name()); found != operators_.end())
    return found->second.get();
  const std::optional<c10::OperatorName> name = function.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  return op ? (operators_[function.name()] = std::make_unique<Operator>(*op)).get() : nullptr;
}

void Observer::begin_node() {
  const auto node = torch::autograd::get_current_node();
  claim_nodes(-1);
  // A node that accumulates a gradient has no number, and runs right after the one that made it.
  const uint64_t number = node->sequence_nr() - first_node_;
  last_site_ = number < sites_.size() ? sites_[number] : Site{last_site_.module};
  running_nodes_.emplace_back(last_site_, node->name());
}

void Observer::claim_nodes(int event) {
  const size_t made = at::sequence_number::peek() - first_node_;
  if (made == sites_.size()) return;
  sites_.resize(made, {event >= 0         ? trace_.events[event].module
                       : !scopes_.empty() ? scopes_.back().module
                                          : last_weights_module_,
                       event});
}

int Observer::add_event(const std::string& operation) {
  Event event{.operation = operation, .module = last_weights_module_};
  // Checkpointing runs a forward pass inside a node, with gradients on.
  const bool is_in_module = !scopes_.empty() && scopes_.back().nodes == running_nodes_.size();
  if (is_in_module) {
    event.module = scopes_.back().module;
  } else if (!running_nodes_.empty()) {
    const auto& [site, node] = running_nodes_.back();
    event.module = site.module;
    event.is_backward = !c10::GradMode::is_enabled();
    event.forward = event.is_backward ? site.event : -1;
    event.differentiated = site.event >= 0 ? trace_.events[site.event].operation : node;
  }
  event.key = event.module.value_or("?") + (running_nodes_.empty() ? " > " : " < ") + operation;
  event.key += std::to_string(occurrences_[event.key]++);
  trace_.events.push_back(std::move(event));
  return static_cast<int>(trace_.events.size()) - 1;
}

const std::string* Observer::name_of(const at::Tensor& tensor) const {
  const auto [first, last] = weights_.equal_range(tensor.storage().unsafeGetStorageImpl());
  // Weights may share a storage, as those of a flattened RNN do.
  const NamedTensors::Item* nearest = nullptr;
  for (auto each = first; each != last; ++each) {
    const int64_t offset = each->second->second.storage_offset();
    if (offset <= tensor.storage_offset() &&
        (nearest == nullptr || offset > nearest->second.storage_offset()))
      nearest = each->second;
  }
  return nearest != nullptr ? &nearest->first : nullptr;
}

/// Of a tensor that was there before the step.
void Observer::note_argument(const at::Tensor& tensor) {
  if (tensor.requires_grad() && tensor.is_leaf() && running_nodes_.empty())
    snapshot_.keep_gradient(tensor);
  if (tensor.grad_fn() && tensor.grad_fn()->sequence_nr() < first_node_) {
    has_history_ = true;
    snapshot_.keep_gradients_behind(tensor);
  }
  if (!tensor.is_cpu()) snapshot_.keep_state(at::globalContext().defaultGenerator(tensor.device()));
}

void Observer::begin_call(Call& call, c10::ArrayRef<c10::IValue> arguments) {
  for (const c10::IValue& argument : arguments) {
    each_tensor(argument, [&](const at::Tensor& tensor) {
      if (!is_plain(tensor) || provenance_[tensor].is_new) return;
      const std::string* name = name_of(tensor);
      if (name != nullptr && !model_.names_modules && running_nodes_.empty())
        last_weights_module_ = module_of_weight(*name);
      if (name == nullptr && batch_.empty()) batch_ = tensor.sizes().vec();
    });
  }
  call.event = add_event(call.op->name);

  const Unobserved unobserved;
  const std::vector<c10::Argument>& declared = call.op->handle.schema().arguments();
  for (size_t k = 0; k < arguments.size() && k < declared.size(); ++k) {
    const c10::IValue& argument = arguments[k];
    if (argument.isGenerator()) snapshot_.keep_state(argument.toGenerator());
    if (argument.isDouble() && !std::isfinite(argument.toDouble()))
      call.constants.sizes.count_fault(argument.toDouble(), 0);
    const bool writes = declared[k].alias_info() != nullptr && declared[k].alias_info()->isWrite();
    each_tensor(argument, [&](const at::Tensor& tensor) {
      if (!is_plain(tensor)) return;
      const Provenance::Entry& entry = provenance_[tensor];
      if (!entry.is_new) note_argument(tensor);
      // Batch norm writes to its statistics, though its schema does not say so.
      if (!entry.is_new && (writes || declared[k].name().starts_with("running_")))
        snapshot_.keep_values(tensor);
      if (!is_readable(tensor) || !call.op->gives_values || call.op->is_literal) return;
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        if (const auto x = tensor.item<double>(); !std::isfinite(x))
          call.constants.sizes.count_fault(x, 0);
        return;
      }
      (writes ? call.written : call.read).push_back(tensor);
      if (!writes || declared[k].is_out() || (entry.is_new && entry.origins.empty())) return;
      if (const Summary values = Summary::of(tensor); values.bad() > 0)
        call.overwritten.emplace_back(origins_in(tensor, values, call.event), values);
    });
  }
  if (const std::string& key = trace_.events[call.event].key; plan_.examined.contains(key)) {
    Evidence evidence{.op = call.op->handle, .source = source_line(), .batch = batch_};
    std::ranges::transform(arguments, std::back_inserter(evidence.arguments), copy_of);
    evidence.is_time_major = batch_.size() > 1 && batch_[0] != batch_[1] &&
                             std::ranges::any_of(call.read, [&](const at::Tensor& x) {
                               return provenance_[x].leading == batch_[1];
                             });
    trace_.evidence.emplace(key, std::move(evidence));
  }
}

void Observer::end_call(Call& call, const std::vector<c10::IValue>& returned) {
  const Unobserved unobserved;
  std::vector<at::Tensor> results = call.written;
  const std::vector<c10::Argument>& declared = call.op->handle.schema().returns();
  for (size_t k = 0; k < returned.size(); ++k) {
    if (declared[k].alias_info() != nullptr && !call.op->is_literal) continue;
    each_tensor(returned[k], [&](const at::Tensor& tensor) {
      if (!is_plain(tensor) || call.op->name == "aten::_unsafe_view") return;
      Provenance::Entry& entry = provenance_[tensor];
      // `from_numpy` is a literal too, but shares its memory, which cannot be resized.
      entry.is_new = tensor.storage().resizable();
      entry.writer = call.event;
      entry.leading = tensor.dim() > 2 ? tensor.size(0) : 0;
      if (call.op->gives_values && is_readable(tensor)) results.push_back(tensor);
    });
  }
  if (results.empty()) return;

  Summary& made = trace_.events[call.event].results;
  std::vector<at::Tensor> spoiled;
  for (const at::Tensor& result : results) {
    const Summary values = Summary::of(result);
    made.add(values);
    values.bad() > 0 ? spoiled.push_back(result) : provenance_.write(result, call.event, {});
  }
  if (spoiled.empty()) return;

  const std::string& key = trace_.events[call.event].key;
  if (const auto found = trace_.evidence.find(key); found != trace_.evidence.end())
    found->second.result = spoiled[0].clone();
  Origins origins = blame(call, made, inherit(call));
  if (plan_.spared && must_repair(origins)) {
    for (const at::Tensor& result : spoiled) {
      if (!provenance_[result].is_new) snapshot_.keep_values(result);
      repair(result);
    }
    origins.clear();
  } else if (plan_.spared && plan_.rivals.contains(key) && call.written.empty() &&
             call.op->handle.hasTag(at::Tag::pointwise)) {
    // The spared values pass through a rival, whose own are those from good operands.
    at::Tensor is_own = spoiled[0].isfinite().logical_not();
    for (const at::Tensor& operand : call.read) is_own = is_own.logical_and(operand.isfinite());
    spoiled[0].masked_fill_(is_own, 1);
    std::erase_if(origins, [&](int k) { return trace_.origins[k].key == key; });
  }
  for (const at::Tensor& result : spoiled) provenance_.write(result, call.event, origins);
}

void Observer::enter(const std::string& module, const at::Tensor& input) {
  if (current != this) return;
  claim_nodes(-1);
  if (scopes_.empty() && running_nodes_.empty() && is_plain(input)) batch_ = input.sizes().vec();
  scopes_.push_back({module, running_nodes_.size()});
}

void Observer::leave(at::TensorList outputs) {
  if (current != this || scopes_.empty()) return;
  claim_nodes(-1);
  // They may have been changed where the dispatcher does not see it.
  const int event = add_event("");
  const Unobserved unobserved;
  for (const at::Tensor& output : outputs) {
    if (is_readable(output)) trace_.events[event].results.add(Summary::of(output));
  }
  scopes_.pop_back();
}

bool Observer::take_loss(const at::Tensor& loss) {
  checked_.clear();  // They do not explain a wrong loss.
  TORCH_CHECK_VALUE(is_readable(loss) && loss.numel() == 1,
                    "explain: step must give the loss, a floating tensor of one element, but gave ",
                    loss.defined() ? c10::str(loss.dtype(), " of shape ", loss.sizes()) : "none");
  loss_ = loss;
  return has_history_;
}

Trace Observer::finish() {
  if (failure_) std::rethrow_exception(failure_);
  scopes_.clear();
  last_weights_module_.reset();
  const Unobserved unobserved;
  const auto keep = [&](const at::Tensor& result) {
    const int event = add_event("");
    if (!is_readable(result)) return Origins();
    trace_.results.emplace_back(event, result.detach());
    const Summary& values = trace_.events[event].results = Summary::of(result);
    return values.bad() > 0 ? origins_in(result, values, event) : Origins();
  };
  const Origins of_loss = keep(loss_);
  Origins of_gradients;
  for (const at::Tensor& leaf : snapshot_.leaves()) {
    const std::string* name = name_of(leaf);
    last_weights_module_ = name != nullptr ? ModuleName(module_of_weight(*name)) : std::nullopt;
    const at::Tensor& gradient = leaf.grad();
    of_gradients.merge(
        keep(gradient.defined() && gradient.is_sparse() ? gradient._values() : gradient));
  }
  trace_.loss_is_finite = of_loss.empty();
  suspect(of_loss.empty() ? of_gradients : of_loss);
  return std::move(trace_);
}

Trace Observer::finish_early() {
  trace_.loss_is_finite = false;
  suspect(checked_);
  return std::move(trace_);
}

}  // namespace rlguard::explanation
