"""Clocks and the shared cache, without a trainer."""

import functools
import multiprocessing
import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from nnunet_lungext.training import interruptions
from nnunet_lungext.training.cache import open_cache
from nnunet_lungext.training.interruptions import SaveTimer, StopRequests

FORK = multiprocessing.get_context("fork")
PATIENCE = 120


@pytest.mark.parametrize(("gaps", "longest", "shortest"), [([70] * 40, 560, 560), ([900] + [10] * 200, 900, 300)])
def test_no_more_than_ten_minutes_lie_between_saves(monkeypatch, gaps, longest, shortest):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(interruptions, "time", clock)
    now, saves = 0, [0]
    timer = SaveTimer(10)
    for gap in gaps:
        now += gap
        if timer.is_due():
            saves.append(now)
            timer.restart()
    assert (np.diff(saves).max(), np.diff(saves).min()) == (longest, shortest)


def build_and_note(notes, case, folder):
    (notes / f"{case} by {os.getppid()}").touch()
    (folder / "scan").write_text(case)


def test_five_folds_that_start_at_once_share_one_build(tmp_path):
    keys, notes, together = dict.fromkeys("abcdef", "key"), tmp_path / "notes", FORK.Barrier(5)
    notes.mkdir()
    plans = SimpleNamespace(original_median_shape_after_transp=[1])

    def fold():
        together.wait(PATIENCE)
        with open_cache(tmp_path / "cache", keys, functools.partial(build_and_note, notes), plans, "") as entries:
            assert {case: (entry / "scan").read_text() for case, entry in entries.items()} == {c: c for c in keys}

    folds = [FORK.Process(target=fold) for _ in range(5)]
    for each in folds:
        each.start()
    for each in folds:
        each.join()
    assert [each.exitcode for each in folds] == [0] * 5
    assert sorted(note.name[0] for note in notes.iterdir()) == sorted(keys)


def test_a_process_that_is_forked_during_training_can_still_be_ended():
    started = multiprocessing.Event()
    with StopRequests().held_back():
        child = FORK.Process(target=lambda: (started.set(), threading.Event().wait(20)))
        child.start()
        started.wait()
        child.terminate()
        child.join()
    assert child.exitcode == 143
