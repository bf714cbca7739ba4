#pragma once

#include "rlguard/custom_loss.h"

namespace rlguard::ops {

/// A definition lives for ever.
struct DefinedLoss : LossDefinition {
  int64_t id;  ///< The same in every process, since a compiled graph may be cached with it.
  int fault_log = 0;
  /// Said when it is used, since an error while a library loads would end the process.
  std::string mistake;
};

/// The newest of that name. It throws if there is none, or if it has a mistake.
const DefinedLoss& find_loss(const std::string& name);

}  // namespace rlguard::ops
