import math

import numpy as np
import pytest
from scipy import stats

from nnunet_lungext.analysis.significance import holm, paired_test


def test_one_seed_each_gives_scipys_paired_tests():
    method, baseline = np.random.default_rng(0).normal((0.62, 0.6), 0.05, (15, 2)).T
    test, peer = paired_test(method[None], baseline[None]), stats.ttest_rel(method, baseline)
    assert (test.p_t, test.p_seeds) == pytest.approx((peer.pvalue, math.nan), nan_ok=True)
    assert test.interval == test.case_interval == pytest.approx(tuple(peer.confidence_interval()))
    assert test.p_wilcoxon == pytest.approx(stats.wilcoxon(method, baseline).pvalue)


def test_seeds_that_lift_all_cases_alike_give_welchs_test_of_the_seeds():
    cases = np.linspace(0.3, 0.8, 30)
    method, baseline = np.array([0.0, 0.05, 0.02]), np.array([0.01, -0.01, 0.0, 0.02])
    test = paired_test(cases + method[:, None], cases + baseline[:, None])
    peer = stats.ttest_ind(method, baseline, equal_var=False)
    assert test.p_t < 1e-9
    assert (test.p_seeds, *test.interval) == pytest.approx((peer.pvalue, *peer.confidence_interval()))


def test_identical_scores_and_single_cases():
    scores = np.array([[0.1, 0.7, 0.3]])
    test = paired_test(scores.repeat(3, axis=0), scores.repeat(2, axis=0))
    assert (test.p_t, test.p_wilcoxon, test.p_seeds, test.interval) == (1, 1, 1, (0, 0))
    assert math.isnan(paired_test(scores[:, :1], scores[:, 1:2]).p_t)


def test_holm_by_hand():
    corrected = holm([0.04, math.nan, 0.01, 0.03, 0.6])
    assert corrected == pytest.approx([0.09, math.nan, 0.04, 0.09, 0.6], nan_ok=True)
