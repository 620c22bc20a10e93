"""A program that has run out of memory tries again with a little less, and must find small pages then."""

import contextlib

import pytest
from support import GIB, MIB, host_waits

from gpualloc import OutOfMemoryError, Pool

ACTIVATION = 200 * MIB


@pytest.fixture
def sim(make_sim):
    return make_sim("80GiB")


@pytest.fixture
def pool(sim):
    """It has 10 GiB of weights, and is growing back to 40 GiB, in pages of 320 MiB."""
    pool = Pool(sim)
    with pool.allocate(10 * GIB):
        pool.allocate(30 * GIB).free()
        pool.trim()
        yield pool
    pool.check()


def with_gaps(pool, count):
    return [pool.allocate(ACTIVATION) for _ in range(2 * count)][::2]


def fail(pool, margin=128 * MIB):
    """Asks for all but `margin` of the bytes that are not live."""
    with pytest.raises(OutOfMemoryError):
        pool.allocate(80 * GIB - pool.stats().live_bytes - margin)


def pages_made(sim, pool, count, nbytes):
    before = sim._counts()["page_create"]
    [pool.allocate(nbytes) for _ in range(count)]
    return sim._counts()["page_create"] - before


@pytest.mark.parametrize("trims", [1, 2])
def test_a_step_that_barely_fits_follows_one_that_failed_early(sim, trims):
    pool = Pool(sim)
    with pytest.raises(OutOfMemoryError):
        [pool.allocate(nbytes) for nbytes in (50 * GIB, 40 * GIB)]
    for _ in range(trims):
        pool.trim()
    pool.allocate(2 * GIB).free()
    activations = [pool.allocate(nbytes) for nbytes in [206 * MIB, 410 * MIB] * 3]
    del activations[::2]
    assert pool.allocate(80 * GIB - 3 * 410 * MIB - 400 * MIB)


@pytest.mark.parametrize("shrinks_cutoffs", [False, True])
@pytest.mark.parametrize("tag", [None, "trainer"])
def test_a_step_that_failed_for_its_large_pages_fits_the_next_time(pool, tag, shrinks_cutoffs):
    if shrinks_cutoffs:
        pool._shrink_cutoffs()
    with pool.tag(tag) if tag else contextlib.nullcontext():
        activations = with_gaps(pool, 30)
        fail(pool, margin=2 * GIB)
        activations.clear()
        activations += with_gaps(pool, 30)
        assert pool.allocate(68 * GIB - 30 * ACTIVATION)


def test_so_does_one_under_a_limit(device):
    pool, stream = Pool(device, limit=10 * GIB), device.stream()

    def step():
        activations = [pool.allocate(46 * MIB, stream) for _ in range(60)][::2]
        return pool.allocate(8 * GIB - len(activations) * 46 * MIB - 400 * MIB, stream)

    with pool.allocate(2 * GIB):
        pool.allocate(3 * GIB).free()
        pool.trim()
        with pytest.raises(OutOfMemoryError):
            step()
        assert step()
    pool.check()


@pytest.mark.parametrize(("gaps", "margin", "are_kept"), [(4, 128 * MIB, True), (8, 128 * MIB, False), (8, -MIB, True)])
def test_a_failure_costs_the_large_pages_only_if_they_caused_it_and_wasted_much(sim, pool, gaps, margin, are_kept):
    activations = with_gaps(pool, gaps)
    pool.allocate(4 * GIB).free()  # whole idle pages are no waste
    fail(pool, margin)
    del activations
    assert (pages_made(sim, pool, 1, GIB) == 0) == are_kept


def test_a_program_that_frees_nothing_after_a_failure_keeps_its_pages_and_fills_their_gaps(sim, pool):
    survivors = with_gaps(pool, 30)
    pool.allocate(4 * GIB).free()
    reserved = pool.stats().reserved_bytes
    fail(pool)
    assert pages_made(sim, pool, len(survivors), ACTIVATION) == 0
    assert pool.stats().reserved_bytes == reserved


def test_pages_that_are_busy_at_the_next_request_are_used_again(sim, pool):
    stream = sim.stream()
    activations = [pool.allocate(ACTIVATION, stream) for _ in range(60)][::2]
    fail(pool)
    stream.launch(lambda: None)
    del activations
    made, waits = sim._counts()["page_create"], host_waits(sim)
    [pool.allocate(ACTIVATION, stream) for _ in range(50)]
    assert (sim._counts()["page_create"], host_waits(sim)) == (made, waits)


def test_large_pages_return_where_the_steps_that_follow_have_room(sim, pool):
    activations = with_gaps(pool, 30)
    fail(pool)
    del activations
    made = []
    for _ in range(4):
        made.append(pages_made(sim, pool, 100, ACTIVATION))
        pool.trim()
    assert made[-1] < 100 < made[0] / 4


def test_a_hopeless_request_leaves_the_pages_that_follow_as_large_as_they_were(sim, pool):
    fail(pool, margin=-MIB)
    assert pages_made(sim, pool, 100, ACTIVATION) < 100
