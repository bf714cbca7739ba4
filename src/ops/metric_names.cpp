#include "ops/metric_names.h"

namespace rlguard::ops {
namespace {

void append(std::vector<std::string>& names, const std::string& prefix,
            std::initializer_list<const char*> suffixes) {
  for (const char* suffix : suffixes) names.push_back(prefix + suffix);
}

void append_veto(std::vector<std::string>& names) {
  append(names, "rollout_corr/rollout_is_",
         {"veto_fraction?veto", "catastrophic_token_fraction?veto"});
}

}  // namespace

std::vector<std::string> metric_names(std::string_view operation) {
  if (operation == "policy_loss") return {"pg_clipfrac", "pg_clipfrac_lower", "ppo_kl"};
  if (operation == "value_loss") return {"vf_clipfrac"};
  std::vector<std::string> names;
  if (operation == "rollout_correction") {
    append(
        names, "rollout_corr/rollout_is_",
        {"batch_norm_factor?normalize", "mean", "std", "max", "min", "eff_sample_size",
         "ratio_fraction_high", "ratio_fraction_low", "seq_mean", "seq_std", "seq_max", "seq_min",
         "seq_max_deviation", "seq_fraction_high", "seq_fraction_low", "oob_ratio?band"});
    append(names, "rollout_corr/rollout_rs_",
           {"masked_fraction?reject", "seq_masked_fraction?reject"});
    append_veto(names);
  }
  if (operation == "rollout_metrics") {
    append(names, "training/rollout_",
           {"probs_diff_valid", "probs_diff_max", "probs_diff_mean", "probs_diff_std",
            "actor_probs_pearson_corr"});
    append(names, "rollout_corr/",
           {"training_log_ppl", "training_ppl", "rollout_log_ppl", "rollout_ppl", "log_ppl_diff",
            "log_ppl_abs_diff", "log_ppl_diff_max", "log_ppl_diff_min", "ppl_ratio", "chi2_seq",
            "kl", "k3_kl", "chi2_token"});
    append_veto(names);
    append(names, "rollout_corr/nonfinite_", {"token_fraction", "seq_fraction"});
  }
  return names;
}

}  // namespace rlguard::ops
