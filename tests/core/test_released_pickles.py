"""What version 0.1.0 pickled still loads, although its classes have moved."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from support import MIB

import gpualloc

# Written by 0.1.0, of a pool with a limit of 16 MiB and one block of 1000 bytes, which was then asked for 32 MiB.
STORED = Path(__file__).with_name("released") / "values.pickle"


@pytest.fixture(params=["as stored", "pickled again"])
def values(request):
    stored = pickle.loads(STORED.read_bytes())
    return stored if request.param == "as stored" else pickle.loads(pickle.dumps(stored))


def test_errors(values):
    shortage, driver, corruption = values["out_of_memory"], values["driver"], values["corruption"]
    assert type(shortage) is gpualloc.OutOfMemoryError
    assert (shortage.requested_bytes, shortage.limit, shortage.stats) == (32 * MIB, 16 * MIB, values["stats"])
    assert "asked for 32.00 MiB" in str(shortage) and "Largest live blocks: 1000 B" in str(shortage)
    assert (type(driver), driver.code, str(driver)) == (gpualloc.DriverError, 2, values["texts"]["driver"])
    assert (type(corruption), str(corruption)) == (gpualloc.CorruptionError, "an overrun")


def test_records(values, tmp_path):
    stats, snapshot = values["stats"], values["snapshot"]
    assert (type(stats), stats.live_bytes, stats.reserved_bytes) == (gpualloc.Stats, 1000, 2 * MIB)
    assert [block.nbytes for block in snapshot.blocks if block.state == "live"] == [1000]
    snapshot.save(tmp_path / "saved")
    assert pickle.loads((tmp_path / "saved").read_bytes())["segments"][0]["requested_size"] == 1000
    assert (values["memory"].total, values["bfloat16"]) == (1024 * MIB, "bfloat16")


def test_loading_needs_no_import_first():
    program = f"import pickle; print(pickle.load(open({str(STORED)!r}, 'rb'))['stats'].live_bytes)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1000\n"


def test_records_unpack_as_they_did_and_keep_their_later_fields(sim):
    pool = gpualloc.Pool(sim)
    with pool.tag("kv"):
        buffer = pool.allocate(2 * MIB)
    block = pool.snapshot().blocks[0]
    pool.sleep()
    stats, block = pickle.loads(pickle.dumps((pool.stats(), block)))
    assert (len(stats), stats.host_bytes) == (9, 2 * MIB)
    assert (tuple(block), block.tag) == ((buffer.ptr, 2 * MIB, 2 * MIB, "live", 0, None), "kv")
