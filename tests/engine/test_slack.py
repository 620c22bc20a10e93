"""`slack` trades memory for fewer moves."""

import math
import random

import pytest
from support import GIB, MIB

from gpualloc import Pool


def ragged_steps(pool, seed, steps):
    chance, live = random.Random(seed), []
    for _ in range(steps):
        live.append(pool.allocate(chance.randrange(MIB, 200 * MIB)))
        if len(live) > 20:
            live.pop(chance.randrange(len(live)))
    return pool.stats()


def test_more_slack_takes_more_memory_and_moves_less(make_sim):
    tight, loose = (ragged_steps(Pool(make_sim("80GiB"), slack=slack), 1, 2000) for slack in (0, 1.0))
    assert loose.pages_moved == 0 < tight.pages_moved
    assert tight.peak_reserved_bytes < loose.peak_reserved_bytes <= 2 * loose.peak_live_bytes


def test_moves_earn_slack_and_more_of_it_under_a_limit(make_sim):
    none, earned = (ragged_steps(Pool(make_sim("80GiB"), slack=slack), 1, 16000) for slack in (0, None))
    capped = Pool(make_sim("80GiB"), limit=2 * earned.peak_live_bytes)
    warm = ragged_steps(capped, 1, 16000)
    assert earned.pages_moved < none.pages_moved
    assert earned.peak_reserved_bytes < 1.15 * earned.peak_live_bytes < warm.peak_reserved_bytes
    assert ragged_steps(capped, 2, 4000).pages_moved == warm.pages_moved


def test_a_limit_overrides_the_slack(make_sim):
    peak = ragged_steps(Pool(make_sim("80GiB")), 1, 2000).peak_live_bytes
    stats = ragged_steps(Pool(make_sim("80GiB"), slack=1.0, limit=int(1.1 * peak)), 1, 2000)
    assert stats.pages_moved > 0
    assert stats.peak_reserved_bytes <= 1.1 * peak


def test_a_full_card_overrides_the_slack(make_sim):
    pool = Pool(make_sim("1GiB"), slack=1e300)
    blocks = [pool.allocate(GIB // 16) for _ in range(16)]
    del blocks[::2]
    assert pool.allocate(GIB // 2).nbytes == GIB // 2


def test_slack_can_be_read_and_changed(sim):
    pool = Pool(sim)
    assert pool.slack is None
    for slack in (0, 0.25, 3, None):
        pool.slack = slack
        assert pool.slack == slack


@pytest.mark.parametrize("slack", [-0.1, math.nan, math.inf, -math.inf])
def test_a_negative_or_non_finite_slack_is_refused(sim, slack):
    with pytest.raises(ValueError, match="slack"):
        Pool(sim, slack=slack)
    pool = Pool(sim, slack=0.5)
    with pytest.raises(ValueError, match="slack"):
        pool.slack = slack
    assert pool.slack == 0.5


def test_slack_spares_the_long_ranges_of_several_streams(make_sim):
    sim, chance, live = make_sim("80GiB"), random.Random(2), []
    pool, streams = Pool(sim, slack=1.0), [sim.stream() for _ in range(4)]
    for _ in range(20_000):
        live.append(pool.allocate(int(MIB * 2 ** chance.uniform(0, 10)), chance.choice(streams)))
        if len(live) > 6:
            live.pop(chance.randrange(len(live)))
    stats = pool.stats()
    assert stats.pages_moved == 0
    assert stats.peak_reserved_bytes < 1.5 * stats.peak_live_bytes
