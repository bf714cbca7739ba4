// The classes with state, as `torch.classes.rlguard`. The Python package wraps them.
#include <torch/custom_class.h>
#include <torch/library.h>

#include "monitor/history.h"
#include "monitor/step_guard.h"
#include "rlguard/monitor.h"

namespace rlguard::bindings {
namespace {

using Texts = std::vector<std::string>;
using Tensors = std::vector<at::Tensor>;
using Pair = std::optional<std::vector<double>>;
using Name = std::optional<std::string>;
using Gradients = c10::List<std::optional<at::Tensor>>;
using Dict = c10::Dict<std::string, at::Tensor>;

NamedTensors zipped(const Texts& names, const Tensors& tensors) {
  std::vector<NamedTensors::Item> items;
  items.reserve(names.size());
  for (size_t k = 0; k < names.size(); ++k) items.emplace_back(names[k], tensors.at(k));
  return items;
}

Tensors unwrapped(const Gradients& given) {
  Tensors gradients;
  for (const std::optional<at::Tensor>& gradient : given.vec())
    gradients.push_back(gradient.value_or(at::Tensor()));
  return gradients;
}

std::optional<std::pair<double, double>> pair_of(const Pair& given) {
  return given ? std::optional(std::pair(given->at(0), given->at(1))) : std::nullopt;
}

c10::Dict<std::string, double> dict_of(const Monitor::Counters& counters) {
  c10::Dict<std::string, double> all;
  for (const auto& [name, value] : counters) all.insert(name, value);
  return all;
}

/// Python logs, warns and raises in its own ways, so it collects the messages after each call.
template <class Object>
struct Bound : torch::CustomClassHolder {
  std::optional<Object> object;
  Texts messages;
  Name fault;

  Reporter reporter() {
    return [this](const std::string& message) { messages.push_back(message); };
  }

  template <class Call>
  auto catching(Call call) -> decltype(call()) {
    try {
      return call();
    } catch (const FaultError& error) {
      fault = error.what();
      return {};
    }
  }
};

template <class Object>
using Self = const c10::intrusive_ptr<Bound<Object>>&;

template <class Object>
torch::class_<Bound<Object>> bind(torch::Library& library, const char* name) {
  return library.class_<Bound<Object>>(name)
      .def("news",
           [](Self<Object> self) {
             return std::tuple(std::exchange(self->messages, {}), std::exchange(self->fault, {}));
           })
      .def("state_dict",
           [](Self<Object> self) {
             Dict state;
             for (const auto& [key, tensor] : self->object.value().state_dict())
               state.insert(key, tensor);
             return state;
           })
      .def("load_state_dict", [](Self<Object> self, const Dict& given) {
        StateDict state;
        for (const auto& entry : given) state.emplace(entry.key(), entry.value());
        self->object.value().load_state_dict(state);
      });
}

void bind_sentinel(torch::Library& library) {
  bind<Sentinel>(library, "_Sentinel")
      .def(torch::init([](const Texts& names, const Tensors& parameters, const Name& mode,
                          const std::string& rule, const Pair& levels,
                          const std::vector<double>& jump_levels, int64_t window,
                          std::optional<int64_t> warmup, int64_t patience, const Name& group) {
        auto self = c10::make_intrusive<Bound<Sentinel>>();
        self->object.emplace(zipped(names, parameters),
                             SentinelOptions{mode,
                                             rule,
                                             pair_of(levels),
                                             {jump_levels.at(0), jump_levels.at(1)},
                                             window,
                                             warmup,
                                             patience,
                                             Group::named(group),
                                             self->reporter()});
        return self;
      }))
      .def("mode", [](Self<Sentinel> self) { return self->object.value().mode(); })
      .def("join", [](Self<Sentinel> self,
                      const Name& group) { self->object.value().join(Group::named(group)); })
      .def("flush",
           [](Self<Sentinel> self) {
             self->catching([&] {
               self->object.value().flush();
               return true;
             });
           })
      .def("set_step",
           [](Self<Sentinel> self, int64_t step) { self->object.value().set_step(step); })
      .def("observe",
           [](Self<Sentinel> self, const Texts& names, const Tensors& gradients, bool replace) {
             self->object.value().observe(zipped(names, gradients), replace);
           })
      .def("check", [](Self<Sentinel> self, const Gradients& given, std::optional<double> scale,
                       const std::optional<at::Tensor>& scale_tensor) {
        return self->catching([&] {
          const Verdict v = self->object.value().check_gradients(
              unwrapped(given), scale_tensor ? NumberOrTensor(*scale_tensor)
                                : scale      ? NumberOrTensor(*scale)
                                             : NumberOrTensor());
          return Tensors{v.ok, v.warning, v.found_inf, v.health.tensor(), v.record};
        });
      });

  library.def("_verdict_text(Tensor record) -> str",
              [](const at::Tensor& record) { return monitor::describe_verdict(record); });
  library.def("_verdict_cause(Tensor record) -> (str[], int[], float[])",
              [](const at::Tensor& record) {
                using Fields = std::tuple<Texts, std::vector<int64_t>, std::vector<double>>;
                const auto c = Verdict{.record = record}.cause();
                return c ? Fields{{c->level, c->test, c->tensor},
                                  {c->index, c->step, c->rank, c->new_baseline},
                                  {c->value, c->low, c->high}}
                         : Fields();
              });
}

void bind_monitor(torch::Library& library) {
  bind<Monitor>(library, "_Monitor")
      .def(torch::init([](double max_bad_share, int64_t max_bad_steps, const Name& save_to,
                          int64_t max_saves, const Name& group) {
        auto self = c10::make_intrusive<Bound<Monitor>>();
        self->object.emplace(MonitorOptions{max_bad_share, max_bad_steps, save_to, max_saves,
                                            Group::named(group), self->reporter()});
        return self;
      }))
      .def("record",
           [](Self<Monitor> self, const std::string& name, const at::Tensor& health,
              const Texts& names, const Tensors& inputs) {
             self->object.value().record(name, Health(health), zipped(names, inputs));
           })
      .def("step",
           [](Self<Monitor> self) { self->catching([&] { return self->object.value().step(); }); })
      .def("counters", [](Self<Monitor> self) { return dict_of(self->object.value().counters()); });
}

void bind_guard(torch::Library& library) {
  using monitor::StepGuard;
  bind<StepGuard>(library, "_Guard")
      .def(torch::init([](const Texts& names, const Tensors& parameters, const Pair& levels,
                          int64_t patience, const Name& group) {
        auto self = c10::make_intrusive<Bound<StepGuard>>();
        self->object.emplace(zipped(names, parameters),
                             SentinelOptions{.levels = pair_of(levels),
                                             .patience = patience,
                                             .group = Group::named(group),
                                             .reporter = self->reporter()});
        return self;
      }))
      .def("observe",
           [](Self<StepGuard> self, const std::string& name, const at::Tensor& gradient,
              bool replace) {
             self->object.value().sentinel().observe({{name, gradient}}, replace);
           })
      .def("set_step", [](Self<StepGuard> self,
                          int64_t step) { self->object.value().sentinel().set_step(step); })
      .def(
          "judge",
          [](Self<StepGuard> self, const Gradients& given, const std::optional<at::Tensor>& scale) {
            return static_cast<int64_t>(self->object.value().judge(
                unwrapped(given), scale ? NumberOrTensor(*scale) : NumberOrTensor()));
          })
      .def("check_weights",
           [](Self<StepGuard> self, const Texts& names, const Tensors& weights) {
             self->catching([&] {
               self->object.value().check_weights(zipped(names, weights));
               return true;
             });
           })
      .def("conclude",
           [](Self<StepGuard> self, const Tensors& buffers) {
             return self->catching([&] { return self->object.value().conclude(buffers); });
           })
      .def("keep",
           [](Self<StepGuard> self, const Tensors& buffers) { self->object.value().keep(buffers); })
      .def("follow",
           [](Self<StepGuard> self, const Texts& names, const Tensors& parameters) {
             self->object.value().follow(zipped(names, parameters));
           })
      .def("metrics", [](Self<StepGuard> self) { return dict_of(self->object.value().metrics()); });
}

/// A Sentinel's rule and history alone, for the benchmark that replays recorded runs. The columns
/// of `readings` are those of monitor::Readings.
struct Replay : torch::CustomClassHolder {
  monitor::History history;

  Replay(const std::string& rule, int64_t tensors) : history({.rule = rule}) {
    history.fit(tensors, at::kCPU);
  }

  static monitor::Readings columns(const at::Tensor& readings) {
    const Tensors all = readings.unbind(1);
    return {all.at(0), all.at(1), all.at(2), all.at(3), all.at(4)};
  }
};

void bind_replay(torch::Library& library) {
  using Self = const c10::intrusive_ptr<Replay>&;
  library.class_<Replay>("_Replay")
      .def(torch::init<std::string, int64_t>())
      .def("first_real",
           [](Self self, const at::Tensor& readings, const at::Tensor& sites) {
             return self->history.first_real(Replay::columns(readings), sites);
           })
      .def("levels",
           [](Self self, const at::Tensor& readings, const at::Tensor& sites,
              const at::Tensor& first_real) {
             return self->history.assess(Replay::columns(readings), sites, first_real).level;
           })
      .def("advance", [](Self self, const at::Tensor& readings, const at::Tensor& sites,
                         const at::Tensor& level) {
        const monitor::Readings now = Replay::columns(readings);
        const at::Tensor first_real = self->history.first_real(now, sites);
        const monitor::Assessment found = self->history.assess(now, sites, first_real);
        self->history.advance(
            now, sites, first_real,
            {level, now.peak.gt(0).any(), found.misshapen.any(), found.garbled.any()});
      });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rlguard, library) {
  bind_sentinel(library);
  bind_monitor(library);
  bind_guard(library);
  bind_replay(library);
}

}  // namespace rlguard::bindings
