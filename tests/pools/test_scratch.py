"""The workspace of a thread, a pool and a stream."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import KIB, overlap, span_of

from gpualloc import DriverError, Pool, scratch


def test_nested_callers_share_a_workspace_that_goes_with_its_last_holder(device):
    pool, stream = Pool(device), device.stream()
    outer, inner = scratch(KIB, stream, pool), scratch(100, stream.handle, pool)
    assert (inner.ptr, inner.nbytes) == (outer.ptr, 100)
    outer.free()
    assert scratch(KIB, stream, pool).ptr == inner.ptr
    assert pool.stats().live_bytes == KIB
    inner.free()
    assert pool.stats().live_bytes == 0


def test_a_workspace_that_is_too_small_is_replaced(device):
    pool = Pool(device)
    small, large = scratch(KIB, pool=pool), scratch(2 * KIB, pool=pool)
    assert not overlap(small, large)
    assert scratch(8, 1, pool).ptr == large.ptr


def test_threads_pools_and_streams_each_have_their_own(device):
    pool = Pool(device)
    shares = [scratch(KIB, stream, pool) for stream in (None, 2, device.stream(), device.stream())]
    shares.append(scratch(KIB, None, Pool(device)))
    with ThreadPoolExecutor(1) as thread:
        shares.append(thread.submit(scratch, KIB, None, pool).result())
    assert len({share.ptr for share in shares}) == 6


def test_a_reused_handle_gets_another_workspace(sim):
    pool, first = Pool(sim), sim.stream()
    handle = first.handle
    old = scratch(KIB, handle, pool)
    first.close()
    second = sim.stream()
    assert second.handle == handle
    assert not overlap(scratch(KIB, handle, pool), old)
    del old


def test_a_workspace_is_never_shared_with_a_graph(device, kernels):
    pool, stream = Pool(device), device.stream()
    before, graphs, captured = scratch(KIB, stream, pool), [], []
    for byte in (1, 2):
        with kernels.capture(stream) as graph:
            captured.append(scratch(KIB, stream, pool))
            assert scratch(8, stream, pool).ptr == captured[-1].ptr
            kernels.fill(stream, captured[-1], byte)
        graphs.append(graph)
    assert scratch(KIB, stream, pool).ptr == before.ptr
    assert len({before.ptr, *(share.ptr for share in captured)}) == 3
    spans = [span_of(share) for share in captured]
    del before, captured
    after = scratch(KIB, stream, pool)
    assert not any(overlap(after, span) for span in spans)
    kernels.fill(stream, after, 9)
    for graph in graphs:
        graph.launch()
    assert kernels.read(stream, after) == b"\11" * KIB


def test_a_destroyed_context_hands_out_no_workspace(kernels):
    private = kernels.private_context()
    pool = Pool(private.device, backing="slab")
    held = scratch(KIB, pool=pool)
    private.destroy_context()
    with pytest.raises(DriverError):
        scratch(held.nbytes, pool=pool)


def test_bad_requests_are_refused(sim):
    pool = Pool(sim)
    held = scratch(KIB, pool=pool)
    assert scratch(0, pool=pool).ptr == 0
    for arguments, error in [
        ((-1,), ValueError),
        ((1.0,), TypeError),
        ((2**70,), OverflowError),
        ((1, "s"), TypeError),
    ]:
        with pytest.raises(error):
            scratch(*arguments, pool=pool)
    with pytest.raises(TypeError, match="must be a Pool"):
        scratch(1, pool=sim)
    assert scratch(1, pool=pool).ptr == held.ptr


def test_forgetting_dead_workspaces_loses_no_live_one(sim):
    pool, streams = Pool(sim), [sim.stream() for _ in range(300)]
    shares = [scratch(KIB, stream, pool) for stream in streams if scratch(KIB, sim.stream(), pool)]
    assert [scratch(8, stream, pool).ptr for stream in streams] == [share.ptr for share in shares]
    assert pool.stats().live_blocks == len(streams)
