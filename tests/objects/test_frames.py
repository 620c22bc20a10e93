"""Whose allocations a Stack's frame drops, when tasks, generators and threads take turns."""

import asyncio
import contextlib
import contextvars
import gc
import itertools
import sys
import threading

import pytest
from support import MIB

from gpualloc import Pool, Stack


@pytest.fixture
def stack(sim):
    return Stack(MIB, Pool(sim))


def is_live(buffer):
    return "freed" not in repr(buffer)


def framed(stack):
    """Allocates in a frame of its own each time that it is resumed."""
    with stack.frame():
        while True:
            yield stack.allocate(256)


def test_tasks_that_end_out_of_order_drop_only_their_own(stack):
    async def allocate():
        return stack.allocate(256)

    async def request(turns):
        with stack.frame():
            await asyncio.sleep(0)
            buffers = [stack.allocate(256), await allocate()]
            for _ in range(turns):
                await asyncio.sleep(0)
                assert all(map(is_live, buffers))
        assert not any(map(is_live, buffers))

    async def serve():
        await asyncio.gather(*map(request, [9, 1, 5, 3] * 100))

    asyncio.run(serve())
    assert stack.available == MIB and is_live(stack.allocate(256))


@pytest.mark.parametrize("eager", [False, True] if sys.version_info >= (3, 12) else [False])
def test_a_task_outlives_the_frame_that_it_was_started_in(stack, eager):
    async def child(frame_has_ended):
        early = stack.allocate(256)
        await frame_has_ended.wait()
        return early, stack.allocate(256)

    async def parent():
        if eager:
            asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        frame_has_ended = asyncio.Event()
        with stack.frame():
            task = asyncio.create_task(child(frame_has_ended))
            await asyncio.sleep(0)
        frame_has_ended.set()
        return await task

    assert all(map(is_live, asyncio.run(parent())))


def test_a_thread_with_a_copy_of_the_context_is_outside_the_frame(stack):
    buffers = []

    def allocate_in(context):
        thread = threading.Thread(target=context.run, args=[lambda: buffers.append(stack.allocate(256))])
        thread.start()
        thread.join()

    with stack.frame():
        context = contextvars.copy_context()
        allocate_in(context)
    allocate_in(context)
    assert list(map(is_live, buffers)) == [True, True]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_generators_drop_only_their_own_in_any_order(stack, order):
    generators = [framed(stack) for _ in order]
    rounds = [[next(generator) for generator in generators] for _ in range(2)]
    callers = stack.allocate(256)
    for count, ending in enumerate(order, 1):
        generators[ending].close()
        for buffers in rounds:
            assert list(map(is_live, buffers)) == [number not in order[:count] for number in range(3)]
    callers.free()
    assert stack.available == MIB


def test_a_generators_frame_is_inside_that_of_whoever_resumes_it(stack):
    generator = framed(stack)
    next(generator)
    with stack.frame():
        its_own, callers, unframed = next(generator), stack.allocate(256), next(stack.allocate(n) for n in [256])
    assert list(map(is_live, [its_own, callers, unframed])) == [True, False, False]
    closer = threading.Thread(target=generator.close)
    closer.start()
    closer.join()
    assert not is_live(its_own)


def test_an_abandoned_generator_ends_its_frame(stack):
    buffer = next(framed(stack))
    gc.collect()
    assert not is_live(buffer)


def test_a_frame_may_be_opened_by_another_context_manager(stack):
    @contextlib.contextmanager
    def wrapped():
        with stack.frame():
            yield

    @contextlib.asynccontextmanager
    async def wrapped_twice():
        with wrapped():
            yield

    async def use():
        async with wrapped_twice():
            buffer = stack.allocate(256)
        async with contextlib.AsyncExitStack() as exits:
            await exits.enter_async_context(wrapped_twice())
            return buffer, stack.allocate(256)

    with wrapped():
        first = stack.allocate(256)
    with contextlib.ExitStack() as exits:
        exits.enter_context(stack.frame())
        second = stack.allocate(256)
    assert not any(map(is_live, [first, second, *asyncio.run(use())]))


def test_frames_that_are_ended_by_hand_may_end_in_any_order(stack):
    frames, buffers = [stack.frame(), stack.frame()], []
    for frame in frames:
        frame.__enter__()
        buffers.append(stack.allocate(256))
    frames[0].__exit__()
    buffers.append(stack.allocate(256))
    assert list(map(is_live, buffers)) == [False, True, True]
    frames[1].__exit__()
    assert stack.available == MIB and is_live(stack.allocate(256))


def test_a_frame_is_open_once_at_a_time(stack):
    frame = stack.frame()
    for _ in range(2):
        with frame, pytest.raises(RuntimeError, match="already open"):
            frame.__enter__()
    with pytest.raises(RuntimeError, match="not open"):
        frame.__exit__()


def test_forgetting_dead_shares_loses_no_live_one(stack):
    with stack.frame():
        kept = [stack.allocate(1) for _ in range(1000) if stack.allocate(1)]
    assert len(kept) == 1000 and not any(map(is_live, kept))
