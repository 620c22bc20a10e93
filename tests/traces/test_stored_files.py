"""Files that earlier releases, and RMM, wrote. They are never regenerated: a new format gets a new file."""

from pathlib import Path

from gpualloc.traces import ALLOCATE, FREE, load

STORED = Path(__file__).with_name("stored")
MIB = 1 << 20


def described(trace):
    events = trace.events()[["action", "nbytes", "stream", "site"]].tolist()
    return [(action, nbytes, stream, trace.sites[site]) for action, nbytes, stream, site in events]


def test_a_recording_of_release_0_1():
    trace = load(STORED / "recording-0.1.csv")
    assert described(trace) == [
        (ALLOCATE, 1000, 0, ""),
        (ALLOCATE, 8 * MIB, 0, "train.py:4"),
        (ALLOCATE, 5 * MIB, 0, "train.py:5"),
        (FREE, 5 * MIB, 0, ""),
        (ALLOCATE, 3000, 1, "train.py:6"),
        (FREE, 3000, 1, ""),
    ]
    assert (trace.failed_request.nbytes, trace.notes) == (1 << 30, ())


def test_a_recording_of_release_0_1_with_stacks_and_the_memory_outside():
    trace, file = load(STORED / "recording-0.1-stacks.csv"), "my jobs, é/train.py"
    step = [(ALLOCATE, 5 * MIB, 0, f"{file}:2"), (ALLOCATE, 3000, 1, f"{file}:6"), (FREE, 5 * MIB, 0, "")]
    older, weights = (ALLOCATE, 1000, 0, ""), (ALLOCATE, 8 * MIB, 0, f"{file}:2")
    assert described(trace) == [older, weights, *step, *step, (FREE, 3000, 1, "")]
    stacks = [trace._stacks[index] for index in trace._stored(0, None)["stack"]]
    assert stacks[1] == tuple(f"{file}:{line}" for line in ("23 (go)", "11 (main)", "2 (layer)"))
    hidden = tuple(f"{file}:{line}" for line in ("23 (go)", "15 (main)", "5 (step)", "2 (layer)"))
    assert stacks[2] == stacks[5] == hidden
    assert (trace.failed_request.nbytes, trace._outside_bytes) == (1 << 30, 64 * MIB)
    assert trace.notes == ("line 10: left out: a failed request that was tried again",)


def test_a_snapshot_of_release_0_1():
    assert sorted(described(load(STORED / "snapshot-0.1.pickle"))) == [
        (ALLOCATE, 1000, 0, ""),
        (ALLOCATE, 3000, 1, "train.py:6"),
        (ALLOCATE, 8 * MIB, 0, "train.py:4"),
    ]


def test_a_log_of_rmm():
    trace = load(STORED / "rmm-26.10.csv")
    assert (trace.operations, trace.peak_live_bytes, trace.notes) == (6, 3 * MIB + 4097, ())
