// Everything that the demo prints about its runs.
#pragma once

#include <string_view>

#include "trainer.h"

namespace demo {

struct Comparison {
  Run clean;     ///< Textbook formulas, no faults.
  Run textbook;  ///< Textbook formulas, faults.
  Run guarded;   ///< rlguard, the same faults.
};

void print_progress(const Checkpoint& checkpoint);
void print_curves(const Comparison& runs);
void print_fate(std::string_view name, const Run& run, const Schedule& schedule);
void print_findings(const Run& run, const Schedule& schedule);
void print_single_fault(const FaultKind& kind, const Run& textbook, const Run& guarded);
void print_times(std::string_view work, const Microseconds& times);

}  // namespace demo
