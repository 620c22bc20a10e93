import gc
import random
import threading
import weakref

import pytest
from support import KIB, MIB, host_waits, overlap, read_slowly

from gpualloc import Pool, Stack, default_pool


@pytest.fixture
def stack(device):
    return Stack("1MiB", Pool(device))


def test_the_head_moves_by_aligned_sizes(stack):
    assert (stack.available, stack.pool.stats().reserved_bytes) == (MIB, 0)
    first, second = stack.allocate(1), stack.allocate(1000)
    assert (second.ptr - first.ptr, stack.available, second.pool) == (256, MIB - 1280, stack.pool)
    assert "head 1280" in str(stack)
    del second, first
    assert (stack.available, stack.high_water, stack.device) == (MIB, 1280, stack.pool.device)
    assert f"[0, {MIB}) last used on stream 0x0" in str(stack)
    stack.reset_peaks()
    assert stack.high_water == 0


def test_what_does_not_fit_overflows_and_is_counted(stack):
    buffers = [stack.allocate(nbytes) for nbytes in (MIB - 256, 300, 2 * MIB, 256)]
    assert (stack.available, stack.high_water_overflow, stack.pool.stats().live_blocks) == (0, 2 * MIB + 300, 3)
    del buffers
    stack.reset_peaks()
    assert (stack.high_water_overflow, stack.pool.stats().live_bytes) == (0, MIB)


def test_frees_out_of_order_by_the_collector_and_by_other_threads(stack):
    chance, live = random.Random(1), []
    for step in range(400):
        live.append(stack.allocate(chance.randrange(1, 9 * KIB)))
        assert not any(overlap(live[-1], other) for other in live[:-1])
        while len(live) > chance.randrange(12):
            doomed = [live.pop(chance.randrange(len(live)))]
            if step % 7 == 0:
                thread = threading.Thread(target=doomed.pop().free)
                thread.start()
                thread.join()
            elif step % 7 == 1:
                doomed.append(doomed)
        stack.pool.check()
    del live, doomed
    gc.collect()
    assert stack.available == MIB


def test_only_the_overlapping_users_are_waited_for(device, kernels, stack):
    lower, upper, taker = device.stream(), device.stream(), device.stream()
    below, above = stack.allocate(KIB, lower), stack.allocate(KIB, upper)
    kernels.delay(upper, 300)
    del above, below
    taken = stack.allocate(KIB, taker)
    taker.synchronize()
    assert not upper.query()
    waits = host_waits(device)
    assert stack.allocate(KIB, taker).ptr == taken.ptr + KIB
    assert host_waits(device) == waits
    taker.synchronize()
    assert upper.query()


def test_a_sole_user_that_reaches_higher_than_before_is_waited_for_there(device, kernels, stack):
    user, bystander, taker = device.stream(), device.stream(), device.stream()
    stack.allocate(KIB, bystander)
    for _ in range(2):  # until the first user of the whole region is known to have finished
        device.synchronize()
        stack.allocate(KIB, user)
    assert str(stack).splitlines()[1:] == [f"  [0, {KIB}) last used on stream {user.handle:#x}"]
    with stack.allocate(8 * KIB, user) as wide:
        read_slowly(kernels, user, wide)
    with stack.allocate(4 * KIB, bystander):
        kernels.fill(taker, stack.allocate(4 * KIB, taker), 2)
    taker.synchronize()
    user.synchronize()
    assert kernels.mismatches() == 0


def test_the_last_users_stay_few_while_streams_stay_busy(sim):
    stack, chance = Stack("64MiB", Pool(sim)), random.Random(2)
    streams, live, longest = [sim.stream() for _ in range(4)], [], 0
    for stream in streams:
        stream.launch(lambda: None)
    for step in range(20_000):
        if len(live) > chance.randrange(200):
            del live[-chance.randrange(1, len(live) + 1) :]
        live.append(stack.allocate(chance.randrange(1, 64 * KIB), chance.choice(streams)))
        if step % 50 == 0:
            longest = max(longest, str(stack).count("last used"))
    assert 4 <= longest <= 40


def test_a_frame_drops_its_own_threads_shares_but_not_views(stack):
    outer, elsewhere = stack.allocate(256), []
    with stack.frame():
        thread = threading.Thread(target=lambda: elsewhere.append(stack.allocate(256)))
        thread.start()
        thread.join()
        viewed = stack.allocate(256)
        view = viewed.view()
        with pytest.raises(KeyError), stack.frame():
            inner = stack.allocate(256)
            stack.allocate(256).free()
            raise KeyError
        assert "freed" in repr(inner)
        assert len({stack.allocate(KIB).ptr for _ in range(2000)}) == 1
    assert "freed" in repr(viewed)
    assert (outer.nbytes, elsewhere[0].nbytes, view.nbytes, stack.available) == (256, 256, 256, MIB - 768)


def test_an_empty_stack_gives_its_region_back_when_memory_is_short(device, kernels):
    pool, stream = Pool(device, limit=4 * MIB), device.stream()
    stack = Stack(4 * MIB, pool)
    with stack.allocate(MIB, stream) as buffer:
        kernels.fill(stream, buffer, 1)
        kernels.delay(stream)
        kernels.verify(stream, buffer, 1)
        assert stack.trim() == 0
    with pool.allocate(4 * MIB) as whole:
        kernels.fill(0, whole, 2)
    assert kernels.mismatches() == 0
    assert stack.allocate(MIB).nbytes == MIB
    assert (stack.high_water_overflow, stack.trim(), pool.stats().live_bytes) == (0, 4 * MIB, 0)


def test_another_pool_gets_an_empty_stacks_region(make_sim):
    sim = make_sim("64MiB")
    stack = Stack("100%", Pool(sim))
    stack.allocate(1)
    assert Pool(sim).allocate(64 * MIB).nbytes == 64 * MIB


def test_a_region_that_does_not_fit_is_asked_for_again_later(device):
    pool = Pool(device, limit=8 * MIB)
    stack, obstacle = Stack(6 * MIB, pool), pool.allocate(4 * MIB)
    stack.allocate(KIB)
    assert (stack.high_water, stack.high_water_overflow) == (0, KIB)
    del obstacle
    stack.allocate(KIB)
    assert stack.high_water == KIB


def test_a_stack_over_a_buffer_follows_its_users_and_is_followed_by_them(device, kernels):
    pool, first, second, third = Pool(device, limit=2 * MIB), device.stream(), device.stream(), device.stream()
    region = pool.allocate(2 * MIB, first)
    kernels.fill(first, region, 1)
    kernels.delay(first)
    kernels.verify(first, region, 1)
    stack = Stack.over(region)
    region.free()
    with stack.allocate(2 * MIB, second) as buffer:
        kernels.fill(second, buffer, 2)
        kernels.delay(second)
        kernels.verify(second, buffer, 2)
    del stack
    kernels.fill(third, pool.allocate(2 * MIB, third), 3)
    third.synchronize()
    assert kernels.mismatches() == 0


def test_a_stack_over_an_address_keeps_its_owner_until_the_work_is_done(device, kernels):
    class Owner:
        memory = Pool(device).allocate(MIB)

    owner, stream = Owner(), device.stream()
    alive, base = weakref.ref(owner), owner.memory.ptr
    stack = Stack.over(base + 1, 1000, pool=Pool(device), owner=owner)
    buffer = stack.allocate(745, stream)
    assert (buffer.ptr, stack.available, stack.high_water_overflow) == (base + 256, 0, 0)
    del owner, stack
    kernels.delay(stream)
    assert alive() is not None
    del buffer
    assert (alive(), stream.query()) == (None, True)


def test_a_pinned_stack_overflows_rather_than_give_the_host_a_busy_range(device, kernels):
    stack, stream = Stack(MIB, Pool(device, kind="pinned")), device.stream()
    with stack.allocate(KIB, stream) as buffer:
        kernels.delay(stream, 200)
        busy = buffer.ptr
    assert stack.allocate(KIB, stream).ptr != busy
    stream.synchronize()
    assert stack.allocate(KIB, stream).ptr == busy


def test_the_default_pool_serves_a_stack(sim):
    with sim:
        assert Stack(KIB).pool is default_pool()


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda pool: Stack(-1, pool), ValueError),
        (lambda pool: Stack(1.5, pool), TypeError),
        (lambda pool: Stack(KIB, "pool"), TypeError),
        (lambda pool: Stack.over(0, KIB, pool), ValueError),
        (lambda pool: Stack.over(4096, pool=pool), TypeError),
        (lambda pool: Stack.over(pool.allocate(KIB), 2 * KIB), ValueError),
        (lambda pool: Stack.over(pool.allocate(KIB), owner=pool), ValueError),
    ],
)
def test_bad_arguments(sim, make, error):
    with pytest.raises(error):
        make(Pool(sim))


def test_over_takes_its_arguments_by_name_and_sizes_as_text(sim):
    buffer = Pool(sim).allocate(4 * KIB)
    for stack in (Stack.over(buffer=buffer, nbytes="1KiB"), Stack.over(ptr=buffer.ptr, nbytes=KIB, pool=buffer.pool)):
        assert (stack.available, stack.allocate(1).ptr) == (KIB, buffer.ptr)
    for arguments in ({}, {"ptr": True}, {"buffer": buffer.ptr}, {"ptr": buffer.ptr, "buffer": buffer}):
        with pytest.raises(TypeError, match="takes a Buffer"):
            Stack.over(nbytes=KIB, **arguments)
