"""A step that failed for the idle parts of huge pages fits when it is tried again, whatever its handler does."""

import contextlib

import pytest
from support import GIB, MIB

from gpualloc import OutOfMemoryError, Pool

ACTIVATION, KEPT = 100 * MIB, 60


@pytest.fixture
def sim(make_sim):
    return make_sim("80GiB")


@pytest.fixture
def pool(sim):
    pool = Pool(sim)
    with pool.allocate(10 * GIB):
        yield pool
    pool.check()


def step(pool):
    """Its activations lie in the pages of a huge temporary, and then it needs all but 4 GiB of the card."""
    pool.allocate(30 * GIB).free()
    activations = [pool.allocate(ACTIVATION) for _ in range(4 * KEPT)][::4]
    pool.allocate(66 * GIB - len(activations) * ACTIVATION).free()


def pages_made(sim, pool):
    pool.trim()
    before = sim._counts()["page_create"]
    pool.allocate(8 * GIB).free()
    return sim._counts()["page_create"] - before


HANDLERS = {
    "nothing": lambda pool: None,
    "a tiny block": lambda pool: pool.allocate(512),
    "a long block": lambda pool: pool.allocate(ACTIVATION),
    "trims and blocks": lambda pool: [(pool.allocate(ACTIVATION).free(), pool.trim()) for _ in range(3)],
}


@pytest.mark.parametrize("handler", HANDLERS)
@pytest.mark.parametrize(("tag", "shrinks_cutoffs"), [(None, False), (None, True), ("trainer", False)])
def test_the_second_try_fits(pool, handler, tag, shrinks_cutoffs):
    if shrinks_cutoffs:
        pool._shrink_cutoffs()
    with pool.tag(tag) if tag else contextlib.nullcontext():
        try:
            step(pool)
        except OutOfMemoryError:
            HANDLERS[handler](pool)  # while the traceback still holds the activations
        else:
            pytest.fail("the first try was to fail")
        step(pool)


def test_the_gaps_between_blocks_that_survive_a_failure_can_still_be_filled(pool):
    pool.allocate(30 * GIB).free()
    blocks = [pool.allocate(ACTIVATION) for _ in range(300)][::2]
    with pytest.raises(OutOfMemoryError):
        pool.allocate(50 * GIB)
    blocks += [pool.allocate(nbytes) for nbytes in [39 * GIB, *[ACTIVATION] * 150]]
    assert pool.stats().live_bytes > 78 * GIB


@pytest.mark.parametrize("change", ["a new limit", "an empty pool"])
def test_huge_pages_come_back(sim, change):
    pool = Pool(sim)
    weights = pool.allocate(10 * GIB)
    at_first = pages_made(sim, pool)
    with pytest.raises(OutOfMemoryError):
        step(pool)
    assert pages_made(sim, pool) > at_first
    if change == "a new limit":
        pool.limit = 80 * GIB
    else:
        weights.free()
        pool.trim()
        weights = pool.allocate(10 * GIB)
    assert pages_made(sim, pool) == at_first
