// The core of `explain`, for the Python package, which runs the step and names the modules.
#include <torch/custom_class.h>
#include <torch/library.h>

#include "explain/explainer.h"

namespace rlguard::bindings {
namespace {

struct BoundExplainer : torch::CustomClassHolder, explanation::Explainer {
  using Named = c10::Dict<std::string, at::Tensor>;

  BoundExplainer(const Named& parameters, const Named& buffers)
      : Explainer({items(parameters), items(buffers), /*names_modules=*/true}) {}

  static std::vector<NamedTensors::Item> items(const Named& named) {
    std::vector<NamedTensors::Item> all;
    for (const auto& entry : named) all.emplace_back(entry.key(), entry.value());
    return all;
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(rlguard, library) {
  using Self = const c10::intrusive_ptr<BoundExplainer>&;
  library.class_<BoundExplainer>("_Explainer")
      .def(torch::init<BoundExplainer::Named, BoundExplainer::Named>())
      .def("begin_run", [](Self self) { return self->begin_run(); })
      .def("take_loss",
           [](Self self, const at::Tensor& loss) { return self->observer()->take_loss(loss); })
      .def("end_run", [](Self self) { self->end_run(); })
      .def("end_failed_run",
           [](Self self, const std::string& error) { return self->end_failed_run(error); })
      .def("abandon_run", [](Self self) { self->abandon_run(); })
      .def("enter",
           [](Self self, const std::string& module, const std::optional<at::Tensor>& input) {
             if (self->observer()) self->observer()->enter(module, input.value_or(at::Tensor()));
           })
      .def("leave",
           [](Self self, const std::vector<at::Tensor>& outputs) {
             if (self->observer()) self->observer()->leave(outputs);
           })
      .def("answer", [](Self self) {
        const Explanation& a = self->answer();
        return std::tuple(a.kind, a.module, a.operation, a.rows, a.source, a.inputs, a.cause,
                          a.cure);
      });
  library.def("_is_replaying() -> bool", explanation::is_replaying);
  library.def(
      "_explanation_text(str kind, str? module, str operation, int[] rows, str source, str[] "
      "inputs, str cause, str cure) -> str",
      [](const std::string& kind, const std::optional<std::string>& module,
         const std::string& operation, at::IntArrayRef rows, const std::string& source,
         const std::vector<std::string>& inputs, const std::string& cause,
         const std::string& cure) {
        return Explanation{kind, module, operation, rows.vec(), source, inputs, cause, cure}.str();
      });
}

}  // namespace rlguard::bindings
