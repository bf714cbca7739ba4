#define RLGUARD_TARGET avx2
#include "backends/cpu/formulas.h"
