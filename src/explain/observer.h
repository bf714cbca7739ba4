// Watches one run of a step from the dispatcher, scans what each operator gives, and follows the
// bad values from storage to storage.
#pragma once

#include <c10/core/AutogradState.h>

#include <unordered_set>

#include "explain/provenance.h"
#include "explain/snapshot.h"
#include "explain/trace.h"
#include "rlguard/types.h"

namespace rlguard::explanation {

struct Model {
  std::vector<NamedTensors::Item> parameters, buffers;
  bool names_modules = false;  ///< Through `enter` and `leave`. Otherwise the weights tell.
};

struct Plan {
  std::unordered_set<std::string> examined;  ///< The keys of the events to keep evidence of.
  /// If set, the key of the origin that is left alone. What any later one makes is repaired, as is
  /// what the `rivals` make, and the `repaired`, which were there before the step.
  std::optional<std::string> spared;
  std::unordered_set<std::string> rivals;
  std::vector<at::Tensor> repaired;
};

/// It observes its own thread, which therefore runs the backward pass too. When it ends, all that
/// the step changed is put back.
class Observer {
 public:
  Observer(const Model& model, Plan plan);
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;
  ~Observer();

  /// `input` is the module's first tensor, if it has one.
  void enter(const std::string& module, const at::Tensor& input);
  void leave(at::TensorList outputs);

  /// Before the backward pass. True if that must retain the graph, part of which is the user's.
  bool take_loss(const at::Tensor& loss);
  Trace finish();
  /// For a step that threw: the suspects are those of the last bad values that it checked.
  Trace finish_early();

 private:
  struct Operator;
  struct Call;
  /// Where an autograd node was made.
  struct Site {
    ModuleName module;
    int event = -1;
  };
  struct Scope {
    std::string module;
    size_t nodes;  ///< That were running when it was entered.
  };
  struct Inherited {
    Origins origins;
    Summary values;
    bool all_from_forward = true;
    double shares = 0;  ///< The sum of each tensor's share of bad values.
  };

  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& function);
  static void on_end(const at::RecordFunction& function, at::ObserverContext* context);

  const Operator* operator_of(const at::RecordFunction& function);
  void begin_node();
  void begin_call(Call& call, c10::ArrayRef<c10::IValue> arguments);
  void end_call(Call& call, const std::vector<c10::IValue>& returned);
  void note_argument(const at::Tensor& tensor);
  int add_event(const std::string& operation);
  void claim_nodes(int event);
  void note_check(const Call& call);
  bool must_repair(const Origins& origins);
  Origins origins_in(const at::Tensor& tensor, const Summary& values, int reader);
  Inherited inherit(const Call& call);
  Origins blame(const Call& call, const Summary& made, const Inherited& inherited);
  int add_origin(Origin origin);
  void suspect(const Origins& origins);
  const std::string* name_of(const at::Tensor& tensor) const;

  const Model& model_;
  Plan plan_;
  Trace trace_;
  Snapshot snapshot_;
  Provenance provenance_;
  std::unordered_multimap<const c10::StorageImpl*, const NamedTensors::Item*> weights_;
  std::unordered_map<const char*, std::unique_ptr<Operator>> operators_;
  std::unordered_map<std::string, int> occurrences_;

  std::vector<Scope> scopes_;
  ModuleName last_weights_module_;
  std::vector<int64_t> batch_;
  uint64_t first_node_;
  std::vector<Site> sites_;  ///< By sequence number, from `first_node_` on.
  std::vector<std::pair<Site, std::string>> running_nodes_;
  Site last_site_;
  bool is_in_call_ = false;
  bool met_spared_ = false;
  Origins checked_;  ///< Of the last bad values that the step may have refused.
  bool has_history_ = false;
  at::Tensor loss_;
  std::exception_ptr failure_;  ///< The dispatcher would swallow it.

  c10::AutogradState autograd_before_ = c10::AutogradState::get_tls_state();
  at::RecordFunctionGuard recording_;
  at::CallbackHandle callback_;
};

/// Whether this thread is running a step again, whose gradients belong to no training step.
bool is_replaying();

}  // namespace rlguard::explanation
