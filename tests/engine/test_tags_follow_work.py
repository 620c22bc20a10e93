"""Which code is inside a tag: its tasks, threads and generators, and nobody else's."""

import asyncio
import contextlib
import contextvars
import ctypes
import random
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import BACKINGS, KIB, MIB

from gpualloc import Pool, scratch


@pytest.fixture
def pool(sim):
    return Pool(sim)


def tag_of(pool, buffer):
    (block,) = (block for block in pool.snapshot().blocks if block.ptr <= buffer.ptr < block.ptr + block.size)
    return block.tag


def tag_now(pool):
    """Of a miss, which releases the GIL, and of a hit."""
    pool.trim()
    (tag,) = {tag_of(pool, pool.allocate(KIB)) for _ in range(2)}
    return tag


def in_thread(function, *args):
    results = []
    thread = threading.Thread(target=lambda: results.append(function(*args)))
    thread.start(), thread.join()
    return results[0]


def tags_inside(pool, name):
    with pool.tag(name):
        while True:
            yield tag_now(pool)


def test_a_task_has_the_tags_that_it_started_in_while_they_last(pool):
    async def look(event=None):
        if event is not None:
            await event.wait()
        return tag_now(pool)

    @contextlib.asynccontextmanager
    async def wrapped(name):
        with pool.tag(name):
            yield

    async def main():
        stranger, ended = asyncio.create_task(look()), asyncio.Event()
        with pool.tag("outer"):
            async with wrapped("kv"):
                late = asyncio.create_task(look(ended))
                assert await asyncio.gather(stranger, look(), asyncio.to_thread(tag_now, pool)) == ["all", "kv", "kv"]
            ended.set()
            assert await late == "outer"

    with pool.tag("all"):
        asyncio.run(main())


def test_tasks_that_take_turns_keep_their_own_tags(pool):
    async def work(name):
        with pool.tag(name) if name else contextlib.nullcontext():
            for _ in range(3):
                await asyncio.sleep(0)
                assert tag_now(pool) == name
                assert await asyncio.get_running_loop().run_in_executor(None, tag_now, pool) == name

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        await asyncio.gather(work("a"), work(None), work("b"))

    asyncio.run(main())


def test_a_tag_is_found_among_many_context_variables(pool):
    def look():
        with pool.tag("kv"):
            inside = contextvars.copy_context()
        with pool.tag("weights"):
            for number in range(3000):
                contextvars.ContextVar(str(number)).set([None, inside, (number,)][number % 3])
            return tag_now(pool), inside.run(tag_now, pool), contextvars.Context().run(tag_now, pool)

    assert contextvars.Context().run(look) == ("weights", None, None)


def test_a_thread_has_the_tags_that_it_started_in_while_they_last(pool):
    turns, seen = threading.Barrier(2, timeout=60), []

    class Worker(threading.Thread):
        def run(self):
            for _ in range(2):
                turns.wait()
                seen.append((tag_now(pool), in_thread(tag_now, pool)))
                turns.wait()

    worker = Worker()
    with pool.tag("kv"):
        worker.start()
        turns.wait(), turns.wait()
    with pool.tag("kv"):  # another block, which it did not start in
        turns.wait(), turns.wait()
    worker.join()
    assert seen == [("kv", "kv"), (None, None)]
    assert "run" not in vars(worker)


def test_a_job_has_its_submitters_tag_and_not_its_workers(pool):
    with ThreadPoolExecutor(1) as workers, pool.tag("kv"):
        assert workers.submit(tag_now, pool=pool).result() == "kv"
        assert contextvars.Context().run(workers.submit, tag_now, pool).result() is None


def test_a_generator_has_its_tag_wherever_it_runs_and_its_caller_does_not(pool):
    generator = tags_inside(pool, "kv")
    assert in_thread(next, generator) == "kv"
    assert [in_thread(tag_now, pool) for _ in range(5)] == [None] * 5  # these reuse the first thread's id
    assert (next(generator), tag_now(pool)) == ("kv", None)
    with pool.tag("weights"):
        assert (next(generator), tag_now(pool), in_thread(tag_now, pool)) == ("kv", "weights", "weights")


def test_a_generator_passes_its_tag_on_and_is_not_kept_alive(pool):
    def outer():
        inner = tags_inside(pool, "inner")
        next(inner)
        with pool.tag("outer"):
            yield next(inner), tag_now(pool), in_thread(tag_now, pool)

    generator = outer()
    assert next(generator) == ("inner", "outer", "outer")
    watch = weakref.ref(generator)
    del generator
    assert watch() is None


def test_an_async_generators_caller_does_not_have_its_tag(pool):
    async def tokens():
        with pool.tag("kv"):
            await asyncio.sleep(0)
            yield tag_now(pool)

    async def main():
        return [(tag, tag_now(pool)) async for tag in tokens()]

    assert asyncio.run(main()) == [("kv", None)]


def test_a_tag_that_outlives_its_generator_is_not_the_next_generators(pool):
    def look(tag=None):
        if tag is not None:
            tag.__enter__()
        yield tag_now(pool)

    tag = pool.tag("kv")
    assert [next(look(tag)), next(look()), next(look())] == ["kv", None, None]


def test_a_tag_can_be_wrapped_in_a_context_manager(pool):
    @contextlib.contextmanager
    def wrapped():
        with pool.tag("kv"):
            yield

    with contextlib.ExitStack() as stack:
        stack.enter_context(wrapped())
        assert tag_now(pool) == "kv"
    assert tag_now(pool) is None


def test_a_thread_that_python_did_not_start_has_no_tag(pool):
    libc, thread, seen = ctypes.CDLL(None), ctypes.c_ulong(), []
    body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: seen.append(tag_now(pool)))
    with pool.tag("kv"):
        assert libc.pthread_create(ctypes.byref(thread), None, body, None) == 0
        libc.pthread_join(thread, None)
    assert seen == [None]


@pytest.mark.parametrize("backing", BACKINGS)
@pytest.mark.parametrize("seed", range(3))
def test_each_block_of_a_capture_has_its_own_tag(sim, backing, seed):
    pool, stream, draw, held = Pool(sim, backing=backing, limit=96 * MIB), sim.stream(), random.Random(seed), []
    for _ in range(3):
        with stream.capture() as graph:
            for _ in range(60):
                name = draw.choice(["a", "b", None])
                with pool.tag(name) if name else contextlib.nullcontext():
                    held.append(pool.allocate(draw.choice([KIB, 300 * KIB, MIB, 2 * MIB]), stream))
                assert tag_of(pool, held[-1]) == name
                if len(held) > 4:
                    held.pop(draw.randrange(4)).free()
        pool.check()
        held.clear()
        graph.destroy()
    pool.trim()
    assert pool.stats().reserved_bytes == 0


def test_scratch_shares_nothing_between_tags_or_across_a_sleep(pool):
    with pool.tag("kv"):
        tagged = scratch(MIB, pool=pool)
        assert scratch(KIB, pool=pool).ptr == tagged.ptr
    plain = scratch(KIB, pool=pool)
    assert tag_of(pool, plain) is None
    pool.sleep(keep=False)
    with pool.tag("kv"), pytest.warns(RuntimeWarning, match="asleep"):
        fresh = scratch(KIB, pool=pool)
    for share in (fresh, scratch(KIB, pool=pool)):
        assert share.ptr not in (tagged.ptr, plain.ptr)
        share.view(0, 4).copy_from(b"good")


@pytest.mark.parametrize("keep", [True, False])
def test_a_sleep_says_which_tags_had_nothing(pool, keep):
    with pytest.warns(RuntimeWarning, match="nothing to put to sleep in the pool"):
        pool.sleep(keep=keep)
    with pool.tag("idle"):
        pool.allocate(MIB)
    with pool.tag("kv"):
        held = pool.allocate(MIB)
    with pytest.warns(RuntimeWarning, match="under the tag 'idle'\\."):
        pool.sleep("kv", "idle", keep=keep)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pool.sleep("kv", keep=keep), pool.sleep(keep=keep)
    held.free()


def test_allocating_in_a_sleeping_tag_warns_once(pool):
    with pool.tag("kv"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        held = [pool.allocate(KIB)]
        pool.sleep("kv"), pool.wake("kv")
        held.append(pool.allocate(8 * MIB))
        assert not caught
        pool.sleep("kv")
        held.append(pool.allocate(KIB))
        assert len(caught) == 1
        held.append(pool.allocate(64 * MIB))
    assert ["'kv', which is asleep" in str(warning.message) for warning in caught] == [True]
