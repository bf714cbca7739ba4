"""The published comparisons still run, and their judges can tell right from wrong."""

import dataclasses
from collections import Counter

from bench.faults import detection, runs
from bench.hazards import scorecard
from bench.hazards.cases import HAZARDS
from bench.hazards.contestants import CONTESTS


def test_rlguard_is_right_in_every_cell_of_the_scorecard():
    cells = scorecard.play(("rlguard",))
    assert len(cells) > 120
    assert [cell for cell in cells if cell.outcome != scorecard.RIGHT] == []


def test_the_scorecard_sees_a_wrong_value_or_gradient():
    ppo = CONTESTS[0]
    right = ppo.sides["rlguard"]
    for formula, outcome in [
        (lambda b: right(b) * 1.01, scorecard.WRONG),
        (lambda b: right(b) + (b.new - b.new.detach()).mean(), scorecard.WRONG),
        (lambda b: right(b) / 0, scorecard.NONFINITE),
    ]:
        contest = dataclasses.replace(ppo, sides={"rlguard": formula})
        assert scorecard.judge(contest, HAZARDS[0], "rlguard") == outcome


def test_the_default_rule_catches_bit_flips_in_a_real_run():
    tallies = {rule: Counter() for rule in detection.RULES}
    detection.replay(runs.record(runs.small_policy, seed=200, steps=200), tallies)
    caught = {rule: t["flip elements caught"] / t["flip elements"] for rule, t in tallies.items()}
    assert caught["shape"] >= 0.99 > caught["npu_peak"] > caught["finite"]
    assert tallies["shape"]["false alarms"] == 0
