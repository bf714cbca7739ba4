// Includes the file whose kernels are being built. RLGUARD_FORMULAS is its name without ".h".
#pragma once

#define RLGUARD_FORMULA_FILE <RLGUARD_FORMULAS.h>
#include RLGUARD_FORMULA_FILE
