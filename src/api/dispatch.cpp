#include "api/dispatch.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/faults.h"

namespace rlguard::api {

std::vector<at::Tensor> call(const char* name, const char* overload,
                             std::vector<c10::IValue> arguments) {
  const ops::CppCaller caller;
  const std::string qualified = std::string("rlguard::") + name;
  c10::Dispatcher::singleton().findSchemaOrThrow(qualified.c_str(), overload).callBoxed(arguments);
  std::vector<at::Tensor> results;
  results.reserve(arguments.size());
  for (c10::IValue& result : arguments) results.push_back(std::move(result).toTensor());
  return results;
}

}  // namespace rlguard::api
