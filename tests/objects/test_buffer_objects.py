"""The calling and the objects around a hit, where gpualloc does not leave them to Cython."""

import gc
import sys
import tracemalloc
import weakref

import pytest
from support import KIB, next_line

from gpualloc import Buffer, Pool, Stack


class Named(Pool):
    """Unlike a Pool, it takes attributes and a finalizer."""


@pytest.fixture
def pool(sim):
    pool = Pool(sim)
    pool.allocate(KIB)  # what follows is a hit
    return pool


def test_allocate_takes_its_arguments_by_position_or_by_name(sim, pool):
    stream = sim.stream()
    buffers = [
        pool.allocate(KIB, stream),
        pool.allocate(KIB, stream=stream),
        pool.allocate(stream=stream, nbytes=KIB),
        Pool.allocate(pool, *(KIB, stream), **{}),
    ]
    assert [(buffer.nbytes, buffer.stream) for buffer in buffers] == [(KIB, stream)] * 4


@pytest.mark.parametrize(
    "call",
    [
        lambda pool: pool.allocate(),
        lambda pool: pool.allocate(1, None, None),
        lambda pool: pool.allocate(1, nbytes=1),
        lambda pool: pool.allocate(1, steam=None),
        lambda pool: Pool.allocate(Stack(KIB, pool), 1),
        lambda pool: Pool.__new__(Pool).allocate(1),
    ],
)
def test_allocate_refuses_a_wrong_call(pool, call):
    with pytest.raises(TypeError):
        call(pool)


def test_a_buffer_has_nothing_of_the_one_before_it(sim, pool):
    stream, stack = sim.stream(), Stack(KIB, Pool(sim))
    for _ in range(3):
        stack.allocate(KIB, stream)
        plain = pool.allocate(100)
        assert (plain.pool, plain.stream, plain.nbytes) == (pool, 0, 100)
        del plain
        empty = pool.allocate(0)
        assert (empty.ptr, empty.nbytes) == (0, 0)


def test_a_weak_reference_dies_with_its_buffer(pool):
    deaths = []
    reference = weakref.ref(pool.allocate(KIB), deaths.append)
    successor = pool.allocate(KIB)
    assert (reference(), deaths, weakref.getweakrefcount(successor)) == (None, [reference], 0)


def test_dead_buffers_hold_nothing_and_cannot_be_found(sim, pool):
    def counts():
        gc.collect()
        return sys.getrefcount(pool), sys.getrefcount(stream), sum(type(each) is Buffer for each in gc.get_objects())

    stream = sim.stream()
    pool.allocate(KIB, stream)
    before = counts()
    for _ in range(3):
        buffers = [pool.allocate(KIB, stream) for _ in range(200)]
        buffers[-1].free()
        del buffers
        with pytest.raises(TypeError):
            pool.allocate(KIB, "no stream")
    assert counts() == before
    assert pool.stats().live_blocks == 0


def test_tracemalloc_names_the_line_that_allocated_a_buffer(pool):
    made_before_tracing = [pool.allocate(KIB) for _ in range(200)]
    tracemalloc.start()
    try:
        pool.allocate(KIB)
        site = next_line()
        buffer = pool.allocate(KIB)
        frame = tracemalloc.get_object_traceback(buffer)[-1]
    finally:
        tracemalloc.stop()
    assert f"{frame.filename}:{frame.lineno}" == site
    del made_before_tracing


def test_a_cycle_through_a_buffer_and_its_pool_is_collected(sim):
    pool = Named(sim)
    pool.allocate(KIB)
    pool.kept = pool.allocate(KIB)
    reference = weakref.ref(pool)
    del pool
    gc.collect()
    assert reference() is None


def test_what_dies_with_a_buffer_may_allocate(sim, pool):
    made = []

    class Busy(Pool):
        def __del__(self):
            made.extend(pool.allocate(size) for size in range(1, 101))
            del made[::2]

    buffer = Busy(sim).allocate(KIB)
    del buffer
    made += [pool.allocate(KIB) for _ in range(100)]
    assert [buffer.nbytes for buffer in made] == [*range(2, 101, 2), *[KIB] * 100]
    assert {buffer.pool for buffer in made} == {pool}


def test_an_exception_outlives_the_buffer_and_the_pool_that_it_ends(sim):
    with pytest.raises(ZeroDivisionError):
        print(Pool(sim).allocate(KIB), 1 / 0)
