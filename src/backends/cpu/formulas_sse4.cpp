#define RLGUARD_TARGET sse4
#include "backends/cpu/formulas.h"
