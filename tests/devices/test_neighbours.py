"""Naming the processes that hold a card's memory."""

import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import GIB, MIB

from gpualloc import OutOfMemoryError, Pool, Stats
from gpualloc.devices import neighbours


@pytest.fixture
def nvml(monkeypatch):
    """Stands in for nvidia-ml-py, on a machine whose GPU 1 is at bus 'b1'."""
    fake = SimpleNamespace(NVMLError=LookupError, starts=[], compute={"b1": []}, graphics={})
    fake.nvmlInit, fake.nvmlShutdown = lambda: fake.starts.append(1), lambda: fake.starts.pop()
    fake.nvmlDeviceGetHandleByPciBusId = str

    def lister(table):
        return lambda card: [SimpleNamespace(pid=pid, usedGpuMemory=nbytes) for pid, nbytes in table[card]]

    fake.nvmlDeviceGetComputeRunningProcesses = lister(fake.compute)
    fake.nvmlDeviceGetGraphicsRunningProcesses = lister(fake.graphics)
    monkeypatch.setitem(sys.modules, "pynvml", fake)
    monkeypatch.setattr(neighbours, "started_driver", lambda: SimpleNamespace(bus_id="b{}".format))
    return fake


def message():
    stats = Stats(0, 2 * GIB, *[0] * 7)
    error = OutOfMemoryError(GIB, None, stats, 0, 9 * GIB)
    error._neighbours = neighbours.describe_neighbours(1, stats.reserved_bytes)
    return str(pickle.loads(pickle.dumps(error))).partition("held outside this pool.")[2]


def test_others_are_named_largest_first_and_this_process_without_its_pool(nvml):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as other:
        other.stdin.write(b"x")
        other.stdout.read(1)  # only now has it surely taken its name
        nvml.compute["b1"] = [(os.getpid(), 3 * GIB), (2**30, GIB), (other.pid, 7 * GIB), (5, None)]
        nvml.graphics["b1"] = [(2**30, GIB)]
        assert message() == (
            f" That is 7.00 GiB by process {other.pid} (cat), 1.00 GiB by process {2**30}, "
            "1.00 GiB by this process's context and other allocators."
        )
    assert nvml.starts == []


def test_a_containers_foreign_numbers_get_no_names_and_a_crowd_is_summed(nvml):
    nvml.compute["b1"] = [(1, GIB), *((2**30 + number, MIB) for number in range(9))]
    assert "1.00 GiB by process 1, " in message()
    assert "5.00 MiB by 5 more. One of them is this process" in message()


def test_without_nvml_or_when_it_fails_the_message_only_says_less(nvml, monkeypatch):
    assert message() == ""
    nvml.compute.clear()
    assert (message(), nvml.starts) == ("", [])
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert message() == ""


def test_a_simulated_device_has_no_neighbours(nvml, sim):
    nvml.compute["b0"] = [(1, GIB)]
    with pytest.raises(OutOfMemoryError) as caught:
        Pool(sim, limit=0).allocate(1)
    assert "by process" not in str(caught.value)


def test_a_real_neighbour_is_named(gpu):
    pytest.importorskip("pynvml")
    source = "import gpualloc; held = gpualloc.Pool(0).allocate(1 << 30); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(OutOfMemoryError, match=r"1\.\d\d GiB by process \d+"):
            Pool(gpu, limit=0).allocate(1)
        other.communicate(b"\n")
