"""What PyTorch says of its captures, in a process whose driver was loaded before the interposer. Needs no PyTorch."""

import time

import pytest
from torch_hooks import MIB, as_torchs, hooks

import gpualloc
from gpualloc.integrations.torch import _pools

LAPSE_SECONDS = 3  # at the most


@pytest.fixture(autouse=True)
def pool(monkeypatch):
    with gpualloc.SimulatedDevice(_watched=False) as device:
        monkeypatch.setattr(_pools, "resolve_device", lambda index: device)
        gpualloc.set_default_pool(pool := gpualloc.Pool(device))
        yield pool


def is_fencing(pool):
    """Only behind a fence can what was just freed go back to the driver."""
    pool.allocate(MIB)
    pool.trim()
    return pool.stats().reserved_bytes == 0


@pytest.mark.parametrize("immortal", [True, False])
def test_nothing_is_fenced_from_its_word_until_the_capture_has_ended(pool, immortal):
    stream = pool.device.stream()
    hooks.note_capture(0, as_torchs(stream, immortal), True)
    assert not is_fencing(pool)
    with stream.capture() as graph:
        assert not is_fencing(pool)
    hooks.note_capture(0, as_torchs(stream, immortal), False)
    graph.launch()
    assert is_fencing(pool)


def test_its_word_lapses_only_once_the_stream_has_no_capture(pool):
    """PyTorch says nothing when one fails."""
    stream = pool.device.stream()
    hooks.note_capture(0, as_torchs(stream), True)
    with pytest.raises(gpualloc.DriverError, match="INVALIDATED"), stream.capture():
        time.sleep(LAPSE_SECONDS)
        assert not is_fencing(pool)
        with pytest.raises(gpualloc.DriverError, match="UNSUPPORTED"):
            stream.synchronize()
        assert not is_fencing(pool)
    assert is_fencing(pool)


def test_a_stream_that_may_be_gone_is_not_asked(pool):
    stream = pool.device.stream()
    hooks.note_capture(0, external := as_torchs(stream, immortal=False), True)
    stream.close()
    time.sleep(LAPSE_SECONDS)
    is_fencing(pool)
    assert pool.device._counts()["dead_handles"] == 0
    hooks.note_capture(0, external, False)
    assert is_fencing(pool)
