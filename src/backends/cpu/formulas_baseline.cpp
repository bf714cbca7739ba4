#define RLGUARD_TARGET baseline
#include "backends/cpu/formulas.h"
