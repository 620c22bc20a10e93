"""Large pages for speed and small ones for survivors, and the promise that holds whichever a block gets."""

import heapq
import random

import pytest
from kernels import kernels_for
from support import GIB, KIB, MIB

from gpualloc import OutOfMemoryError, Pool


def largest_page_under(nbytes, limit):
    """The table in docs/guarantees.md."""
    if nbytes < MIB:
        return 2 * MIB
    return max(2 * MIB, min(32 * MIB, limit // 1024) if nbytes < 32 * MIB else min(512 * MIB, limit // 128))


def promised(pool, buffers):
    """What the limit leaves if every live block reached a largest page further on both sides."""
    reaches = [(buffer, largest_page_under(buffer.nbytes, pool.limit)) for buffer in buffers]
    pinned = end = 0
    for low, high in sorted((buffer.ptr - page, buffer.ptr + buffer.nbytes + page) for buffer, page in reaches):
        pinned += max(high - max(low, end), 0)
        end = max(end, high)
    return max(pool.limit - pinned, 0) // (2 * MIB) * 2 * MIB


def calls(sim, name):
    return sim._counts()[name]


@pytest.mark.parametrize("limit", [GIB, 12 * GIB, 70 * GIB])
@pytest.mark.parametrize("seed", range(4))
def test_whatever_the_stated_pages_leave_can_be_allocated(make_sim, limit, seed):
    sim, chance = make_sim("80GiB"), random.Random(seed)
    pool, streams, live, probes = Pool(sim, limit=limit), [None, sim.stream(), sim.stream()], [], 0
    for _ in range(12):
        largest = chance.choice([MIB, 8 * MIB, 64 * MIB, limit // 16, limit // 2])
        for _ in range(60):
            if nbytes := min(chance.randint(largest // 8, largest), promised(pool, live)):
                live.append(pool.allocate(nbytes, chance.choice(streams)))
        live = [buffer for buffer in live if chance.random() < (0.3 if buffer.nbytes < limit // 64 else 0.05)]
        if chance.random() < 0.3:
            pool.trim()
        if chance.random() < 0.5:
            probes += pool.allocate(promised(pool, live), chance.choice(streams)).nbytes > limit // 4
    assert probes > 0
    assert pool.stats().peak_reserved_bytes <= limit
    pool.check()


def test_small_survivors_do_not_pin_the_pages_of_a_huge_block_before_them(make_sim):
    pool = Pool(make_sim("80GiB"))
    pool.allocate(32 * GIB)
    survivors = [pool.allocate(16 * MIB) for _ in range(2048)]
    survivors = survivors[::32]  # one in each of the huge block's pages, if it had got them
    assert pool.stats().peak_reserved_bytes <= 33 * GIB  # they were exchanged, not left beside the new ones
    pool.trim()
    assert pool.stats().reserved_bytes <= len(survivors) * 64 * MIB


def test_busy_huge_pages_are_exchanged_only_once_their_work_has_finished(make_sim):
    sim, order = make_sim("80GiB"), []
    pool, stream = Pool(sim, limit=16 * GIB), sim.stream()
    with pool.allocate(16 * GIB, stream) as huge:
        stream.launch(lambda view: order.append("ran"), huge.view(0, KIB))
    small = pool.allocate(2 * MIB, stream)
    assert order == ["ran"]
    assert 15 * GIB < pool.stats().reserved_bytes <= 16 * GIB  # only as much as it took was released
    assert small.nbytes == 2 * MIB
    pool.check()


def test_a_huge_request_takes_few_pages(make_sim):
    sim = make_sim("80GiB")
    assert Pool(sim).allocate(60 * GIB).nbytes == 60 * GIB
    assert calls(sim, "page_create") <= 128


def test_a_pool_that_is_trimmed_at_every_step_grows_again_in_few_pages(make_sim):
    sim = make_sim("80GiB")
    pool, made = Pool(sim), []
    for _ in range(2):
        before = calls(sim, "page_create")
        [pool.allocate(100 * MIB) for _ in range(300)]
        made.append(calls(sim, "page_create") - before)
        pool.trim()
    assert made[1] <= 200 < made[0] / 4


def serve(pool, trims, pairs=7000):
    """A prompt's large temporaries, then the many small blocks of decoding."""
    [pool.allocate(64 * MIB) for _ in range(16)]
    for _ in range(trims):
        pool.trim()
    for _ in range(pairs):
        pool.allocate(KIB)


@pytest.mark.parametrize("trims", [1, 6])
def test_small_blocks_between_trims_do_not_shrink_the_pages_that_follow(make_sim, trims):
    sim = make_sim("80GiB")
    pool = Pool(sim)
    for _ in range(6):
        before = calls(sim, "page_create")
        serve(pool, trims)
    assert calls(sim, "page_create") - before < 45


@pytest.mark.parametrize("pairs", [(7000, 7000, 30_000), (300_000,) * 3], ids=["ended", "far apart"])
def test_pages_shrink_again_where_no_trim_is_near(make_sim, pairs):
    sim = make_sim("80GiB")
    pool = Pool(sim)
    for count in pairs:
        serve(pool, 1, count)
    before = calls(sim, "page_create")
    serve(pool, 0, 0)
    assert calls(sim, "page_create") - before > 90


def test_a_new_model_does_not_get_the_large_pages_of_the_last_ones_steps(make_sim):
    pool = Pool(make_sim("80GiB"))
    pool.allocate(40 * GIB).free()
    pool.trim()
    weights = pool.allocate(400 * MIB)
    assert pool.stats().reserved_bytes - weights.nbytes < 32 * MIB


def test_long_blocks_share_no_page_with_their_neighbours(make_sim):
    pool = Pool(make_sim("80GiB"))
    pool.allocate(78 * GIB).free()
    pool.trim()
    buffers = [pool.allocate(202 * MIB) for _ in range(70)]
    del buffers[::2]
    pool.trim()
    assert pool.stats().reserved_bytes == 35 * 202 * MIB


@pytest.mark.parametrize(("card", "page"), [(8 * GIB, 4 * MIB), (80 * GIB, 24 * MIB), (160 * GIB, 24 * MIB)])
def test_pages_shrink_only_so_far_with_no_room_left(make_sim, card, page):
    sim = make_sim(card)
    pool = Pool(sim)
    pool.allocate(card - GIB // 4).free()
    pool.trim()
    before = calls(sim, "page_create")
    pool.allocate(240 * MIB)
    assert calls(sim, "page_create") - before == 240 * MIB // page


def test_pages_shrink_as_the_card_fills(make_sim):
    sim = make_sim("80GiB")
    pool, blocks, made = Pool(sim), [], []
    for _ in range(78):
        before = calls(sim, "page_create")
        blocks += [pool.allocate(128 * MIB) for _ in range(8)]
        made.append(calls(sim, "page_create") - before)
    assert (made[0], made[-1]) == (GIB // (32 * MIB), GIB // (24 * MIB))


@pytest.mark.parametrize("pairs", [10_000, 100_000])  # short of the most credit that it can have, and past it
def test_a_pool_that_seldom_grows_uses_small_pages_but_not_for_a_whole_burst(make_sim, pairs):
    sim = make_sim("80GiB")
    pool = Pool(sim)
    for _ in range(pairs):
        pool.allocate(KIB)
    blocks = [pool.allocate(16 * MIB) for _ in range(4)]
    assert calls(sim, "page_create") > 16
    blocks += [pool.allocate(16 * MIB) for _ in range(2000)]
    assert calls(sim, "page_create") < 2200


def test_a_request_that_fails_releases_nothing(make_sim):
    sim = make_sim("80GiB")
    pool = Pool(sim)
    kept = pool.allocate(40 * GIB)
    [pool.allocate(nbytes) for nbytes in [8 * GIB, *[8 * MIB] * 1500]]
    reserved = pool.stats().reserved_bytes
    with pytest.raises(OutOfMemoryError):
        pool.allocate(kept.nbytes + GIB)
    assert (pool.stats().reserved_bytes, calls(sim, "page_release")) == (reserved, 0)


@pytest.mark.parametrize(("survivor", "temporary"), [(MIB, 256 * MIB), (32 * MIB, 8 * GIB)])
def test_survivors_between_temporaries_come_to_get_smaller_pages(make_sim, survivor, temporary):
    pool, chance, survivors, temporaries = Pool(make_sim("256GiB")), random.Random(1), [], []
    for _ in range(6 * GIB // (survivor + 2 * MIB)):
        survivors.append(pool.allocate(chance.randint(survivor, 2 * survivor)))
        temporaries += [pool.allocate(chance.randint(4 * survivor, temporary)) for _ in range(3)]
        while len(temporaries) > 8:
            temporaries.pop(chance.randrange(len(temporaries)))
    stats = pool.stats()
    assert stats.peak_reserved_bytes < 1.25 * stats.peak_live_bytes
    pool.check()


def outlive(pool, seed, largest_survivor, steps):
    """A quarter of the blocks are small, and live hundreds of times as long as the rest. Returns reserved / live."""
    chance, live = random.Random(seed), []
    pool.reset_peaks()
    for step in range(steps):
        survives = chance.random() < 0.25
        nbytes = chance.randint(MIB, largest_survivor) if survives else chance.randint(4 * MIB, 256 * MIB)
        heapq.heappush(live, (step + chance.expovariate(1 / 4000 if survives else 1 / 10), step, pool.allocate(nbytes)))
        while live and live[0][0] <= step:
            heapq.heappop(live)
    pool.check()
    return pool.stats().peak_reserved_bytes / pool.stats().peak_live_bytes


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("largest_survivor", [2 * MIB, 8 * MIB])
@pytest.mark.parametrize("past", ["tiny blocks", "the same job"])
def test_survivors_stay_tight_and_cheap_whatever_the_pool_did_before(make_sim, past, largest_survivor, seed):
    pool = Pool(make_sim("80GiB"))
    if past == "tiny blocks":
        for _ in range(50_000):
            pool.allocate(KIB)
    else:
        outlive(pool, seed + 10, largest_survivor, 10_000)
    pool.trim()
    moved = pool.stats().pages_moved
    assert outlive(pool, seed, largest_survivor, 20_000) < 1.17
    assert pool.stats().pages_moved - moved < 6000


@pytest.mark.parametrize("is_busy", [False, True])
def test_small_pages_that_keep_moving_are_replaced_once_their_work_has_finished(make_sim, is_busy):
    sim = make_sim("80GiB")
    pool, stream, chance, kernels = Pool(sim, slack=0), sim.stream(), random.Random(0), kernels_for(sim)
    for _ in range(50_000):
        pool.allocate(KIB)
    blocks = [pool.allocate(64 * MIB, stream) for _ in range(16)]
    for _ in range(300):
        block = blocks.pop(chance.randrange(len(blocks)))
        if is_busy:
            kernels.fill(stream, block.view(0, KIB), 1)
            kernels.verify(stream, block.view(0, KIB), 1)
        del block
        blocks.append(pool.allocate(chance.randint(16 * MIB, 128 * MIB), stream))
    assert calls(sim, "page_release") == 0 if is_busy else calls(sim, "page_release") > 200
    stream.synchronize()
    assert kernels.mismatches() == 0
    pool.check()


@pytest.mark.parametrize(("weights", "are_replaced"), [(50 * GIB, True), (62 * GIB, False)])
def test_no_page_is_replaced_on_a_card_that_is_nearly_full(make_sim, weights, are_replaced):
    sim = make_sim("80GiB")
    pool, chance = Pool(sim, slack=0), random.Random(0)
    for _ in range(50_000):
        pool.allocate(KIB)
    blocks = [pool.allocate(64 * MIB) for _ in range(16)]
    with pool.allocate(weights):
        for _ in range(300):
            del blocks[chance.randrange(len(blocks))]
            blocks.append(pool.allocate(chance.randint(16 * MIB, 128 * MIB)))
    assert (calls(sim, "page_release") > 0) == are_replaced


def test_small_blocks_get_large_pages_again_once_the_survivors_have_gone(make_sim):
    sim = make_sim("80GiB")
    pool = Pool(sim)
    survivors = [pool.allocate(MIB) for _ in range(3200)][::32]
    large = pool.allocate(GIB)
    assert pool.stats().idle_bytes > 2 * GIB
    pool.allocate(4 * GIB)
    before = calls(sim, "page_create")
    del survivors, large
    pool.trim()
    [pool.allocate(8 * MIB) for _ in range(512)]
    assert calls(sim, "page_create") - before < 200
