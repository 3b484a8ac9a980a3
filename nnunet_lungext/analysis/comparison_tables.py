"""The result of a comparison, and its tables in Markdown, CSV and LaTeX."""

import math
import re
import textwrap
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from nnunet_lungext.analysis.comparison_rows import ALL, BETTER, MIXED, NOISE, TOO_FEW, TOO_FEW_SEEDS, WORSE, Row
from nnunet_lungext.analysis.metrics import METRICS
from nnunet_lungext.analysis.significance import ALPHA, cases_needed
from nnunet_lungext.spreadsheet import write_csv

SIGNATURES = {
    "comparison.md": "# Comparison with ",
    "comparison.csv": "label,metric,method",
    "comparison.tex": "% Written by lungext compare",
    "comparison.png": "lungext compare",
}
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi mathit{o} pi rho varsigma sigma tau "
    "upsilon phi chi psi omega"
)
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    # pdfLaTeX stops at a Greek letter, and ablations are named after them.
    **{chr(code): f"$\\{name}$" for code, name in enumerate(_GREEK.split(), ord("\N{GREEK SMALL LETTER ALPHA}"))},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    # After a line break, LaTeX reads these as its options.
    "[": "{[}",
    "*": "{*}",
}


@dataclass(frozen=True)
class Comparison:
    rows: list[Row]
    tolerance_mm: float

    @property
    def baseline(self) -> str:
        return self.rows[0].method

    def title(self, row: Row) -> str:
        """Returns the name of a row's metric, with its label if there are several and its scans if not all."""
        title = f"NSD at {self.tolerance_mm:g} mm" if row.metric == "nsd" else METRICS[row.metric].title
        if len({other.label for other in self.rows}) > 1:
            title += f", label {row.label}"
        return title if row.scans == ALL else f"{title}, scans {row.scans}"

    def findings(self) -> list[str]:
        """Returns one plain sentence for each method and verdict."""
        groups: dict[tuple[str, str], list[str]] = {}
        for row in self.rows:
            if row.test:
                groups.setdefault((row.method, row.verdict), []).append(self.title(row))
        wording = {
            BETTER: "{} is better than {} in: {}.",
            WORSE: "{} is worse than {} in: {}.",
            NOISE: "The difference between {} and {} is within noise in: {}.",
            MIXED: "The difference between {} and {} points one way in the mean and the other in most cases in: {}.",
            TOO_FEW: "There are too few cases to tell {} from {} in: {}.",
            TOO_FEW_SEEDS: "The trained models of {} and {} differ, but one seed cannot show that the methods do, "
            "in: {}.",
        }
        return [
            wording[verdict].format(method, self.baseline, "; ".join(titles))
            for (method, verdict), titles in groups.items()
        ]

    def notes(self) -> list[str]:
        """Returns what a reader of the table must know."""
        tests = {row.primary: row.tests for row in self.rows if row.test}
        notes = [
            "Mean ± SD is over cases, after averaging the seeds. A difference counts only if all its p-values are "
            f"below {ALPHA}. They are Holm-corrected for {tests[True]} comparison(s) in "
            f"{METRICS[self.rows[0].metric].title}"
            + (f" and {tests[False]} in the other metrics" if False in tests else "")
            + ". The intervals are not corrected."
        ]
        if short := [row for row in self.rows if row.test and row.cases < cases_needed(row.tests)]:
            notes.append(
                f"Wilcoxon's test needs up to {max(cases_needed(row.tests) for row in short)} cases for this many "
                f"comparisons, so no difference could count in: {'; '.join(dict.fromkeys(map(self.title, short)))}."
            )
        if single := list(dict.fromkeys(row.method for row in self.rows if row.seeds == 1)):
            notes.append(
                f"One seed only: {', '.join(single)}. Folds of a cross-validation, and evaluations of the same model, "
                "count as one seed. The intervals omit the variation between these methods' seeds, and a verdict needs "
                "it: train each method with three seeds."
            )
        return notes

    def table(self) -> list[list[str]]:
        """Returns the rounded cells, starting with the header. Columns about seeds appear only with several."""
        with_seeds = any(row.seeds > 1 for row in self.rows)
        cells = [self._cells(row) for row in self.rows]
        columns = [column for column in cells[0] if with_seeds or "seeds" not in column.lower()]
        return [columns, *([line[column] for column in columns] for line in cells)]

    def markdown(self) -> str:
        header, *body = ([_markdown(cell) for cell in line] for line in self.table())
        widths = [max(3, *map(len, column)) for column in zip(header, *body, strict=True)]
        lines = [header, ["-" * width for width in widths], *body]
        table = "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
        paragraphs = map(_markdown, self.findings() + self.notes())
        return "\n\n".join([SIGNATURES["comparison.md"] + _markdown(self.baseline), table, *paragraphs]) + "\n"

    def latex(self) -> str:
        """Returns the table with the metrics as headings, shrunk to the width of the text if it is wider."""
        (_, *header), *body = self.table()
        stacked = (r"\shortstack[r]{" + r"\\".join(map(_latex, textwrap.wrap(cell, 10))) + "}" for cell in header)
        lines = [
            SIGNATURES["comparison.tex"] + r". Needs \usepackage{booktabs,graphicx}.",
            *(f"% {' '.join(note.split())}" for note in self.notes()),
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{\setlength{\tabcolsep}{3pt}%",
            rf"\begin{{tabular}}{{l{'r' * (len(header) - 2)}l}}",
            r"\toprule",
            " & ".join(stacked) + r" \\",
        ]
        for title, rows in groupby(body, lambda line: line[0]):
            lines += [r"\midrule", rf"\multicolumn{{{len(header)}}}{{l}}{{\textit{{{_latex(title)}}}}} \\"]
            lines += [" & ".join(map(_latex, cells)) + r" \\" for _, *cells in rows]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}"]) + "\n"

    def write_tables(self, folder: Path) -> None:
        records = [row.record() for row in self.rows]
        write_csv(folder / "comparison.csv", list(records[0]), records)
        for name, text in (("comparison.md", self.markdown()), ("comparison.tex", self.latex())):
            (folder / name).write_text(text, encoding="utf-8")

    def _cells(self, row: Row) -> dict[str, str]:
        record = row.record()

        def number(key: str, sign: str = "") -> str:
            value = float(record[key])
            return "n/a" if math.isnan(value) else f"{value:{sign}.{METRICS[row.metric].decimals}f}"

        difference = f"{number('difference', '+')} ({number('ci_low', '+')} to {number('ci_high', '+')})"
        p_values = ["" if math.isnan(p) else "<0.001" if p < 0.001 else f"{p:.3f}" for p in row.p_holm]
        return {
            "Metric": self.title(row),
            "Method": row.method,
            "Cases": str(row.cases),
            "Seeds": str(row.seeds),
            "Mean ± SD": f"{number('mean')} ± {number('sd_cases')}",
            "SD of seeds": number("sd_seeds"),
            "Difference (95% CI)": difference if row.test else "",
            "Better / worse": f"{record['cases_better']} / {record['cases_worse']}" if row.test else "",
            **dict(zip(("p, t-test", "p, Wilcoxon", "p, with seeds"), p_values, strict=True)),
            "Verdict": row.verdict,
        }


def _markdown(text: str) -> str:
    # An underscore inside a word and a < before a digit are plain text already, and read better in a terminal.
    inline = r"[\\`*\[\]|&#~$]|<(?!\d)|(?<![^\W_])_|_(?![^\W_])"
    escaped = re.sub(inline, r"\\\g<0>", " ".join(text.split()))
    # A sentence that starts with a name such as "+ FSFM" or "2) RCTE" would become a list.
    return re.sub(r"^(\d*)([-+.)](?= )|>)", r"\1\\\2", escaped)


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in " ".join(text.split()))
    return re.sub(r"(?<![^ (])-(?=\d)", "$-$", re.sub("-(?=-)", "-{}", escaped))
