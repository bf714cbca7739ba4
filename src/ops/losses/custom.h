#pragma once

#include "rlguard/custom_loss.h"

namespace rlguard::ops {

/// The same in every process, since a compiled graph may be cached with it.
int64_t id_of_loss(std::string_view name);

/// Null if there is none. A definition lives for ever.
const LossDefinition* find_loss(int64_t id);

}  // namespace rlguard::ops
