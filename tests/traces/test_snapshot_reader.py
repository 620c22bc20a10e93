import gzip
import io
import lzma
import os
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpualloc.traces import ALLOCATE, FREE, TraceError, load
from gpualloc.traces._read.unpickle import unpickle


def frame(filename, line=0, name="f"):
    return {"filename": filename, "line": line, "name": name}


def event(action, addr, size, **rest):
    return {"action": action, "addr": addr, "size": size, "stream": 0, "frames": [], **rest}


def block(size, requested, state, *frames):
    return {"size": size, "requested_size": requested, "state": state, "frames": list(frames)}


LIBRARY = frame("/env/site-packages/torch/nn/linear.py", 5)
BACKWARD = frame("??", name="torch::autograd::generated::MulBackward0::apply(std::vector<at::Tensor>&&)")
SNAPSHOT = {
    "segments": [
        {
            "device": 0,
            "address": 0x1000,
            "stream": 0,
            "segment_pool_id": (0, 0),
            "blocks": [
                block(0x1000, 4000, "active_allocated", frame("weights.py", 1)),
                block(0x1000, 300, "inactive"),
                block(0x1000, 50, "active_allocated"),
            ],
        }
    ],
    "device_traces": [
        [
            event("segment_alloc", 0x1000, 0x3000, time_us=100),
            event("alloc", 0x3000, 50, frames=[frame("alloc.cpp"), LIBRARY, frame("train.py", 9)], time_us=110),
            event("free_requested", 0x2000, 700, time_us=120),
            event("free_completed", 0x2000, 700, time_us=130),
            event("alloc", 0x2000, 300, frames=[BACKWARD], stream=0x55AA, time_us=140),
            event("free_requested", 0x2000, 300, stream=0x55AA, time_us=150),
            event("free_completed", 0x2000, 300, stream=0x55AA, time_us=160),
            event("something_new", 0, 0),
            {"action": "oom", "size": 9000, "stream": 0, "device_free": 1, "frames": [LIBRARY]},
        ]
    ],
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("snapshots") / "snapshot"

    def read(content, **options):
        path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
        return load(path, **options)

    return read


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_blocks_older_than_the_history_come_first(read, protocol):
    trace = read(lzma.compress(pickle.dumps(SNAPSHOT, protocol)))
    rows = trace.events()[["action", "nbytes", "line", "time", "stream", "site"]].tolist()
    assert [(*row[:-1], trace.sites[row[-1]]) for row in rows] == [
        (ALLOCATE, 700, 0, 0, 0, ""),
        (ALLOCATE, 4000, 0, 0, 0, "weights.py:1"),
        (ALLOCATE, 50, 2, 0, 0, "train.py:9"),
        (FREE, 700, 4, 20, 0, ""),
        (ALLOCATE, 300, 5, 30, 1, "MulBackward0 (backward pass)"),
        (FREE, 300, 7, 50, 1, ""),
    ]
    assert trace.peak_live_bytes == 4750
    assert trace.failed_request[:3] == (9, 9000, 4050)
    assert trace.sites[trace.failed_request.site] == "/env/site-packages/torch/nn/linear.py:5"
    assert trace.notes == (
        "blocks older than the snapshot's history are allocated first (4.59 KiB)",
        "event 8: left out: an event of an unknown kind",
    )


def test_requested_frees_count_where_none_completes(read):
    history = [event("alloc", 16, 5), event("free_requested", 16, 5), event("alloc", 32, 7)]
    assert read({"device_traces": [history]}).peak_live_bytes == 7


def test_segments_alone(read):
    trace = read(SNAPSHOT["segments"])
    assert (trace.peak_live_bytes, trace.operations) == (4050, 2)
    assert "no history" in trace.notes[0]


def test_the_busiest_device_is_read_unless_another_is_named(read):
    snapshot = {"device_traces": [[event("alloc", 16, 1)], [], [event("alloc", 16, 2), event("alloc", 32, 3)]]}
    assert read(snapshot).peak_live_bytes == 5
    assert "covers devices 0, 2; only device 2" in read(snapshot).notes[0]
    assert read(snapshot, device=0).peak_live_bytes == 1
    with pytest.raises(TraceError, match="nothing for device 1; the devices it covers: 0, 2"):
        read(snapshot, device=1)


@pytest.mark.parametrize("protocol", range(6))
def test_no_code_runs(read, tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(TraceError, match="none of it was run" if protocol >= 2 else "neither"):
        read(pickle.dumps({"segments": [MakesFolder()]}, protocol))
    assert not (tmp_path / "ran").exists()


REFUSALS = [
    (pickle.dumps(SNAPSHOT)[:-20], "the pickle is cut short"),
    (pickle.dumps(SNAPSHOT) * 2, "more data follows the pickle"),
    (gzip.compress(pickle.dumps(SNAPSHOT))[:-8] + bytes(8), "the packed data is damaged"),  # its checksum
    (b"\x80\x04Nr\xff\xff\xff\x7f.", "byte 8: the pickle is damaged"),  # a huge memo index
    (b"\x80\x04X\xff\xff\xff\x00abc", "cut short"),
    (b"\x80\x04X\xff\xff\xff\x7fabc", "byte 7: the limit for a text"),
    (b"\x80\x04})" + b"\x85" * 100_000 + b"Ns.", "it has no 'segments'"),  # a deeply nested key
    (gzip.compress(b"\x80\x04]" + (b"(" + b"}" * 1000 + b"e") * 49_000, 1), r"byte \d{6}: .* nearly empty objects"),
    ({"weights": 1}, "not a PyTorch memory snapshot"),
    ({"segments": 3}, "'segments' must be a list of dicts"),
    ({"segments": [{}]}, "segment 1: 'address' must be"),
    ({"device_traces": [[3]]}, "must be a list of dicts"),
    ({"device_traces": [[{}]]}, "event 1: 'action' must be text, not None"),
    ({"device_traces": [[event("alloc", 16, -1)]]}, "event 1: 'size' must be a whole number .* not -1"),
    ({"device_traces": [[event("alloc", [], 1)]]}, "event 1: 'addr' must be"),
    ({"device_traces": [[event("alloc", 16, 10**400)]]}, "event 1: 'size' must be"),
    ({"device_traces": [[event("alloc", 16, 1, frames="x")]]}, "event 1: 'frames' must be"),
    ({"segments": SNAPSHOT["segments"] * 2}, "the segment at 0x1000: a block is listed twice"),
]


@pytest.mark.parametrize(("content", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_a_refusal_names_the_place_and_the_cause(read, content, message):
    with pytest.raises(TraceError, match=message):
        read(content)


PLAIN_DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda values: st.lists(values) | st.dictionaries(st.text(), values),
    max_leaves=15,
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(PLAIN_DATA, st.sampled_from([3, 4, 5]))
def test_plain_data_reads_as_pickle_wrote_it(value, protocol):
    data = pickle.dumps([value, value], protocol)
    assert unpickle(io.BytesIO(data)) == [value, value]


def test_values_survive_the_ends_of_pieces():
    value = [[n, str(n), "x" * (n % 300)] for n in range(20_000)] + ["y" * 200_000]
    assert unpickle(io.BytesIO(pickle.dumps(value))) == value


def test_keys_that_are_not_text_are_never_hashed():
    assert unpickle(io.BytesIO(pickle.dumps({"a": 1, 2**61 - 1: 2, (1, 2): 3}))) == {"a": 1}


def test_a_long_name_is_not_copied_whole_into_each_frame(read):
    name = "x" * 4000 + "/train.py"
    trace = read({"device_traces": [[event("alloc", 16, 1, frames=[frame(name, 7)])]]})
    assert trace.sites[1] == name[-512:] + ":7"


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(2, len(pickle.dumps(SNAPSHOT))), st.integers(0, 255)), max_size=3))
def test_damage_gives_a_trace_or_a_trace_error(read, changes):
    content = bytearray(pickle.dumps(SNAPSHOT))
    for position, byte in changes:
        content[position : position + 1] = [byte]
    try:
        trace = read(bytes(content))
    except TraceError as error:
        assert str(error).isprintable()
    else:
        assert trace.operations == len(trace.events())
