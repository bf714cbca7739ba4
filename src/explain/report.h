#pragma once

#include "explain/comparison.h"
#include "explain/observer.h"
#include "rlguard/explain.h"

namespace rlguard::explanation {

/// `origin` is one of `trace`, and `examined` is the run that kept evidence.
Explanation report(const Origin& origin, const Trace& trace, const Trace& examined,
                   const Model& model);
Explanation report(const Difference& difference);

}  // namespace rlguard::explanation
