"""Private pools and their checkpoints, called as graph trees and MemPools call them. Needs no PyTorch."""

import contextlib
import itertools
import random
import threading
from ctypes import c_void_p
from types import SimpleNamespace

import pytest
from torch_hooks import (
    DONE,
    FAILED,
    MIB,
    OUT_OF_MEMORY,
    AddPlacement,
    Placement,
    allocate,
    as_torchs,
    copied,
    free,
    hooks,
    snapshot,
    usage,
)

import gpualloc
from gpualloc.integrations.torch import _pools

EVERY_BACKING = [{}, {"backing": "slab"}, {"backing": "exact"}, {"debug": True}]
spaces = itertools.count(2)


@pytest.fixture
def options():
    return {}


@pytest.fixture
def seed():
    return 0


@pytest.fixture(autouse=True)
def pool(monkeypatch, options, seed):
    with gpualloc.SimulatedDevice("2GiB", seed=seed) as device:
        monkeypatch.setattr(_pools, "resolve_device", lambda index: device)
        gpualloc.set_default_pool(pool := gpualloc.Pool(device, **options))
        yield pool
        pool.check()
        assert pool.stats().live_blocks == 0
        assert reserved_after_trim(pool) == 0


@pytest.fixture
def space(pool):
    yield (space := new_space())
    hooks.release_space(0, space)


@pytest.fixture
def stream(pool):
    return pool.device.stream()


def new_space():
    space = next(spaces)
    assert hooks.hold_space(0, space) == DONE
    return space


def reserved_after_trim(pool):
    pool.device.synchronize()
    assert hooks.trim() == DONE
    return pool.stats().reserved_bytes


@contextlib.contextmanager
def routed_to(space, stream):
    assert hooks.enter_space(0, space, as_torchs(stream)) == DONE, hooks.message()
    yield
    hooks.leave_space(0, space)
    hooks.release_space(0, space)


@contextlib.contextmanager
def recorded_in(space, stream):
    with routed_to(space, stream), stream.capture() as graph:
        yield graph


def checkpoint(space):
    blocks = []
    hooks.list_live(0, space, None, AddPlacement(lambda _, block: blocks.append(copied(block))))
    return blocks


def restore(space, blocks, expect=DONE):
    assert hooks.restore(0, space, (Placement * len(blocks))(*blocks), len(blocks)) == expect, hooks.message()


def sizes(space):
    return {block.address: block.nbytes for block in checkpoint(space)}


def ends_of(ptr, nbytes):
    return [SimpleNamespace(ptr=ptr, nbytes=1), SimpleNamespace(ptr=ptr + nbytes - 1, nbytes=1)]


def stamp(stream, ptr, nbytes, value):
    def write(first, last):
        first[0] = last[0] = value

    stream.launch(write, *ends_of(ptr, nbytes))


def verify(stream, ptr, nbytes, value):
    def read(first, last):
        assert (first[0], last[0]) == (value, value)

    stream.launch(read, *ends_of(ptr, nbytes))


def test_a_pool_lives_by_its_count(pool, stream):
    space = next(spaces)
    assert hooks.count_holds(0, space) == 0
    assert hooks.hold_space(0, space) == DONE
    with routed_to(space, stream):
        assert hooks.count_holds(0, space) == 2
        kept = allocate(MIB, stream, space)
        free(allocate(200 * MIB, stream, space))
    assert hooks.count_holds(0, space) == 1
    assert reserved_after_trim(pool) >= 201 * MIB
    stamp(stream, kept, MIB, 7)
    hooks.release_space(0, space)
    assert hooks.count_holds(0, space) == 0
    assert reserved_after_trim(pool) < 100 * MIB
    verify(stream, kept, MIB, 7)
    free(kept)


@pytest.mark.parametrize("ends", [True, False], ids=["soon", "never"])
def test_a_trim_takes_a_released_pools_memory_after_its_last_launch(pool, stream, ends):
    launches = []
    with recorded_in(space := new_space(), stream) as graph:
        ptr = allocate(64 * MIB, stream, space)
        stream.launch(lambda *_: launches.append(1), *ends_of(ptr, 64 * MIB))
        free(ptr)
    graph.launch(pool.device.stream())
    hooks.release_space(0, space)
    if ends:
        threading.Timer(0.01, graph.destroy).start()
    assert hooks.trim() == DONE
    assert (pool.stats().reserved_bytes, launches) == (0, [1])
    pool.check()
    graph.destroy()


def test_the_id_of_a_released_pool_whose_graph_never_ends_can_serve_again(pool, stream):
    with recorded_in(space := new_space(), stream) as leaked:
        kept = allocate(MIB, stream, space)
        free(allocate(64 * MIB, stream, space))
    hooks.release_space(0, space)
    assert reserved_after_trim(pool) < 64 * MIB
    assert hooks.hold_space(0, space) == DONE
    with recorded_in(space, stream) as graph:
        free(allocate(64 * MIB, stream, space))
    free(kept)
    leaked.destroy()
    assert reserved_after_trim(pool) >= 64 * MIB
    graph.destroy()
    hooks.release_space(0, space)


def test_taking_a_released_pools_memory_breaks_no_capture(pool, space, stream):
    ran = []
    with recorded_in(released := new_space(), stream) as leaked:
        free(allocate(64 * MIB, stream, released))
    hooks.release_space(0, released)
    with recorded_in(space, stream) as graph:
        assert hooks.trim() == DONE
        stream.launch(lambda: ran.append(1))
    graph.replay()
    assert (reserved_after_trim(pool), pool.device.synchronize(), ran) == (0, None, [1])
    graph.destroy(), leaked.destroy()


def test_calls_about_an_unknown_pool_do_nothing():
    hooks.release_space(0, 999_999), hooks.leave_space(0, 999_999), hooks.set_lending(0, 999_999, True)
    assert (hooks.count_holds(0, 999_999), hooks.count_holds(-1, 2), checkpoint(999_999)) == (0, 0, [])
    restore(999_999, [], expect=FAILED)
    assert b"released" in hooks.message()
    assert hooks.hold_space(-1, 2) == FAILED


@pytest.mark.parametrize("options", EVERY_BACKING[:3])
@pytest.mark.parametrize("nbytes", [1000, 3 * MIB, 100 * MIB])
def test_free_ranges_serve_their_own_pool_alone(pool, space, stream, nbytes):
    free(private := allocate(nbytes, stream, space))
    pool.device.synchronize()
    ordinary = allocate(nbytes, stream)
    other = new_space()
    others = allocate(nbytes, stream, other)
    assert private not in (ordinary, others)
    free(ordinary), free(others), hooks.release_space(0, other)
    assert allocate(nbytes, stream, space) == private
    free(private)


def test_a_recording_reuses_what_its_warm_up_freed(pool, space, stream):
    with routed_to(space, stream):
        free(warm := allocate(64 * MIB, stream, space))
    with recorded_in(space, stream) as graph:
        assert allocate(64 * MIB, stream, space) == warm
        stamp(stream, warm, 64 * MIB, 1)
        free(warm)
    reserved_after_trim(pool)
    graph.replay()
    pool.device.synchronize()


@pytest.mark.parametrize("seed", range(8))
def test_a_released_pools_memory_waits_for_its_eager_work(pool, stream):
    pool.limit, other = 80 * MIB, pool.device.stream()
    space = new_space()
    private = allocate(64 * MIB, stream, space)
    stamp(stream, private, 64 * MIB, 1), verify(stream, private, 64 * MIB, 1)
    free(private), hooks.release_space(0, space)
    ordinary = allocate(64 * MIB, other)
    stamp(other, ordinary, 64 * MIB, 2)
    other.synchronize(), stream.synchronize()
    verify(other, ordinary, 64 * MIB, 2)
    free(ordinary)


def test_a_pool_can_be_held_again_while_it_drains(pool, stream):
    pool.limit = 10 * MIB
    for _ in range(3):
        assert hooks.hold_space(0, 1) == DONE
        stamp(stream, ptr := allocate(8 * MIB, stream, 1), 8 * MIB, 1)
        free(ptr), hooks.release_space(0, 1)
        pool.check()
    assert reserved_after_trim(pool) == 0


@pytest.mark.parametrize("options", EVERY_BACKING)
def test_a_checkpoint_brings_back_its_blocks_and_frees_the_rest(pool, space, stream):
    with recorded_in(space, stream) as graph:
        temporary = allocate(40 * MIB, stream, space)
        outputs = {allocate(nbytes, stream, space): nbytes for nbytes in (1, 1000, 3 * MIB + 1, 70 * MIB)}
        for ptr, nbytes in outputs.items():
            stamp(stream, ptr, nbytes, 5)
        free(temporary)
    saved = checkpoint(space)
    assert sizes(space) == outputs
    for ptr in outputs:
        free(ptr)
    with routed_to(space, stream):
        allocate(2 * MIB, stream, space), allocate(300 * MIB, stream, space)
    reserved_after_trim(pool)
    restore(space, saved)
    pool.check()
    assert sizes(space) == outputs
    assert usage().bytes[0].current == pool.stats().live_bytes == sum(outputs.values())
    graph.replay()
    for ptr, nbytes in outputs.items():
        stamp(stream, later := allocate(nbytes, stream, space), nbytes, 6)
        verify(stream, ptr, nbytes, 5)
        free(later)
    restore(space, [])


def test_a_checkpoint_cannot_take_memory_that_is_not_its_pools(pool, space, stream):
    free(allocate(MIB, stream, space))
    free(idle := allocate(8 * MIB, stream))
    live = allocate(2 * MIB, stream)
    for address in (idle + 4 * MIB, live, 512, live + 1):
        restore(space, [Placement(address, 1000, as_torchs(stream).handle)], expect=FAILED)
        assert b"no longer in its private pool" in hooks.message()
    free(live)


def test_a_checkpoint_outlasts_sleep(pool, space, stream):
    stamp(stream, ptr := allocate(30 * MIB, stream, space), 30 * MIB, 3)
    saved = checkpoint(space)
    free(ptr)
    pool.sleep(), pool.wake()
    restore(space, saved)
    stamp(stream, ptr, 30 * MIB, 4)
    assert free(ptr) == 30 * MIB


def test_a_checkpoint_has_spilled_blocks(pool, space, stream):
    pool.limit, pool.spill = 64 * MIB, 256 * MIB
    with pytest.warns(Warning, match="spill"):
        blocks = {allocate(48 * MIB, stream, space): 48 * MIB for _ in range(3)}
    saved = checkpoint(space)
    restore(space, [])
    reserved_after_trim(pool)
    restore(space, saved)
    assert sizes(space) == blocks
    for ptr in blocks:
        stamp(stream, ptr, 48 * MIB, 1)
        free(ptr)


def test_graphs_that_share_a_pool_share_what_their_side_streams_used(pool, space, stream):
    side, graphs, held = pool.device.stream(), [], []
    for _ in range(6):
        with recorded_in(space, stream) as graph:
            ptr = allocate(64 * MIB, stream, space)
            side.wait_stream(stream)
            stamp(side, ptr, 64 * MIB, 1)
            assert hooks.record_stream(ptr, as_torchs(side)) == DONE
            free(ptr)
            second = allocate(64 * MIB, stream, space)
            assert second != ptr, "the side stream is still at work"
            free(second)
            stream.wait_stream(side)
        graphs.append(graph)
        held.append(pool.stats().graph_bytes)
    assert held == [128 * MIB] * 6


def test_a_pool_lends_only_when_told_to(pool, space, stream):
    pool.limit = 100 * MIB
    free(private := allocate(80 * MIB, stream, space))
    allocate(60 * MIB, stream, expect=OUT_OF_MEMORY)
    hooks.set_lending(0, space, True)
    assert allocate(60 * MIB, stream) == private
    assert sizes(space) == {private: 60 * MIB}
    allocate(60 * MIB, stream, expect=OUT_OF_MEMORY)
    free(private)
    hooks.set_lending(0, space, False)
    allocate(60 * MIB, stream, expect=OUT_OF_MEMORY)


def test_a_snapshot_gives_each_pool_its_own_segments(space, stream):
    before, private = allocate(4 * MIB, stream), allocate(4 * MIB, stream, space)
    free(allocate(6 * MIB, stream, space))
    after = allocate(4 * MIB, stream)
    own = snapshot(space)
    assert (own.live.keys(), sum(end - start for start, end in own.segments)) == ({private}, 10 * MIB)
    for first, second in itertools.pairwise(snapshot().pieces):
        assert second.starts_segment or first.space == second.space
    free(before), free(private), free(after)


def test_a_private_segment_is_of_one_stream(pool, space, stream):
    side = pool.device.stream()
    kept = allocate(4 * MIB, stream, space)
    free(allocate(4 * MIB, side, space))
    starts = [piece.stream for piece in snapshot(space).pieces if piece.starts_segment]
    assert sorted(starts) == sorted(each.__cuda_stream__()[1] for each in (stream, side))
    assert not any(piece.stream for piece in snapshot().pieces if piece.space == 0)
    free(kept)


def test_a_pool_stays_with_the_default_pool_that_it_began_in(pool, space, stream):
    free(ptr := allocate(MIB, stream, space))
    gpualloc.set_default_pool(gpualloc.Pool(pool.device))
    assert allocate(MIB, stream, space) == ptr
    restore(space, [])


def test_any_driver_call_may_fail(pool, stream):
    for failing in range(1, 40):
        pool.device.fail_call(failing)
        if hooks.enter_space(0, space := next(spaces), as_torchs(stream)) == DONE:
            hooks.allocate(20 * MIB, 0, as_torchs(stream), space, ptr := c_void_p())
            saved = checkpoint(space)
            hooks.restore(0, space, (Placement * len(saved))(*saved), len(saved))
            free(ptr.value), hooks.leave_space(0, space), hooks.release_space(0, space)
        pool.device.fail_call(None)
        pool.check()
        assert (hooks.count_holds(0, space), reserved_after_trim(pool)) == (0, 0)


class Tree:
    """Graph trees in small: a path of recorded graphs, each of which reads its ancestors' live outputs."""

    def __init__(self, space, stream, side, rng):
        self.space, self.stream, self.side, self.rng = space, stream, side, rng
        self.root = SimpleNamespace(children=[], saved=[], values={})

    def size(self):
        return self.rng.randint(1, self.rng.choice([4096, MIB, 24 * MIB]))

    def run_layer(self, values):
        """Takes and gives the live blocks, with their sizes and stamps."""
        values, is_forked = dict(values), False
        for _ in range(self.rng.randint(1, 8)):
            ptr = allocate(nbytes := self.size(), self.stream, self.space)
            values[ptr] = nbytes, self.rng.randrange(256)
            stamp(self.stream, ptr, *values[ptr])
            if self.rng.random() < 0.2:
                self.side.wait_stream(self.stream)
                verify(self.side, ptr, *values[ptr])
                assert hooks.record_stream(ptr, as_torchs(self.side)) == DONE
                is_forked = True
            if self.rng.random() < 0.5:
                dead = self.rng.choice(sorted(values))
                verify(self.stream, dead, *values.pop(dead))
                free(dead)
        if is_forked:
            self.stream.wait_stream(self.side)
        for ptr, value in values.items():
            verify(self.stream, ptr, *value)
        return values

    def walk(self):
        node = self.root
        while node.children and self.rng.random() < 0.8:
            node = self.rng.choice(node.children)
            node.graph.replay()
        restore(self.space, node.saved)
        if self.rng.random() < 0.3:
            with routed_to(self.space, self.stream):
                values = self.run_layer(node.values)
        else:
            with recorded_in(self.space, self.stream) as graph:
                values = self.run_layer(node.values)
            graph.replay()
            node.children.append(SimpleNamespace(graph=graph, children=[], saved=checkpoint(self.space), values=values))
        assert sizes(self.space) == {ptr: nbytes for ptr, (nbytes, _) in values.items()}
        restore(self.space, [])


@pytest.mark.parametrize("options", EVERY_BACKING)
@pytest.mark.parametrize("seed", range(3))
def test_random_trees_keep_every_byte_among_ordinary_tensors(pool, space, stream, seed):
    rng, streams, ordinary = random.Random(seed), [stream, pool.device.stream()], []
    tree = Tree(space, stream, pool.device.stream(), rng)
    for _ in range(60):
        tree.walk()
        user, nbytes, value = rng.choice(streams), tree.size(), rng.randrange(256)
        ordinary.append((user, allocate(nbytes, user), nbytes, value))
        stamp(*ordinary[-1])
        if len(ordinary) > 5:
            verify(*(oldest := ordinary.pop(rng.randrange(5))))
            free(oldest[1])
        if rng.random() < 0.1:
            reserved_after_trim(pool)
        pool.check()
    for block in ordinary:
        verify(*block)
        free(block[1])
    pool.device.synchronize()
