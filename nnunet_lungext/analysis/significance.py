"""Tests whether two methods differ by more than the choice of cases and of seeds explains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

ALPHA = 0.05
# Means over seeds differ in their last bits, which a rank test would take for differences and for broken ties.
_DECIMALS = 12


@dataclass(frozen=True)
class PairedTest:
    """A method minus the baseline. Intervals and p-values are two-sided, and NaN for a single case."""

    differences: np.ndarray
    """For each case, between the means over seeds."""
    interval: tuple[float, float]
    """95% confidence interval of the mean difference, for new cases, and for new seeds of a method with several."""
    case_interval: tuple[float, float]
    """The paired t-test's interval: for new cases, but these very models."""
    p_t: float
    p_wilcoxon: float
    p_seeds: float
    """The t-test that goes with `interval`. NaN if a method has one seed, whose variance is unknown."""

    @property
    def ranks_oppose_mean(self) -> bool:
        """Whether Wilcoxon's test points the other way, as when a few large gains outweigh many small losses."""
        changed = self.differences[self.differences != 0]
        return bool(np.sign(changed) @ stats.rankdata(np.abs(changed)) * changed.sum() < 0)


def paired_test(method: np.ndarray, baseline: np.ndarray) -> PairedTest:
    """Compares two arrays of scores, each with a row for each seed and a column for each case.

    A lucky seed lifts every case at once, which a test over cases takes for a real gain. So the variance between
    seeds is added to that over cases, as in a two-way random-effects model, with Satterthwaite's degrees of freedom.
    """
    differences = np.round(method.mean(axis=0) - baseline.mean(axis=0), _DECIMALS)
    cases = len(differences)
    if cases < 2:
        return PairedTest(differences, (math.nan, math.nan), (math.nan, math.nan), math.nan, math.nan, math.nan)
    over_cases = differences.var(ddof=1) / cases
    case_interval, p_t = _t_test(differences.mean(), [(over_cases, cases - 1)])
    seeded = [scores for scores in (method, baseline) if len(scores) > 1]
    # Noise that belongs to neither a seed nor a case shows in both spreads, and must be counted only once.
    noise = [_residual_variance(scores) / scores.size for scores in seeded]
    parts = [(max(0.0, over_cases - sum(noise)), cases - 1)] + [
        (max(least, scores.mean(axis=1).var(ddof=1) / len(scores)), len(scores) - 1)
        for scores, least in zip(seeded, noise, strict=True)
    ]
    interval, p_seeds = _t_test(differences.mean(), parts)
    if len(seeded) < 2:
        p_seeds = math.nan
    p_wilcoxon = float(stats.wilcoxon(differences).pvalue) if differences.any() else 1.0
    return PairedTest(differences, interval, case_interval, p_t, p_wilcoxon, p_seeds)


def cases_needed(tests: int) -> int:
    """Returns the fewest cases with which Wilcoxon's test can pass a correction for so many tests."""
    # Its smallest p-value, when all n cases point the same way, is 2 / 2^n.
    return math.floor(math.log2(2 * max(1, tests) / ALPHA)) + 1


def holm(p_values: Sequence[float]) -> list[float]:
    """Returns p-values corrected by Holm's step-down method. A NaN stays, and is not counted as a test."""
    p = np.array(p_values, float)
    order = np.argsort(p)[: np.count_nonzero(~np.isnan(p))]
    p[order] = np.minimum(1, np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)))
    return p.tolist()


def _residual_variance(scores: np.ndarray) -> float:
    seeds, cases = scores.shape
    residuals = scores - scores.mean(axis=0) - scores.mean(axis=1, keepdims=True) + scores.mean()
    return float((residuals**2).sum()) / ((seeds - 1) * (cases - 1))


def _t_test(mean: float, parts: Sequence[tuple[float, int]]) -> tuple[tuple[float, float], float]:
    """Returns the interval and p-value of a mean whose variance is a sum of (variance, degrees of freedom) parts."""
    variance = sum(part for part, _ in parts)
    if not round(variance, 2 * _DECIMALS):
        return (float(mean), float(mean)), 0.0 if mean else 1.0
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)
    if any(degrees == 1 for _, degrees in parts):
        # Two seeds often agree by chance. Satterthwaite's formula then discounts their single degree of freedom, and
        # rejects up to 10% of true null hypotheses. The variance-weighted harmonic mean is lower.
        freedom = variance / sum(part / degrees for part, degrees in parts)
    half_width = stats.t.isf(ALPHA / 2, freedom) * math.sqrt(variance)
    p = 2 * stats.t.sf(abs(mean) / math.sqrt(variance), freedom)
    return (float(mean - half_width), float(mean + half_width)), float(p)
