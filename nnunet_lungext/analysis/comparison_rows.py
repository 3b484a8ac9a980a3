"""The rows of a comparison: which cases each one covers, and its verdict."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnunet_lungext.analysis.metrics import METRICS
from nnunet_lungext.analysis.runs import Run
from nnunet_lungext.analysis.significance import ALPHA, PairedTest, cases_needed, holm, paired_test

BETTER, WORSE, MIXED, NOISE, TOO_FEW = "better", "worse", "mixed", "within noise", "too few cases"
TOO_FEW_SEEDS = "too few seeds"
ALL, WITH_LESION, WITHOUT_LESION = "all", "with a lesion", "without a lesion"
FALSE_ALARMS = "false_positives"


@dataclass(frozen=True)
class Row:
    """One method under one label and metric. The baseline's row has no test."""

    label: str
    metric: str
    scans: str
    """Which cases it covers: all, or those whose truth has a lesion, or those whose truth has none."""
    method: str
    scores: np.ndarray
    """A row for each seed and a column for each case."""
    test: PairedTest | None
    primary: bool
    """Whether it shows the first metric, which is corrected on its own."""
    tests: int = 0
    """How many comparisons its p-values are corrected for."""
    p_holm: tuple[float, ...] = (math.nan,) * 3
    """Corrected p-values: paired t-test, Wilcoxon test, and the test that counts seeds too."""
    verdict: str = "baseline"

    @property
    def seeds(self) -> int:
        return self.scores.shape[0]

    @property
    def cases(self) -> int:
        return self.scores.shape[1]

    @property
    def difference(self) -> float:
        return float(self.test.differences.mean()) if self.test and self.cases else math.nan

    @property
    def gains(self) -> np.ndarray:
        """Each case's difference from the baseline, signed so that more is better."""
        return self.test.differences * (1 if METRICS[self.metric].perfect else -1) if self.test else np.zeros(0)

    @property
    def p_raw(self) -> tuple[float, ...]:
        return (self.test.p_t, self.test.p_wilcoxon, self.test.p_seeds) if self.test else (math.nan,) * 3

    def record(self) -> dict[str, str | float]:
        """Returns the row of `comparison.csv`."""
        test, nothing = self.test, (math.nan,) * 2
        return {
            "label": self.label,
            "metric": self.metric,
            "method": self.method,
            "scans": self.scans,
            "seeds": self.seeds,
            "cases": self.cases,
            "mean": float(self.scores.mean()) if self.cases else math.nan,
            "sd_cases": float(self.scores.mean(axis=0).std(ddof=1)) if self.cases > 1 else math.nan,
            "sd_seeds": float(self.scores.mean(axis=1).std(ddof=1)) if self.cases and self.seeds > 1 else math.nan,
            "difference": self.difference,
            "cases_better": int((self.gains > 0).sum()) if test else math.nan,
            "cases_worse": int((self.gains < 0).sum()) if test else math.nan,
            **dict(zip(("ci_low", "ci_high"), test.interval if test else nothing, strict=True)),
            **dict(zip(("ci_cases_low", "ci_cases_high"), test.case_interval if test else nothing, strict=True)),
            **dict(zip(("p_t", "p_wilcoxon", "p_seeds"), self.p_raw, strict=True)),
            **dict(zip(("p_t_holm", "p_wilcoxon_holm", "p_seeds_holm"), self.p_holm, strict=True)),
            "corrected_for": self.tests if test else math.nan,
            "verdict": self.verdict,
        }


def tabulate(methods: Mapping[str, Sequence[Run]], labels: Sequence[str], metrics: Sequence[str]) -> list[Row]:
    """Returns the judged rows of each label, metric and method. The first method is the baseline."""
    rows = [row for label in labels for row in _rows_of_label(methods, label, metrics)]
    # With the 7 to 10 test cases of many datasets, one correction over all metrics would leave nothing significant.
    families = {primary: _judge([row for row in rows if row.primary == primary]) for primary in (True, False)}
    return [next(families[row.primary]) for row in rows]


def _rows_of_label(methods: Mapping[str, Sequence[Run]], label: str, metrics: Sequence[str]) -> Iterator[Row]:
    first = next(iter(methods.values()))[0].scores[label]
    cases = sorted(first)
    has_lesion = np.array([first[case]["truth_ml"] > 0 for case in cases])
    covered = {ALL: np.ones(len(cases), bool), WITH_LESION: has_lesion, WITHOUT_LESION: ~has_lesion}
    # A run that rightly finds nothing has no Dice to pair, and granting it 1 would flatter its mean. So scans without a
    # lesion get rows of their own, in which false alarms stay in sight.
    parts = [(name, WITH_LESION if METRICS[name].needs_lesion and not has_lesion.all() else ALL) for name in metrics]
    if any(scans == WITH_LESION for _, scans in parts):
        parts.append((FALSE_ALARMS, WITHOUT_LESION))
    for metric, scans in parts:
        scores = [
            np.array([[run.scores[label][case][metric] for case in cases] for run in runs]) for runs in methods.values()
        ]
        kept = covered[scans] & ~np.isnan(np.concatenate(scores)).any(axis=0)
        for method, values in zip(methods, scores, strict=True):
            test = None if values is scores[0] else paired_test(values[:, kept], scores[0][:, kept])
            yield Row(label, metric, scans, method, values[:, kept], test, primary=(metric, scans) == parts[0])


def _judge(family: Sequence[Row]) -> Iterator[Row]:
    """Corrects each kind of p-value over the rows, and calls a difference real only if all kinds agree."""
    corrected = zip(*map(holm, zip(*(row.p_raw for row in family), strict=True)), strict=True)
    tests = sum(not math.isnan(row.p_raw[0]) for row in family)
    for row, p_holm in zip(family, corrected, strict=True):
        p_t, p_wilcoxon, p_seeds = p_holm
        if row.test is None:
            yield row
            continue
        if p_t >= ALPHA or p_seeds >= ALPHA:
            verdict = NOISE
        elif not p_wilcoxon < ALPHA:
            verdict = TOO_FEW if row.cases < cases_needed(tests) else NOISE
        elif math.isnan(p_seeds):
            verdict = TOO_FEW_SEEDS
        elif row.test.ranks_oppose_mean:
            verdict = MIXED
        else:
            verdict = BETTER if row.gains.mean() > 0 else WORSE
        yield replace(row, tests=tests, p_holm=p_holm, verdict=verdict)
