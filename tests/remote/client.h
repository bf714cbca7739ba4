#pragma once

#include "backends/common/backend.h"

namespace rlguard::test::remote {

/// The kernels of the server that the shell command in RLGUARD_REMOTE starts; null if there is
/// none.
const kernels::Backend* backend();

}  // namespace rlguard::test::remote
