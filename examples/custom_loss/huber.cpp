#include <rlguard/custom_loss.h>

#include "huber.h"

extern const rlguard::CustomLoss<rlguard::math::Huber> huber_loss("huber_loss",
                                                                  {"values", "targets"}, {"delta"},
                                                                  {"linear_share"});
