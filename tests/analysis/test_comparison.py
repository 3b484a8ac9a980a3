import json
import math
import shutil
import subprocess

import numpy as np
import pytest
from markdown_it import MarkdownIt
from markupsafe import Markup
from PIL import Image
from scipy import stats
from support.predictions import boxes, save

from nnunet_lungext.analysis.comparison import compare
from nnunet_lungext.analysis.evaluation import evaluate
from nnunet_lungext.cli.main import main
from nnunet_lungext.errors import LungextError, UsageError
from nnunet_lungext.spreadsheet import read_csv, write_csv

BASE = np.random.default_rng(0).uniform(0.4, 0.8, 20)
DICE = {"metrics": ["dice"]}


def noise(seed):
    return np.random.default_rng(seed).normal(0, 0.02, 20)


def store(folder, dice, first_case=0, truth_ml=5.0, label="1", **summary):
    """Writes an evaluation in version 1 of the format, which every release must read."""
    folder.mkdir(parents=True)
    columns = {"label": label, "dice": dice, "nsd": dice, "hd95_mm": np.subtract(1, dice), "truth_ml": truth_ml}
    columns["false_positives"] = np.equal(dice, 0) * 1
    rows = [
        {"case": f"{first_case + index:03}", **dict(zip(columns, cells, strict=True))}
        for index, cells in enumerate(zip(*np.broadcast_arrays(*columns.values()), strict=True))
    ]
    write_csv(folder / "cases.csv", list(rows[0]), rows)
    header = {"format": "lungext evaluation", "version": 1, "tolerance_mm": 3.0, "cases": len(rows)}
    (folder / "summary.json").write_text(json.dumps(header | summary))
    return folder


def store_seeds(directory, dice):
    """Writes three evaluations with negligible variance between them, and the mean `dice`."""
    for seed in range(3):
        store(directory / f"seed{seed}", dice + (seed - 1) * 1e-4)
    return directory


def test_the_command_tells_gains_from_noise(tmp_path, capsys):
    gains = {"base": 0, "same": 0, "good": 0.1, "bad": -0.1}
    scores = {}
    for index, (name, gain) in enumerate(gains.items()):
        scores[name] = np.array([BASE + gain + noise(1 + 3 * index + seed) for seed in range(3)])
        for seed, dice in enumerate(scores[name]):
            store(tmp_path / name / f"seed{seed}", dice)
    command = ["compare", *(str(tmp_path / name) for name in gains), "--metrics", "dice", "hd95_mm"]
    for _ in range(2):
        assert main([*command, "-o", str(tmp_path / "out")]) == 0

    rows = read_csv(tmp_path / "out/comparison.csv")
    assert [row["verdict"] for row in rows] == ["baseline", "within noise", "better", "worse"] * 2
    peer = stats.ttest_rel(scores["good"].mean(axis=0), scores["base"].mean(axis=0))
    expected = {
        "mean": scores["good"].mean(),
        "sd_cases": scores["good"].mean(axis=0).std(ddof=1),
        "sd_seeds": scores["good"].mean(axis=1).std(ddof=1),
        "difference": scores["good"].mean() - scores["base"].mean(),
        "ci_cases_low": peer.confidence_interval().low,
        "p_t": peer.pvalue,
        "p_wilcoxon_holm": 3 * 2 / 2**20,
        "cases_better": 20,
        "cases_worse": 0,
    }
    assert {key: float(rows[2][key]) for key in expected} == pytest.approx(expected, rel=1e-6, abs=0)
    assert "The difference between same and base is within noise in: Dice; HD95 (mm)." in capsys.readouterr().out
    colours = {colour for _, colour in Image.open(tmp_path / "out/comparison.png").convert("RGB").getcolors(10**6)}
    assert {(0x00, 0x72, 0xB2), (0xD5, 0x5E, 0x00)} <= colours


def test_a_gain_from_one_lucky_seed_is_within_noise(tmp_path):
    groups = {
        name: [store(tmp_path / f"{name}{seed}", BASE + lift + noise(seed) / 10) for seed, lift in enumerate(lifts)]
        for name, lifts in {"base": (0, 0.01, -0.01), "lucky": (0, -0.01, 0.12)}.items()
    }
    row = compare(groups, **DICE).rows[1]
    assert max(row.p_holm[:2]) < 0.001
    assert row.verdict == "within noise"


@pytest.mark.parametrize(("cases", "verdict"), [(1, "too few cases"), (5, "too few cases"), (6, "too few seeds")])
def test_too_few_cases_and_single_seeds_are_said(tmp_path, cases, verdict):
    result = compare([store(tmp_path / "a", BASE[:cases]), store(tmp_path / "b", BASE[:cases] + 0.1)], **DICE)
    assert result.rows[1].verdict == verdict
    assert ("needs up to 6 cases" in result.markdown()) == (cases < 6)
    assert "One seed only: a, b." in result.markdown()


@pytest.mark.parametrize(("noise_scale", "models"), [(0, []), (0.01, ["same"])], ids=["scores", "model"])
def test_compare_counts_evaluations_of_one_model_as_one_seed(tmp_path, noise_scale, models):
    copies = [store(tmp_path / f"copy{seed}", BASE + noise_scale * noise(seed), models=models) for seed in range(3)]
    seeds = [store(tmp_path / f"seed{seed}", BASE + 0.1 + noise(seed), models=[str(seed)]) for seed in range(3)]
    result = compare({"copies": copies, "seeds": seeds}, **DICE)
    assert [(row.seeds, row.verdict) for row in result.rows] == [(1, "baseline"), (3, "too few seeds")]
    assert "One seed only: copies. " in result.markdown()


def test_seven_cases_can_show_a_gain_in_the_first_metric_whatever_else_is_listed(tmp_path):
    gains = {"base": 0, "good": 0.1 + noise(1), "same": noise(2)}
    folders = [store_seeds(tmp_path / name, (BASE + gain)[:7]) for name, gain in gains.items()]
    result = compare(folders, metrics=["dice", "nsd", "hd95_mm"])
    tested = [row.record() for row in result.rows if row.test]
    assert [row["verdict"] for row in tested] == ["better", "within noise", *["too few cases", "within noise"] * 2]
    assert [(row["p_wilcoxon_holm"], row["cases_better"]) for row in tested[::2]] == [(2 / 64, 7), *[(4 / 64, 7)] * 2]
    assert "for 2 comparison(s) in Dice and 4 in the other metrics" in result.markdown()
    assert "needs up to 8 cases" in result.markdown()


def test_tests_that_point_opposite_ways_do_not_make_a_gain(tmp_path):
    base, gain = np.full(200, 0.3), np.r_[np.full(35, 0.6), np.full(165, -0.01)]
    assert stats.wilcoxon(gain, alternative="less").pvalue < 0.001
    assert stats.ttest_1samp(gain, 0, alternative="greater").pvalue < 0.001
    evaluations = [store_seeds(tmp_path / "a", base), store_seeds(tmp_path / "b", base + gain)]
    assert compare(evaluations, **DICE).rows[1].verdict == "mixed"


def test_healthy_scans_raise_no_mean_and_hide_no_false_alarm(tmp_path):
    careful = store(tmp_path / "careful", [0.5, math.nan, math.nan], truth_ml=[5, 0, 0])
    eager = store(tmp_path / "eager", [0.6, 0, math.nan], truth_ml=[5, 0, 0])
    assert [line[:4] for line in compare([careful, eager], tmp_path / "out", **DICE).table()[1:]] == [
        ["Dice, scans with a lesion", "careful", "1", "0.500 ± n/a"],
        ["Dice, scans with a lesion", "eager", "1", "0.600 ± n/a"],
        ["False positives per scan, scans without a lesion", "careful", "2", "0.00 ± 0.00"],
        ["False positives per scan, scans without a lesion", "eager", "2", "0.50 ± 0.71"],
    ]


def test_a_metric_that_no_case_has_is_shown_as_such(tmp_path):
    result = compare([store(tmp_path / name, [math.nan] * 3, truth_ml=0) for name in "ab"], tmp_path / "out", **DICE)
    assert result.table()[2][1:4] == ["b", "0", "n/a ± n/a"]


def test_names_seeds_and_folds_from_the_command_line(tmp_path):
    for fold in (0, 1):
        store(tmp_path / f"lr=1/fold_{fold}", BASE[10 * fold : 10 * fold + 10], first_case=10 * fold)
    first, second = store(tmp_path / "x/eval", BASE), store(tmp_path / "y/eval", BASE + 0.01)
    rows = compare([tmp_path / "lr=1", f"mine={first}", f"mine={second}"], **DICE).rows
    assert [(row.method, row.seeds, row.cases) for row in rows] == [("lr=1", 1, 20), ("mine", 2, 20)]
    assert [row.method for row in compare([first, second], **DICE).rows] == ["x", "y"]
    rows = compare([f"lr=1={tmp_path}/lr=1", f"lr=2={first}"], **DICE).rows
    assert [row.method for row in rows] == ["lr=1", "lr=2"]
    assert [row.seeds for row in compare({"a": first, "b": str(second)}, **DICE).rows] == [1, 1]
    with pytest.raises(LungextError, match=r"^typo is not a folder"):
        compare([first, "mine=typo"])
    for arguments in ([first], [first, first], [f"a={first}", f"a={first}", second]):
        with pytest.raises(UsageError, match=r"at least two|twice"):
            compare(arguments, **DICE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"first_case": 1}, "only one has 000, 020"),
        ({"truth_ml": 6.0}, "different true masks of 000"),
        ({"tolerance_mm": 1}, "same --tolerance"),
        ({"label": "2"}, "lacks label 2; it has 1"),
        ({"version": 2}, "later release"),
        ({"format": None}, "not a finished evaluation"),
        ({"cases": 21}, "does not hold the 21 cases"),
    ],
)
def test_evaluations_that_cannot_be_paired_are_refused(tmp_path, change, message):
    with pytest.raises(LungextError, match=message):
        compare([store(tmp_path / "a", BASE), store(tmp_path / "b", BASE, **change)], metrics=["nsd"])


def test_names_stay_text_in_every_format(tmp_path):
    name = r"=a|b <i>_c_</i> *50%* & $\frac$ [x](y)"
    compare({"base": [store(tmp_path / "a", BASE)], name: [store(tmp_path / "b", BASE - 0.1)]}, tmp_path, **DICE)
    assert f"1,dice,'{name}," in (tmp_path / "comparison.csv").read_text()
    html = MarkdownIt("commonmark").enable("table").render((tmp_path / "comparison.md").read_text(encoding="utf-8"))
    assert f"<td>{Markup.escape(name)}</td>" in html
    latex = (tmp_path / "comparison.tex").read_text(encoding="utf-8")
    assert r"\_c\_\textless{}/i\textgreater{} {*}50\%{*} \& \$\textbackslash{}frac\$" in latex
    assert "$-$0.100 ($-$0.100 to $-$0.100)" in latex


@pytest.mark.parametrize("name", ["+ FSFM", "- TADC", "2) RCTE", "3. LMSA", "> 1 mm"])
def test_a_sentence_that_starts_with_a_name_is_no_list(tmp_path, name):
    result = compare({"base": store_seeds(tmp_path / "a", BASE), name: store_seeds(tmp_path / "b", BASE + 0.1)}, **DICE)
    assert f"<p>{Markup.escape(name)} is better than base" in MarkdownIt("commonmark").render(result.markdown())


def test_the_latex_table_compiles_and_fits_the_page(tmp_path):
    if not shutil.which("pdflatex") or subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).returncode:
        pytest.skip("pdfLaTeX with booktabs is not installed")
    names = ["nnUNetTrainerLungSupervised", "[x] *50%* & $\\a$ <é>_1 ~^#{`", "λ=0.1 --ω"]
    seeds = {
        name: [store(tmp_path / f"{index}/{seed}", BASE + noise(seed)) for seed in (1, 2)]
        for index, name in enumerate(names)
    }
    latex = compare(seeds, **DICE).latex()
    assert r"$\lambda$=0.1 -{}-$\omega$ & 20 & 2 &" in latex
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\noindent"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{latex}\\end{{document}}\n", encoding="utf-8")
    run = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], cwd=tmp_path, capture_output=True)
    assert run.returncode == 0, run.stdout
    assert b"Overfull" not in run.stdout


def test_what_evaluate_writes_can_be_compared(tmp_path):
    for name, width in (("truth", 4), ("half", 2), ("whole", 4)):
        for case in ("007", "=NA"):
            save(tmp_path / name / f"{case}.nii.gz", boxes((2, 2, 6), (1, np.s_[..., :width])))
    for name in ("half", "whole"):
        evaluate(tmp_path / "truth", tmp_path / name, tmp_path / name / "scores")
    row = compare([tmp_path / "half/scores", tmp_path / "whole/scores"]).rows[1]
    assert (row.method, row.metric, row.difference) == ("whole", "dice", pytest.approx(1 / 3))
