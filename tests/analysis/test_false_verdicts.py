"""Simulates methods without a true difference, whose trained models differ by chance."""

import numpy as np
import pytest

from nnunet_lungext.analysis.comparison_rows import BETTER, WORSE, tabulate
from nnunet_lungext.analysis.runs import Run

TRIAL_COUNT, CASE_COUNT = 150, 60


def simulate_runs(random, difficulty, seed_count, fold_count, model_sd):
    """Returns a run per seed. Each fold's model shifts all of its cases alike, by a normal offset of `model_sd`."""
    offsets = random.normal(0, model_sd, (seed_count, fold_count)).repeat(CASE_COUNT // fold_count, axis=1)
    return [
        Run("", 3, {"1": {str(case): {"dice": dice, "truth_ml": 1} for case, dice in enumerate(scores)}}, frozenset())
        for scores in difficulty + offsets + random.normal(0, 0.04, offsets.shape)
    ]


def simulate_rates(seed_counts, fold_count=1, model_sds=(0.03, 0.03), gain=0.0, trial_count=TRIAL_COUNT):
    """Returns the fractions of trials with a verdict of better or worse, and with a significant t-test over cases."""
    random, rows = np.random.default_rng(0), []
    for _ in range(trial_count):
        difficulty = random.normal(0.6, 0.15, CASE_COUNT)
        methods = {
            str(index): simulate_runs(random, difficulty + index * gain, seed_count, fold_count, model_sd)
            for index, (seed_count, model_sd) in enumerate(zip(seed_counts, model_sds, strict=True))
        }
        rows.append(tabulate(methods, ["1"], ["dice"])[1])
    return np.mean([(row.verdict in (BETTER, WORSE), row.test.p_t < 0.05) for row in rows], axis=0)


@pytest.mark.parametrize(("seed_counts", "fold_count"), [((1, 1), 1), ((1, 3), 1), ((3, 1), 1), ((1, 1), 5)])
def test_tabulate_gives_no_verdict_on_one_seed(seed_counts, fold_count):
    verdict_rate, t_test_rate = simulate_rates(seed_counts, fold_count, trial_count=30)
    assert verdict_rate == 0
    assert t_test_rate > 0.2


@pytest.mark.parametrize(
    ("seed_counts", "fold_count", "model_sds"),
    [((3, 3), 1, (0.03, 0.03)), ((3, 3), 5, (0.03, 0.03)), ((2, 3), 1, (0.04, 0.005))],
)
def test_tabulate_keeps_the_false_verdict_rate_with_several_seeds(seed_counts, fold_count, model_sds):
    verdict_rate, t_test_rate = simulate_rates(seed_counts, fold_count, model_sds)
    # 5%, and one standard error of the simulation.
    assert verdict_rate < 0.07
    assert t_test_rate > 0.3


def test_tabulate_detects_a_true_gain_with_three_seeds():
    assert simulate_rates((3, 3), gain=0.12, trial_count=30)[0] > 0.8
