#define RLGUARD_TARGET avx512
#include "backends/cpu/formulas.h"
