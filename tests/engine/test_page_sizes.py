"""Large pages for speed and small ones for survivors, and the promise that holds whichever a block gets."""

import contextlib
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
    return max(2 * MIB, min(64 * MIB, limit // 1024) if nbytes < 64 * MIB else min(512 * MIB, limit // 400))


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
    assert pool.stats().reserved_bytes <= len(survivors) * 2 * largest_page_under(16 * MIB, 80 * GIB)


def test_busy_huge_pages_are_exchanged_only_once_their_work_has_finished(make_sim):
    sim, order = make_sim("80GiB"), []
    pool, stream = Pool(sim, limit=32 * GIB), sim.stream()
    with pool.allocate(32 * GIB, stream) as huge:
        stream.launch(lambda view: order.append("ran"), huge.view(0, KIB))
    small = pool.allocate(2 * MIB, stream)
    assert order == ["ran"]
    assert 31 * GIB < pool.stats().reserved_bytes <= 32 * GIB  # only as much as it took was released
    assert small.nbytes == 2 * MIB
    pool.check()


def test_a_huge_request_takes_few_pages(make_sim):
    sim = make_sim("80GiB")
    assert Pool(sim).allocate(60 * GIB).nbytes == 60 * GIB
    assert calls(sim, "page_create") <= 400


def pages_made(sim, pool, nbytes):
    before = calls(sim, "page_create")
    with pool.allocate(nbytes):
        return calls(sim, "page_create") - before


def ask_for_too_much(pool):
    with pytest.raises(OutOfMemoryError):
        pool.allocate(79 * GIB)


HISTORIES = {
    "many tiny blocks": lambda pool: [pool.allocate(KIB).free() for _ in range(20_000)],
    "a full card": lambda pool: pool.allocate(70 * GIB),
    "a trim at every step": lambda pool: [(pool.allocate(GIB).free(), pool.trim()) for _ in range(5)],
    "a trim before a free": lambda pool: (pool.allocate(40 * GIB), pool.trim()),
    "a hopeless request": ask_for_too_much,
    "many moves": lambda pool: outlive(pool, 0, 2 * MIB, 256 * MIB, 1000),
}


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("nbytes", [200 * MIB, 4 * GIB])
def test_a_request_takes_the_same_pages_whatever_the_pool_did_before(make_sim, history, nbytes):
    sim = make_sim("80GiB")
    pool = Pool(sim)
    with pool.allocate(2 * GIB):
        at_first = pages_made(sim, pool, nbytes)
        HISTORIES[history](pool)
        pool.trim()
        assert pages_made(sim, pool, nbytes) == at_first > 1


def pages_of_a_step(sim, pool, blocks=100):
    """It grows block by block, frees them all, and trims."""
    before = calls(sim, "page_create")
    [pool.allocate(200 * MIB) for _ in range(blocks)]
    pool.trim()
    return calls(sim, "page_create") - before


def test_a_loop_that_trims_at_every_step_comes_to_regrow_on_fewer_pages(make_sim):
    sim = make_sim("80GiB")
    pool = Pool(sim)
    with pool.allocate(GIB):
        first, *_, last = [pages_of_a_step(sim, pool) for _ in range(4)]
    assert last < first


@pytest.mark.parametrize("end", ["a small step", "an empty pool"])
def test_pages_are_small_again_after_such_a_loop(make_sim, end):
    sim = make_sim("80GiB")
    pool = Pool(sim)
    with pool.allocate(GIB) if end == "a small step" else contextlib.nullcontext():
        *_, at_first = [pages_of_a_step(sim, pool, blocks=2) for _ in range(3)]
        for blocks in [100, 100, 100, 2] if end == "a small step" else [100] * 3:
            pages_of_a_step(sim, pool, blocks)
        assert pages_of_a_step(sim, pool, blocks=2) == at_first


def test_a_program_that_shrinks_for_good_after_such_a_loop_is_not_priced_by_its_old_peak(make_sim):
    sim = make_sim("80GiB")
    pool = Pool(sim)
    with pool.allocate(KIB):
        for _ in range(3):
            pages_of_a_step(sim, pool)
        blocks = [pool.allocate(nbytes) for nbytes in (2 * MIB, 20 * MIB, 70 * MIB)]
        assert pool.stats().reserved_bytes < 1.1 * sum(block.nbytes for block in blocks)


@pytest.mark.parametrize("nbytes", [2 * MIB, 6 * MIB, 20 * MIB, 202 * MIB])
def test_a_first_block_reserves_no_more_than_itself(make_sim, nbytes):
    pool = Pool(make_sim("80GiB"))
    with pool.allocate(nbytes):
        assert pool.stats().reserved_bytes == nbytes


def test_pages_grow_with_the_request_and_the_live_bytes_and_shrink_under_a_limit(make_sim):
    def page_size(nbytes, live, limit=None):
        sim = make_sim("80GiB")
        pool = Pool(sim, limit=limit)
        with pool.allocate(live):
            return nbytes / pages_made(sim, pool, nbytes)

    usual = page_size(256 * MIB, GIB)
    assert page_size(256 * MIB, GIB, limit=2 * GIB) < usual < min(page_size(GIB, GIB), page_size(256 * MIB, 16 * GIB))


def test_blocks_that_pile_up_get_larger_pages_than_those_that_die_one_by_one(make_sim):
    def pages_for_more(dead):
        sim = make_sim("80GiB")
        pool = Pool(sim)
        with pool.allocate(4 * GIB):
            blocks = [pool.allocate(KIB * 512) for _ in range(dead)]
            del blocks[::2]  # no page comes free
            return pages_made(sim, pool, 40 * MIB)

    assert pages_for_more(dead=0) < pages_for_more(dead=1200)


def test_long_blocks_share_no_page_with_their_neighbours(make_sim):
    pool = Pool(make_sim("80GiB"))
    buffers = [pool.allocate(402 * MIB) for _ in range(70)]
    del buffers[::2]
    pool.trim()
    assert pool.stats().reserved_bytes == 35 * 402 * MIB


def test_a_request_that_fails_releases_nothing(make_sim):
    sim = make_sim("80GiB")
    pool = Pool(sim)
    kept = pool.allocate(40 * GIB)
    [pool.allocate(nbytes) for nbytes in [8 * GIB, *[8 * MIB] * 1500]]
    reserved = pool.stats().reserved_bytes
    with pytest.raises(OutOfMemoryError):
        pool.allocate(kept.nbytes + GIB)
    assert (pool.stats().reserved_bytes, calls(sim, "page_release")) == (reserved, 0)


def test_a_request_that_fails_because_a_neighbour_has_come_releases_nothing(make_sim):
    sim = make_sim("80GiB")
    pool, neighbour = Pool(sim), Pool(sim._new_context())
    [pool.allocate(8 * MIB) for _ in range(1500)]
    with neighbour.allocate(60 * GIB), pytest.raises(OutOfMemoryError):
        pool.allocate(40 * GIB)
    assert calls(sim, "page_release") == 0


def test_idle_pages_are_exchanged_for_a_request_that_fits_because_a_neighbour_has_left(make_sim):
    sim = make_sim("80GiB")
    pool, neighbour = Pool(sim), Pool(sim._new_context())
    with neighbour.allocate(70 * GIB):
        [pool.allocate(8 * MIB) for _ in range(1100)]
    neighbour.trim()
    with pool.allocate(12 * GIB):
        assert pool.stats().reserved_bytes < 13 * GIB


def test_old_addresses_are_unmapped_by_a_miss_that_needs_no_page(make_sim):
    sim = make_sim("80GiB")
    pool, busy, other, signal = Pool(sim), sim.stream(), sim.stream(), sim.signal()
    blocks = [pool.allocate(64 * MIB, busy) for _ in range(16)]
    busy.wait_signal(signal)
    del blocks[::2]
    pool.allocate(512 * MIB, busy).free()
    other.set_signal(signal)
    sim.synchronize()
    before = sim._counts()
    assert before["mappings"] > before["pages"]
    with pool.allocate(512 * MIB, other):
        after = sim._counts()
    assert (after["mappings"], after["page_map"]) == (after["pages"], before["page_map"])


def outlive(pool, seed, survivor, temporary, steps):
    """A quarter of the blocks are short, and live hundreds of times as long as the rest. Returns reserved / live."""
    chance, live = random.Random(seed), []
    for step in range(steps):
        survives = chance.random() < 0.25
        nbytes = chance.randint(survivor // 2, survivor) if survives else chance.randint(2 * survivor, temporary)
        heapq.heappush(live, (step + chance.expovariate(1 / 4000 if survives else 1 / 10), step, pool.allocate(nbytes)))
        while live and live[0][0] <= step:
            heapq.heappop(live)
    pool.check()
    return pool.stats().peak_reserved_bytes / pool.stats().peak_live_bytes


@pytest.mark.parametrize(("survivor", "temporary"), [(2 * MIB, 256 * MIB), (16 * MIB, GIB), (64 * MIB, 4 * GIB)])
def test_survivors_between_temporaries_keep_little_idle_memory(make_sim, survivor, temporary):
    roomy = Pool(make_sim("256GiB"))
    assert outlive(roomy, 1, survivor, temporary, 6000) < 1.25
    limit = int(1.2 * roomy.stats().peak_live_bytes)
    assert outlive(Pool(make_sim("256GiB"), limit=limit), 1, survivor, temporary, 6000) <= 1.2


@pytest.mark.parametrize("is_busy", [False, True])
def test_outgrown_pages_are_replaced_once_their_work_has_finished_and_moved_until_then(make_sim, is_busy):
    sim = make_sim("80GiB")
    pool, stream, kernels = Pool(sim, limit=2 * GIB), sim.stream(), kernels_for(sim)
    blocks = [pool.allocate(64 * MIB, stream) for _ in range(16)]  # on the smallest pages
    pool.limit = None
    if is_busy:
        kernels.fill(stream, blocks[0].view(0, KIB), 1)
        kernels.verify(stream, blocks[0].view(0, KIB), 1)
    del blocks[::2]
    with pool.allocate(512 * MIB, stream):
        stats = pool.stats()
    assert stats.reserved_bytes == GIB
    assert (stats.pages_moved > 0, calls(sim, "page_release") > 0) == (is_busy, not is_busy)
    stream.synchronize()
    assert kernels.mismatches() == 0
    pool.check()


def test_a_freed_block_joins_the_narrow_gaps_that_a_trim_has_made_ready(sim):
    pool = Pool(sim, limit=GIB)
    blocks = [pool.allocate(3 * MIB // 2) for _ in range(5)]
    start = blocks[1].ptr
    del blocks[1::2]
    pool.trim()
    del blocks[1]
    assert pool.allocate(3 * MIB).ptr == start
    pool.check()
