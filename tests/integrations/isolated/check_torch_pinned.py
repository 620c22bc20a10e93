"""Pinned tensors, on a GPU. test_torch.py runs them under `gpualloc run`, in a process of its own."""

import collections
import gc
import os
import random

import pytest
import torch
from check_torch import BUSY_CYCLES, MIB, captured
from cuda.bindings import runtime

pytestmark = pytest.mark.pinned


@pytest.fixture(autouse=True)
def nothing_is_pinned_at_first():
    gc.collect()
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_host_memory_stats()


def pinned(nbytes, value):
    return torch.full((nbytes,), value, dtype=torch.uint8, pin_memory=True)


def test_ragged_batches_pin_little_more_than_their_peak():
    sizes, batches, sums = random.Random(0), collections.deque(maxlen=4), []
    for step in range(100):
        batches.append(pinned(sizes.randint(16 * MIB, 96 * MIB), step))
        sums.append((batches[-1].cuda(non_blocking=True) != step).sum())
    stats = torch.cuda.host_memory_stats()
    assert batches[0].is_pinned() and sum(sums).item() == 0
    assert 4 * 16 * MIB < stats["allocated_bytes.peak"] <= 1.6 * stats["active_bytes.peak"]


@pytest.mark.parametrize("on_side_stream", [False, True])
@pytest.mark.parametrize("part", [slice(None), slice(1000, None)], ids=["whole", "view"])
def test_a_tensor_outlasts_its_copy(on_side_stream, part):
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        torch.cuda._sleep(BUSY_CYCLES)
        copy = pinned(4 * MIB, 1)[part].cuda(non_blocking=True)
        others = [pinned(4 * MIB, 2) for _ in range(4)]
        assert copy.max().item() == 1 and len(others) == 4


def test_a_tensor_outlasts_a_copy_into_it():
    source = torch.ones(4 * MIB, dtype=torch.uint8, device="cuda")
    pinned(4 * MIB, 0)
    torch.cuda._sleep(BUSY_CYCLES)
    source.to("cpu", non_blocking=True)
    other = pinned(4 * MIB, 2)
    torch.cuda.synchronize()
    assert other.min().item() == 2


@pytest.mark.parametrize("is_pinned_in_capture", [False, True])
def test_a_tensor_that_a_graph_copies_outlasts_its_name(is_pinned_in_capture):
    tensors = [] if is_pinned_in_capture else [pinned(4 * MIB, 3)]
    graph, copy = captured(lambda: (tensors[0] if tensors else pinned(4 * MIB, 3)).cuda(non_blocking=True))
    tensors.clear()
    torch._C._host_emptyCache()
    others = [pinned(4 * MIB, 4) for _ in range(4)]
    graph.replay()
    assert copy.max().item() == 3 and len(others) == 4


def test_kernels_can_be_given_a_pinned_tensor():
    tensor = pinned(5 * MIB, 1)
    assert runtime.cudaHostGetDevicePointer(tensor.data_ptr(), 0) == (0, tensor.data_ptr())


def test_a_file_can_be_read_into_a_pinned_tensor_past_the_page_cache(tmp_path):
    (tmp_path / "data").write_bytes(b"\5" * 4 * MIB)
    tensor = pinned(4 * MIB, 0)
    with open(tmp_path / "data", "rb", 0, opener=lambda path, flags: os.open(path, flags | os.O_DIRECT)) as file:
        assert file.readinto(tensor.numpy()) == 4 * MIB
    assert tensor.cuda().min().item() == 5


def test_forked_workers_read_a_pinned_dataset():
    data = torch.arange(MIB).pin_memory()
    loader = torch.utils.data.DataLoader(data.view(64, -1), 8, num_workers=2, pin_memory=True)
    assert sum(batch.cuda(non_blocking=True).sum() for batch in loader).item() == data.sum().item()


def test_asking_for_registered_memory_leaves_it_to_pytorch():
    before = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    torch._C._accelerator_setAllocatorSettings("pinned_use_cuda_host_register:True")
    try:
        tensor = pinned(33 * MIB, 1)
    finally:
        torch._C._accelerator_setAllocatorSettings("pinned_use_cuda_host_register:False")
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] - before == 64 * MIB
    assert tensor.cuda(non_blocking=True).sum().item() == 33 * MIB
