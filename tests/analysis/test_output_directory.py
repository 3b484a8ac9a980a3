import errno
from pathlib import Path

import pytest
from support.asymmetric_chest import LESION, save_case

from nnunet_lungext.analysis import output_directory
from nnunet_lungext.analysis.comparison import compare
from nnunet_lungext.analysis.evaluation import evaluate
from nnunet_lungext.analysis.output_directory import replace_files
from nnunet_lungext.analysis.report import write_report
from nnunet_lungext.errors import LungextError

NAMES = ["first", "second"]


def read_visible_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


def write_files(directory, text):
    with replace_files(directory, NAMES) as staging_directory:
        for name in NAMES:
            (staging_directory / name).write_text(text)


def raise_disk_full(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("command", "last_writer"),
    [
        ("report", "jinja2.environment.TemplateStream.dump"),
        ("evaluate", "nnunet_lungext.analysis.evaluation.write_json"),
        ("compare", "nnunet_lungext.analysis.comparison_plot.write_plot"),
    ],
)
def test_replace_files_keeps_the_old_output_when_the_last_write_fails(tmp_path, monkeypatch, command, last_writer):
    def run_command(mask):
        save_case(tmp_path, "a", mask=mask)
        if command == "report":
            write_report(tmp_path / "images", tmp_path / "masks", tmp_path / "report")
        else:
            evaluate(tmp_path / "truth", tmp_path / "masks", tmp_path / "evaluate")
        if command == "compare":
            compare(dict.fromkeys("ab", str(tmp_path / "evaluate")), str(tmp_path / "compare"), metrics=["dice"])

    run_command(LESION)
    old_files = read_visible_files(tmp_path / command)
    monkeypatch.setattr(last_writer, raise_disk_full)
    with pytest.raises(LungextError, match=rf"{command} failed \(No space left on device\), and no file was replaced"):
        run_command(LESION[::-1])
    assert read_visible_files(tmp_path / command) == old_files
    assert not list((tmp_path / command).glob(".partial-*"))


@pytest.mark.parametrize("failing_rename", range(4))
def test_replace_files_never_shows_two_runs_and_rolls_back(tmp_path, monkeypatch, failing_rename):
    write_files(tmp_path, "old")
    rename, states = Path.replace, []

    def record_and_rename(source, target):
        states.append(read_visible_files(tmp_path))
        return raise_disk_full() if len(states) == failing_rename + 1 else rename(source, target)

    monkeypatch.setattr(Path, "replace", record_and_rename)
    with pytest.raises(LungextError):
        write_files(tmp_path, "new")
    assert read_visible_files(tmp_path) == dict.fromkeys(NAMES, b"old")
    assert all(len(set(state.values())) <= 1 and list(state) != ["first"] for state in states)


def test_replace_files_excludes_a_second_writer_and_deletes_a_killed_ones_staging(tmp_path, monkeypatch):
    monkeypatch.setattr(output_directory, "_LOCK_TIMEOUT_SECONDS", 0)
    (tmp_path / ".partial-output/backup").mkdir(parents=True)
    with replace_files(tmp_path, ["first"]) as staging_directory:
        (staging_directory / "first").write_text("outer")
        with pytest.raises(LungextError, match="Another process is writing"):
            write_files(tmp_path, "inner")
    assert read_visible_files(tmp_path) == {"first": b"outer"}
    assert not (tmp_path / ".partial-output").exists()
