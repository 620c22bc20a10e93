"""Graph trees and MemPools, on a GPU. test_torch.py runs each group under `gpualloc run`, in a process of its own."""

import ctypes
import gc

import pytest
import torch
from check_torch import MIB, captured, graph_bytes_once_settled, limited_to, losses, pool
from cuda.bindings import runtime


@pytest.fixture(autouse=True)
def pool_stays_sound():
    yield
    pool().check()


def empty(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


def bytes_of(segments):
    return sum(segment["total_size"] for segment in segments)


@pytest.mark.mempools
def test_a_mempool_keeps_its_memory_until_it_is_destroyed():
    private = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(private):
        assert private.use_count() == 2
        kept, address = empty(MIB), empty(200 * MIB).data_ptr()
    assert private.use_count() == 1
    torch.cuda.empty_cache()
    assert empty(200 * MIB).data_ptr() != address
    with torch.cuda.use_mem_pool(private):
        assert empty(200 * MIB).data_ptr() == address
    assert bytes_of(private.snapshot()) == 201 * MIB
    assert {segment["segment_pool_id"] for segment in private.snapshot()} == {private.id}
    del private
    assert graph_bytes_once_settled() == 0
    assert kept.fill_(3).sum().item() == 3 * MIB


@pytest.mark.mempools
@pytest.mark.parametrize("no_split", [False, True])
@pytest.mark.parametrize("lends", [False, True])
def test_a_mempool_lends_only_with_use_on_oom(lends, no_split):
    private = torch.cuda.MemPool(use_on_oom=lends, no_split=no_split)
    with torch.cuda.use_mem_pool(private):
        address = empty(200 * MIB).data_ptr()
    with limited_to(0):
        if lends:
            assert empty(190 * MIB).data_ptr() == address
        else:
            with pytest.raises(torch.OutOfMemoryError):
                empty(190 * MIB)


@pytest.mark.mempools
def test_no_split_gives_each_tensor_a_segment():
    private = torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(private):
        tensors = [empty(4 * MIB) for _ in range(3)]
    assert sorted(segment["address"] for segment in private.snapshot()) == sorted(map(torch.Tensor.data_ptr, tensors))


@pytest.mark.mempools
def test_a_mempools_own_allocator_supplies_and_takes_back_its_segments():
    segments = {}

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    def supply(nbytes, device, stream):
        segments[address := runtime.cudaMalloc(nbytes)[1]] = nbytes
        return address

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    def take_back(address, nbytes, device, stream):
        del segments[address]
        runtime.cudaFree(address)

    own = torch._C._cuda_customAllocator(*(ctypes.cast(each, ctypes.c_void_p).value for each in (supply, take_back)))
    private = torch.cuda.MemPool(own)
    gc.collect()
    allocated, live = torch.cuda.memory_allocated(), pool().stats().live_bytes
    with torch.cuda.use_mem_pool(private):
        tensors = [empty(1024), empty(30 * MIB)]
    assert (torch.cuda.memory_allocated(), pool().stats().live_bytes) == (allocated + 1024 + 30 * MIB, live)
    assert {segment["address"]: segment["total_size"] for segment in private.snapshot()} == segments
    assert sorted(segments.values()) == [2 * MIB, 30 * MIB]
    del tensors, private
    assert (segments, torch.cuda.memory_allocated()) == ({}, allocated)


@pytest.mark.mempools
def test_the_fraction_counts_a_pool_that_is_left_to_pytorchs_allocator():
    private = torch.cuda.MemPool(no_split=True)
    gc.collect()
    torch.cuda.empty_cache()
    cap = torch.cuda.memory_allocated() + 300 * MIB
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        ordinary = empty(200 * MIB)
        with torch.cuda.use_mem_pool(private):
            with pytest.raises(torch.OutOfMemoryError):
                empty(200 * MIB)
            del ordinary
            empty(200 * MIB)
        with pytest.raises(torch.OutOfMemoryError, match="per_process_memory_fraction"):
            empty(200 * MIB)
        del private
        gc.collect()
        empty(200 * MIB)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.mempools
@pytest.mark.parametrize("no_split", [False, True])
def test_a_checkpoint_makes_a_dead_tensors_block_live_again(no_split):
    private = torch.cuda.MemPool(no_split=no_split)
    with torch.cuda.use_mem_pool(private):
        address = (tensor := empty(5 * MIB)).data_ptr()
    state = torch._C._cuda_getCheckpointState(0, private.id)
    del tensor
    assert torch._C._cuda_checkPoolLiveAllocations(0, private.id, set())
    torch._C._cuda_setCheckpointPoolState(0, state, [], [])
    assert torch._C._cuda_checkPoolLiveAllocations(0, private.id, {address})
    assert not torch._C._cuda_checkPoolLiveAllocations(0, private.id, set())
    assert not torch._C._cuda_checkPoolLiveAllocations(0, private.id, {address, address + 512})
    torch._C._cuda_cudaCachingAllocator_raw_delete(address)


@pytest.mark.mempools
def test_graphs_that_share_a_pool_share_what_their_side_streams_used():
    x, side = torch.ones(16 * MIB, device="cuda"), torch.cuda.Stream()

    def forked():
        main, temporary = torch.cuda.current_stream(), x + 1
        side.wait_stream(main)
        with torch.cuda.stream(side):
            largest = (temporary * 2).max()
        temporary.record_stream(side)
        main.wait_stream(side)
        return largest

    handle, graphs, held = torch.cuda.graph_pool_handle(), [], []
    for _ in range(6):
        graphs.append(captured(forked, pool=handle))
        held.append(bytes_of(torch.cuda.memory_snapshot(handle)))
    assert 2 * x.nbytes <= held[0] <= held[-1] < 2.1 * x.nbytes
    for graph, largest in graphs:
        graph.replay()
        assert largest.item() == 4


def trees():
    return torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)


@pytest.mark.trees
def test_reduce_overhead_trains_as_the_cpu_does():
    compiled = losses("cuda", lambda model: torch.compile(model, mode="reduce-overhead"))
    assert compiled == pytest.approx(losses("cpu"), rel=1e-6)
    assert trees().new_graph_id().id >= 2, "a forward and a backward graph should have been recorded"


@pytest.mark.trees
def test_reduce_overhead_branches_and_changes_shapes_and_then_gives_its_memory_back():
    def branching(x):
        y = x.cos() + 1
        return y * 2 + x if y.sum() > x.numel() else y.sin() - x

    torch.compiler.reset()
    compiled = torch.compile(branching, mode="reduce-overhead", dynamic=True)
    for count, value in [(count, value) for count in (1000, MIB) for value in (0.0, 3.0) for _ in range(3)] * 2:
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.full((count,), value, device="cuda")
        torch.testing.assert_close(compiled(x), branching(x))
        torch.cuda.empty_cache()
    assert trees().debug_checkpointing_counter > 0
    torch.compiler.reset()
    assert graph_bytes_once_settled() == 0


@pytest.mark.autotune
def test_max_autotune_trains_and_infers_with_changing_shapes():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).cuda()
    compiled = torch.compile(model, mode="max-autotune", dynamic=True)
    for rows in [32, 32, 32, 48, 48, 48, 32]:
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(rows, 64, device="cuda")
        found, wanted = (torch.autograd.grad(each(x).sum(), model[0].weight) for each in (compiled, model))
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)
        del found
        with torch.no_grad():
            torch.testing.assert_close(compiled(x), model(x), rtol=1e-3, atol=1e-3)
    assert trees().new_graph_id().id >= 4


@pytest.mark.generate
def test_generate_with_a_static_cache():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    shape = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 128}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=500, **shape)).cuda().eval()
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    for _ in range(3):
        ids = torch.randint(3, 500, (2, 9), device="cuda")
        assert torch.equal(
            model.generate(ids, cache_implementation="static", **options), model.generate(ids, **options)
        )
    assert trees().new_graph_id().id >= 1


@pytest.mark.mempools
def test_a_sent_tensor_that_its_receiver_has_released_makes_room():
    with limited_to(300 * MIB):
        *_, counters, counter, _, _ = empty(200 * MIB).untyped_storage()._share_cuda_()
        with pytest.raises(torch.OutOfMemoryError):
            empty(200 * MIB)
        torch.UntypedStorage._release_ipc_counter_cuda(counters, counter)
        assert empty(200 * MIB).nbytes == 200 * MIB
