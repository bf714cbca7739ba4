"""Refuses, when it is imported, a verl that the adapter does not know."""

import verl

from rlguard._internals import require

RELEASES = ("0.9.0", "0.9.1")

require(
    verl,
    RELEASES,
    {
        "trainer.ppo.core_algos": {"register_policy_loss": "name", "register_adv_est": ""},
        "utils.metric.utils": {"Metric.aggregate_dp": "cls metric_lists"},
    },
)
