#pragma once

#include <vector>

#include "rlguard/types.h"

namespace rlguard {

struct ScreenOptions {
  std::string on_nonfinite = "guard";
  Offsets offsets = std::nullopt;
};

struct Screened {
  at::Tensor valid;
  Health health;
};

/// The kept positions where each of up to 8 tensors is finite: what a loss on them will use, to be
/// counted before a collective. Tensors after the first may hold a value per row.
RLGUARD_API Screened screen(const std::vector<at::Tensor>& tensors, const Mask& mask = {},
                            const ScreenOptions& options = {});

}  // namespace rlguard
