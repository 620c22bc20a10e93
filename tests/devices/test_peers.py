"""Several devices, each of which reaches another's memory only where that was granted."""

import pytest
from kernels import kernels_for
from support import MIB, read_slowly

from gpualloc import Device, DriverError, Pool
from gpualloc.devices import describe_driver


def reaches(device, buffer):
    """Whether a kernel of `device` can write to `buffer`."""
    try:
        kernels_for(device).fill(0, buffer.view(buffer.nbytes - 4), 9)
        device.synchronize()
    except DriverError as error:
        assert error.code == 700
        return False
    assert buffer.view(buffer.nbytes - 4).copy_to(bytearray(4)) == b"\x09" * 4
    return True


@pytest.mark.parametrize("ordinal", [1, 64, 2**31 - 1])
def test_a_grant_covers_one_pool_and_one_peer_now_and_later(make_sim, ordinal):
    owner, peer, stranger = make_sim(), make_sim(ordinal=ordinal), make_sim(ordinal=2)
    pool = Pool(owner)
    old, of_another_pool = [pool.allocate(100), pool.allocate(40 * MIB)], Pool(owner).allocate(100)
    assert not any(reaches(peer, buffer) for buffer in old)
    pool.grant_access(peer)
    for buffer in [*old, pool.allocate(300 * MIB)]:
        assert reaches(peer, buffer) and reaches(owner, buffer)
        assert not reaches(stranger, buffer)
    assert not reaches(peer, of_another_pool)
    assert not reaches(owner, Pool(peer).allocate(100))


def test_more_peers_than_a_word_has_bits(make_sim):
    pool, peers = Pool(make_sim()), [make_sim(ordinal=ordinal) for ordinal in range(1, 70)]
    old = pool.allocate(100)
    for peer in peers:
        pool.grant_access(peer)
    new = pool.allocate(40 * MIB)
    assert all(reaches(peer, old) and reaches(peer, new) for peer in peers)


def test_a_grant_follows_pages_that_move(make_sim):
    pool, peer = Pool(make_sim(), limit=1024 * MIB), make_sim(ordinal=1)
    pool.grant_access(peer)
    kept = [pool.allocate(128 * MIB) for _ in range(8)][::2]
    large = pool.allocate(384 * MIB)
    assert all(reaches(peer, buffer) for buffer in [large, *kept])


@pytest.mark.parametrize(("backing", "ordinal"), [("exact", 1), ("slab", 1), ("paged", 0)])
def test_what_an_ordinal_cannot_open_is_opened_between_the_contexts(make_sim, backing, ordinal):
    owner, peer = make_sim(), make_sim(ordinal=ordinal)
    buffer = Pool(owner, backing=backing).allocate(100)
    assert not reaches(peer, buffer)
    for _ in range(2):
        buffer.pool.grant_access(peer)
    assert reaches(peer, buffer)
    assert not reaches(make_sim(ordinal=ordinal), buffer)


@pytest.mark.parametrize("kind", ["pinned", "managed"])
def test_host_and_managed_memory_need_no_grant(make_sim, kind):
    assert reaches(make_sim(ordinal=1), Pool(make_sim(), kind=kind).allocate(100))


@pytest.mark.parametrize("limit", [None, "2MiB"])
@pytest.mark.parametrize("then", ["trim", "reuse"])
@pytest.mark.parametrize("backing", ["paged", "slab"])
def test_a_peers_undeclared_reader_sees_its_bytes(make_sim, backing, then, limit):
    pool, peer = Pool(make_sim(), backing=backing, limit=limit), make_sim(ordinal=1)
    kernels, peers_kernels, other = kernels_for(pool.device), kernels_for(peer), pool.device.stream()
    pool.grant_access(peer)
    with pool.allocate(2 * MIB) as buffer:
        read_slowly(peers_kernels, peer.stream(), buffer)
    if then == "trim":
        assert pool.trim() == 2 * MIB
    else:
        kernels.fill(other, pool.allocate(2 * MIB, other), 2)
        other.synchronize()
    assert peers_kernels.mismatches() == 0


def test_a_peer_whose_context_is_gone_holds_nothing_up(make_sim):
    pool, peer = Pool(make_sim()), make_sim(ordinal=1)
    pool.grant_access(peer)
    pool.allocate(2 * MIB).free()
    peer._destroy_context()
    assert pool.trim() == 2 * MIB


def test_a_gpu_and_a_simulated_device_cannot_reach_each_other(gpu, sim):
    assert gpu._can_reach(gpu) and not gpu._can_reach(sim) and not sim._can_reach(gpu)
    with pytest.raises(ValueError, match="cannot be reached"):
        sim._reach(gpu, False)


def test_a_second_gpu(gpu):
    if len(describe_driver().devices) < 2 or not Device(1)._can_reach(gpu):
        pytest.skip("no second GPU can reach the first")
    pool = Pool(gpu)
    old = pool.allocate(100)
    pool.grant_access(1)
    assert reaches(Device(1), old) and reaches(Device(1), pool.allocate(300 * MIB))


def test_pinned_pages_need_a_grant(make_sim):
    pool, peer = Pool(make_sim(), kind="pinned", backing="paged"), make_sim(ordinal=1)
    buffer = pool.allocate(100)
    assert not reaches(make_sim(ordinal=1), buffer)
    pool.grant_access(peer)
    assert reaches(peer, buffer) and reaches(peer, pool.allocate(40 * MIB))
