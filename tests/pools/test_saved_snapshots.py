import pickle
import pickletools

import pytest

from gpualloc import Pool
from gpualloc.traces import load

MIB = 1 << 20

pytestmark = pytest.mark.usefixtures("in_empty_folder")


@pytest.fixture(params=["paged", "slab", "exact"])
def snapshot(request, sim):
    pool = Pool(sim, backing=request.param)
    with pool.record("trace.csv", sites=True):
        buffers = [pool.allocate(100), pool.allocate(5 * MIB), pool.allocate(3 * MIB + 1, pool.device.stream())]
        buffers.pop(1).free()
        return pool.snapshot()


def test_a_snapshot_lists_the_blocks(snapshot):
    live = [block for block in snapshot.blocks if block.state == "live"]
    assert sorted(block.nbytes for block in live) == [100, 3 * MIB + 1]
    assert all(block.site.startswith(__file__) for block in live)
    assert "3.00 MiB live in 2 blocks" in repr(snapshot)


def test_the_saved_form_is_what_the_viewer_needs(snapshot, tmp_path):
    snapshot.save("saved.pickle")
    data = (tmp_path / "saved.pickle").read_bytes()
    assert data.startswith(b"\x80\x04")
    assert not {"GLOBAL", "STACK_GLOBAL", "REDUCE"} & {opcode.name for opcode, _, _ in pickletools.genops(data)}
    saved = pickle.loads(data)
    assert saved["device_traces"][snapshot.device]
    assert sum(segment["requested_size"] for segment in saved["segments"]) == 3 * MIB + 101
    for segment in saved["segments"]:
        address = segment["address"]
        for block in segment["blocks"]:
            assert block["address"] == address
            address += block["size"]
        assert address == segment["address"] + segment["total_size"]


def test_a_saved_snapshot_reads_back(snapshot):
    snapshot.save("saved.pickle")
    trace = load("saved.pickle")
    assert (trace.operations, trace.peak_live_bytes, len(trace.streams)) == (2, 3 * MIB + 101, 2)
    assert set(trace.sites[1:]) == {block.site for block in snapshot.blocks if block.state == "live"}


def test_pytorch_summarises_a_saved_snapshot(snapshot, tmp_path):
    viewer = pytest.importorskip("torch.cuda._memory_viz", reason="needs PyTorch")
    snapshot.save("saved.pickle")
    assert "total_allocated: 3.0MiB" in viewer.segsum(pickle.loads((tmp_path / "saved.pickle").read_bytes()))
