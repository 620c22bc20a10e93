"""The hooks for pinned memory, on a simulated device. A process has one pinned pool, so these run in order."""

import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_void_p
from pathlib import Path

import pytest
from torch_hooks import ANY_SIZE, DONE, MIB, Usage, hooks

import gpualloc
from gpualloc.integrations.torch import _pools

sys.path.append(str(Path(__file__).parents[2]))
from kernels import Span, kernels_for
from support import read_slowly

DEVICES = [gpualloc.SimulatedDevice("1GiB", ordinal=ordinal, _host_memory="1GiB") for ordinal in range(2)]
kernels = kernels_for(DEVICES[0])


@pytest.fixture(autouse=True)
def nothing_stays_pinned(monkeypatch):
    monkeypatch.setattr(_pools, "resolve_device", DEVICES.__getitem__)
    yield
    assert hooks.trim_pinned() == DONE
    assert usage().blocks[ANY_SIZE].current == usage().reserved == 0


def pin(nbytes):
    ptr = c_void_p()
    assert hooks.pin(nbytes, 0, ptr) == DONE, hooks.message()
    return ptr.value


def usage():
    found = Usage()
    hooks.pinned_usage(found)
    return found


def test_asking_before_the_first_request_opens_no_pool():
    hooks.reset_pinned(True)
    assert hooks.find_pinned(1 << 40) is None
    assert DEVICES[0]._counts()["stream_create"] == 0


def test_sizes_are_counted_as_asked_for_and_not_rounded_to_a_power_of_two():
    ptr = pin(130 * MIB + 1)
    assert usage().bytes[ANY_SIZE].current == 130 * MIB + 1
    assert usage().reserved == usage().grown_bytes == 132 * MIB
    hooks.unpin(ptr)
    assert hooks.trim_pinned() == DONE
    assert (usage().peak_reserved, usage().shrinkages) == (132 * MIB, 1)
    hooks.reset_pinned(True)
    assert usage().peak_reserved == usage().bytes[ANY_SIZE].peak == 0 < usage().grown_bytes
    hooks.reset_pinned(False)
    assert usage().grown_bytes == usage().bytes[ANY_SIZE].allocated == 0


def test_a_block_is_found_from_any_of_its_bytes_and_from_no_other():
    ptr = pin(1000)
    assert [hooks.find_pinned(ptr + offset) for offset in (-1, 0, 999, 1000)] == [None, ptr, ptr, None]
    hooks.unpin(ptr)
    assert hooks.find_pinned(ptr) is None


def test_a_block_that_was_never_copied_costs_no_query():
    before = DEVICES[0]._counts()["stream_query"]
    hooks.unpin(pin(1000))
    assert DEVICES[0]._counts()["stream_query"] == before


def test_a_free_waits_for_recorded_copies_and_for_no_other_work():
    stream, first = DEVICES[0].stream(), pin(4 * MIB)
    kernels.delay(0, 100)
    hooks.unpin(first)
    assert pin(4 * MIB) == first
    read_slowly(kernels, stream, Span(first, 4 * MIB))
    assert hooks.record_pinned(first, stream.__cuda_stream__()[1]) == DONE
    hooks.unpin(first)
    second = pin(4 * MIB)
    ctypes.memset(second, 2, 4 * MIB)
    assert kernels.mismatches() == 0
    hooks.unpin(second)


def test_a_block_that_a_graph_copies_stays_with_the_graph():
    stream, first, target = DEVICES[0].stream(), pin(4 * MIB), gpualloc.Pool(DEVICES[0]).allocate(4 * MIB)
    ctypes.memset(first, 3, 4 * MIB)
    with kernels.capture(stream) as graph:
        kernels.copy(stream, target, Span(first, 4 * MIB))
        assert hooks.record_pinned(first, stream.__cuda_stream__()[1]) == DONE
    hooks.unpin(first)
    assert hooks.trim_pinned() == DONE
    second = pin(4 * MIB)
    ctypes.memset(second, 4, 4 * MIB)
    graph.launch()
    assert kernels.read(stream, target) == b"\3" * (4 * MIB)
    hooks.unpin(second)
    graph.destroy()


def test_what_the_host_has_no_pages_for_is_declined():
    assert pin(2048 * MIB) is None


def test_threads_get_blocks_of_their_own():
    def churn(mark):
        for step in range(300):
            ptr, nbytes = pin(size := 1000 + 9973 * (step % 200)), size
            ctypes.memset(ptr, mark, nbytes)
            assert ctypes.string_at(ptr, nbytes) == bytes([mark]) * nbytes
            hooks.unpin(ptr)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_reads_and_frees_its_copy_without_harm():
    ptr = pin(MIB)
    ctypes.memset(ptr, 6, MIB)
    if (child := os.fork()) == 0:
        value = ctypes.string_at(ptr, 1)[0]
        hooks.unpin(ptr)
        os._exit(value)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 6
    assert hooks.find_pinned(ptr) == ptr
    hooks.unpin(ptr)


def test_a_second_gpu_reaches_the_live_blocks_and_ends_the_pools_service():
    ptr = pin(MIB)
    assert hooks.share_pinned(1) == DONE
    kernels_for(DEVICES[1]).fill(0, Span(ptr, MIB), 9)
    DEVICES[1].synchronize()
    assert ctypes.string_at(ptr, MIB) == b"\x09" * MIB
    assert pin(MIB) is None
    hooks.unpin(ptr)


def test_a_driver_without_host_pages_gets_no_pool():
    DEVICES.append(gpualloc.SimulatedDevice(_host_pages=False))
    assert _pools.open_pinned(2) is None
