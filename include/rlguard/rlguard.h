// The whole public API. `rlguard/format.h` adds fmt support.
#pragma once

#include "rlguard/advantages.h"
#include "rlguard/densities.h"
#include "rlguard/gradients.h"
#include "rlguard/health.h"
#include "rlguard/log_ratio.h"
#include "rlguard/losses.h"
#include "rlguard/monitor.h"
#include "rlguard/normalize.h"
#include "rlguard/ranks.h"
#include "rlguard/rollout.h"
#include "rlguard/running_stats.h"
#include "rlguard/screen.h"
#include "rlguard/sentinel.h"
#include "rlguard/statistics.h"
#include "rlguard/temperature.h"
#include "rlguard/vocabulary.h"
