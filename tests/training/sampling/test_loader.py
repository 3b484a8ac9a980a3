import random
import threading

import numpy as np
import pytest
import torch
from support.planned import DEVICE
from support.sampling import PATCH_SIZES, SamplingTrainer, assert_same_batches, generate_case, store_cases

from nnunet_lungext.errors import LungextError
from nnunet_lungext.training.batches import seed_generators
from nnunet_lungext.training.sampling import LimitedStream, PatchSource, load_batches
from nnunet_lungext.training.sampling.loader import ReadAheadStream


@pytest.fixture
def stream(tmp_path):
    cases = store_cases(tmp_path, [generate_case((10, 20, 18))])
    return PatchSource(SamplingTrainer(PATCH_SIZES["3d"]), cache_bytes=0).labelled(cases)


def draw_from_global_generators(step):
    return {"data": torch.tensor([step, random.random(), np.random.rand(), torch.rand(()).item()])}


def test_load_batches_depends_only_on_seed_name_and_step(stream):
    streams = {"a": stream, "b": stream, "plain": draw_from_global_generators, "wrapped": lambda step: stream(step)}
    expected = list(load_batches(streams, range(8), seed=1, device=DEVICE, thread_count=0))
    seed_generators(99)
    assert_same_batches(load_batches(dict(reversed(streams.items())), range(3, 8), seed=1, device=DEVICE), expected[3:])

    (other_seed,) = load_batches(streams, range(1), seed=2, device=DEVICE)
    assert not torch.equal(expected[0]["a"]["data"], expected[0]["b"]["data"])
    for name in streams:
        assert expected[0][name]["data"].device.type == DEVICE.type
        assert not torch.equal(expected[0][name]["data"], expected[1][name]["data"])
        assert not torch.equal(expected[0][name]["data"], other_seed[name]["data"])


def test_limited_stream_is_read_only_in_its_steps():
    read_steps = []

    def read(step, rng):
        read_steps.append(step)
        return lambda: {"step": step}

    streams = {"late": LimitedStream(ReadAheadStream(read), lambda step: 2 <= step < 4)}
    batches = list(load_batches(streams, range(5), seed=1, device=DEVICE))
    assert batches == [{}, {}, {"late": {"step": 2}}, {"late": {"step": 3}}, {}]
    assert sorted(read_steps) == [2, 3]


@pytest.mark.parametrize("thread_count", [0, 2])
def test_load_batches_names_the_case_that_cannot_be_read(stream, tmp_path, thread_count):
    (tmp_path / "case0.b2nd").write_bytes(b"truncated")
    with pytest.raises(LungextError, match="preprocessed case case0"):
        next(load_batches({"a": stream}, range(5), seed=1, device=DEVICE, thread_count=thread_count))


def test_close_joins_the_threads_and_ends_the_iteration(stream):
    threads_before = set(threading.enumerate())
    batches = load_batches({"a": stream}, range(10**9), seed=1, device=DEVICE)
    next(batches)
    assert set(threading.enumerate()) - threads_before
    batches.close()
    assert not set(threading.enumerate()) - threads_before
    assert list(batches) == []
