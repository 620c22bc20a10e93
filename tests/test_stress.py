"""Short runs of the stress, and proof that it can fail."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from stress.blocks import CBuffer
from stress.crowd import Crowd, Shape, stress_crowd
from stress.threads import SCENARIOS, stress_threads
from stress.verdicts import StressError

import gpualloc


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_no_wrong_bytes_and_no_leak(device, scenario):
    counts = stress_threads(device, scenario, 24_000 if scenario == "paged" else 12_000)
    for happening in ("C allocations", "stack allocations", "recorded uses", "views", "handed over", "streams"):
        assert counts[happening] > 0, happening


def test_one_thread_reaches_every_slow_path(sim):
    counts = stress_threads(sim, "paged", 20_000, threads=1)
    for happening in ("captures", "replays", "trims", "checks", "refusals", "pages moved", "solos"):
        assert counts[happening] > 0, happening


def test_one_thread_sleeps_wakes_and_spills(sim):
    counts = stress_threads(sim, "elastic", 45_000, threads=1, shrinks_cutoffs=True)
    for happening in ("sleeps", "wakes", "drops", "spikes on the host", "releases", "captures", "pages moved"):
        assert counts[happening] > 0, happening
    for happening in ("moves under work", "failed moves", "bytes dropped by name", "parkings"):
        assert counts[happening] > 0, happening


def test_a_use_that_the_pool_is_not_told_of_is_caught(monkeypatch):
    monkeypatch.setattr(CBuffer, "record_stream", lambda buffer, stream: None)
    with pytest.raises((StressError, gpualloc.DriverError), match=r"wrong bytes|ILLEGAL_ADDRESS"):
        for seed in range(12):  # many seeds lead to a race, but not all
            stress_threads(gpualloc.SimulatedDevice("1GiB"), "paged", 20_000, threads=1, seed=seed)


@pytest.mark.parametrize(("seed", "operations"), [(6, 80_000), (15, 150_000)], ids=["64 streams", "2 under a limit"])
def test_a_crowd_has_no_wrong_bytes_and_no_leak(seed, operations, monkeypatch):
    """In a process of its own, because a corrupt heap often crashes it."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    options = f"crowd simulated --runs 1 --seed {seed} --operations {operations}".split()
    done = subprocess.run([sys.executable, "-m", "stress", *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = {what: int(count) for count, what in re.findall(r"(\d+) ([a-z ]+)", re.sub(r",(?=\d)", "", done.stdout))}
    assert counts["most blocks"] >= 10_000 and counts["most graphs"] > 1
    assert {"recorded uses", "replays", "checks", "pages moved"} <= counts.keys()


def test_a_use_that_the_pool_is_not_told_of_is_caught_in_a_crowd(monkeypatch):
    def use_without_recording(crowd, block):
        (buffer, byte, lane), other = block, crowd.pick(crowd.lanes)
        crowd.work.wait(other.handle, lane.handle)
        crowd.work.verify(other.handle, buffer, byte)

    monkeypatch.setattr(Crowd, "use_on_another_stream", use_without_recording)
    with pytest.raises(StressError, match=r"wrong bytes|ILLEGAL_ADDRESS"):
        stress_crowd(gpualloc.SimulatedDevice("80GiB"), Shape.of(0), 40_000)


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python")
def test_the_gil_stays_off(sim):
    gpualloc.Pool(sim).allocate(1).free()
    assert not sys._is_gil_enabled()
