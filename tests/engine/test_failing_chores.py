"""Whichever driver call fails, or pair of them, a queued reader keeps its bytes, and the limit and every page hold."""

import contextlib
import gc
import itertools

import pytest
from kernels import Span, kernels_for
from support import KIB, MIB

from gpualloc import DriverError, OutOfMemoryError, Pool

LIMIT = 24 * MIB


def ends_of(buffer):
    return [Span(buffer.ptr + offset, 8) for offset in range(0, buffer.nbytes - 8, MIB)]


class Scene:
    """A pool that is nearly full, with blocks that are to be freed under a slow reader."""

    def __init__(self, device, kind):
        self.device, self.kernels, self.kind = device, kernels_for(device), kind
        self.pool, self.own, self.other = Pool(device, kind=kind, limit=LIMIT), device.stream(), device.stream()
        self.reader = device.stream() if kind == "device" else self.own  # the host waits only for named streams
        self.kept, self.doomed = [], []

    def held_by_the_driver(self):
        return self.device._counts()["device_bytes" if self.kind == "device" else "pinned_bytes"]

    def read_slowly(self):
        spans = [span for buffer in self.doomed for span in ends_of(buffer)]
        for span in spans:
            self.kernels.fill(self.reader, span, 1)
        self.reader.synchronize()
        self.kernels.delay(self.reader)
        for span in spans:
            self.kernels.verify(self.reader, span, 1)


def scattered(scene):
    blocks = [scene.pool.allocate(2 * MIB, scene.own) for _ in range(12)]
    scene.kept, scene.doomed = blocks[::4], [block for position, block in enumerate(blocks) if position % 4]


def tagged(scene):
    with scene.pool.tag("former"):
        scattered(scene)


def recorded(scene):
    scattered(scene)
    for block in scene.doomed:
        block.record_stream(scene.reader)


def outliving_a_graph(scene):
    with scene.own.capture() as graph:
        scene.doomed = [scene.pool.allocate(20 * MIB, scene.own)]
    graph.destroy()


def just_moved(scene):
    """The old addresses are still mapped."""
    scattered(scene)
    scene.kernels.delay(scene.own)
    scene.doomed.clear()
    scene.doomed = [scene.pool.allocate(16 * MIB, scene.own)]


def move(scene):
    scene.kept.append(scene.pool.allocate(14 * MIB, scene.other))


def trim(scene):
    scene.pool.trim()


def release_unneeded(scene):
    scene.pool._sample(), scene.pool._sample()
    scene.pool._release_unneeded(0, False)


def lower_the_limit(scene):
    scene.pool.limit = 8 * MIB


def ask_too_much(scene):
    scene.pool.allocate(LIMIT + KIB, scene.other)


def survive(device, kind, prepare, action, call, second):
    """Whether the call was reached. After it, the `second`th call that maps or releases fails too, as in a rollback."""
    scene = Scene(device, kind)
    prepare(scene)
    scene.read_slowly()
    held, failures = [], []

    def before_mapping():
        held.append(scene.held_by_the_driver())
        if device._failure_fired:
            failures.append(None)
            if len(failures) == second:
                device.fail_call(1)

    device._call_before_mapping(before_mapping)
    device.fail_call(call)
    scene.doomed.clear()
    with contextlib.suppress(DriverError, OutOfMemoryError):
        action(scene)
    was_reached = device._failure_fired or bool(failures)
    second = None
    device.fail_call(None)
    scene.pool.limit = LIMIT
    scene.pool.check()
    assert scene.held_by_the_driver() <= scene.pool.stats().reserved_bytes

    with contextlib.suppress(OutOfMemoryError):
        while True:
            scene.kept.append(scene.pool.allocate(2 * MIB, scene.other))
    assert sum(block.nbytes for block in scene.kept) == LIMIT
    for span in [span for block in scene.kept for span in ends_of(block)]:
        scene.kernels.fill(scene.other, span, 2)
    scene.other.synchronize()
    assert scene.kernels.mismatches() == 0
    assert max(*held, scene.held_by_the_driver(), 0) <= LIMIT

    scene.kept.clear()
    scene.pool.trim()
    device._call_before_mapping(None)
    counts = device._counts()
    assert [counts[name] for name in ("device_bytes", "pinned_bytes", "mappings", "address_bytes")] == [0] * 4
    return was_reached


@pytest.fixture(autouse=True)
def quick_collections():
    """Each shortage runs the collector, which need not walk the rest of the process."""
    gc.freeze()
    yield
    gc.unfreeze()


GIVING_BACK = [trim, release_unneeded, lower_the_limit]
SCENES = [scattered, tagged, recorded, outliving_a_graph, just_moved]
CASES = [*itertools.product(["device"], SCENES, [move, ask_too_much, *GIVING_BACK])]
CASES += itertools.product(["pinned"], [scattered], GIVING_BACK)  # its requests poll, with hundreds of calls


@pytest.mark.parametrize(("is_watched", "second"), [(True, None), (False, None), (True, 1), (True, 2)])
@pytest.mark.parametrize(("kind", "prepare", "action"), CASES)
def test_every_driver_call_may_fail(make_sim, kind, prepare, action, is_watched, second):
    for call in itertools.count(1):
        if not survive(make_sim(_watched=is_watched), kind, prepare, action, call, second):
            assert call > 2
            break


def test_every_driver_call_of_a_trim_of_unused_host_pages_may_fail(make_sim):
    for call in itertools.count(1):
        device = make_sim()
        pool = Pool(device)
        with pool.allocate(8 * MIB):
            pool.sleep(), pool.wake()
        assert device._counts()["pinned_bytes"] == 8 * MIB
        device.fail_call(call)
        with contextlib.suppress(DriverError):
            pool.trim()
        was_reached = device._failure_fired
        device.fail_call(None)
        pool.trim()
        assert device._counts()["pinned_bytes"] == device._counts()["device_bytes"] == 0
        if not was_reached:
            assert call > 5
            break
