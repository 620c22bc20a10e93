"""That the benchmarks run and report honestly. What they measure is not judged here."""

import math
import os
import shutil
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
QUICK = ["--simulate", "--quick", "--traces", "checkerboard", "cupy_analytics"]


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)


@pytest.fixture(autouse=True)
def importable_benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


@pytest.fixture(scope="module")
def results_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("benchmarks") / "results.json"
    done = python("-m", "benchmarks", *QUICK, "--json", path)
    assert done.returncode == 0, done.stdout + done.stderr
    return path


def tables_in(path):
    from benchmarks import report

    return report.tables_of(report.read(path))


def run_of(figures, card="a card"):
    return {"conditions": {"simulated": False, "card": card}, "figures": figures}


def test_a_simulated_run_measures_gpualloc_everywhere_and_says_that_it_is_simulated(results_path):
    tables = tables_in(results_path)
    assert [key for key, table in tables.items() if not table.simulated] == ["imports"]
    for key in ("limits", "leaks", "history", "imports", "logs", "shortcuts", "scaling", "bulk"):
        assert all(value >= 0 for row in tables[key].rows.values() for value in row.values()), key
    for key in ("pairs", "threads"):
        assert all(value > 0 for value in tables[key].rows["gpualloc"].values()), key
    memory = tables["trace_memory"].rows["cupy_analytics"]
    assert 1 <= memory["gpualloc"] <= memory["gpualloc, slack=1"] and math.isnan(memory["RMM"])
    assert "baseline" not in tables


def test_a_later_run_adds_to_the_results_file(results_path, tmp_path):
    path = Path(shutil.copy(results_path, tmp_path))
    assert python("-m", "benchmarks", "bulk", *QUICK, "--json", path).returncode == 0
    tables = tables_in(path)
    assert (tables["pairs"].runs, tables["bulk"].runs) == ([0], [1])
    page = python("-m", "benchmarks.markdown", path, "--tables", "pairs", "bulk").stdout
    assert "2. `python -m benchmarks bulk --simulate" in page and "From run 2." in page and str(path) not in page


@pytest.fixture
def other_build(tmp_path):
    """A copy of this one, which leaves a mark when it is imported."""
    import gpualloc

    package = shutil.copytree(Path(gpualloc.__file__).parent, tmp_path / "other" / "gpualloc")
    with (package / "__init__.py").open("a") as source:
        source.write(f"import sys\nprint(sys.orig_argv[-2], file=open({str(tmp_path / 'marks')!r}, 'a'), flush=True)\n")
    return package.parent


def test_a_baseline_is_measured_in_the_same_run_by_its_own_workers(other_build, tmp_path):
    done = python("-m", "benchmarks", "pairs", "traces", *QUICK, "--baseline", other_build, "--json", tmp_path / "r")
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "marks").read_text() == "baseline\n"
    tables = tables_in(tmp_path / "r")
    assert tables["baseline"].rows["traces, cupy_analytics: memory"]["Ratio"] == 1
    hits = {target.what for target in tables["baseline"].targets if target.value > 0}
    assert {"pairs, Python, held", "pairs, C, legacy", "pairs, C, legacy, Stack"} <= hits
    assert "baseline" not in tables["pairs"].rows


def test_a_file_of_something_else_is_not_overwritten(tmp_path):
    (path := tmp_path / "other.json").write_text("[1]")
    done = python("-m", "benchmarks", "imports", "--json", path)
    assert done.returncode == 1 and "holds no runs" in done.stderr and path.read_text() == "[1]"


def test_earlier_figures_fill_in_only_what_was_not_tried_and_only_from_the_same_card():
    from benchmarks import report

    earlier = run_of({"bulk": {"gpualloc": {"Allocate": 1, "Trim": 2}, "peer": {"Allocate": 3, "Trim": 4}}})
    later = {"bulk": {"gpualloc": {"Allocate": 5, "Trim": None}}}
    rows = report.tables_of([earlier, run_of(later)])["bulk"].rows
    assert rows["peer"]["Trim"] == 4 and rows["gpualloc"]["Allocate"] == 5 and math.isnan(rows["gpualloc"]["Trim"])
    assert list(report.tables_of([earlier, run_of(later, "another card")])["bulk"].rows) == ["gpualloc"]


def test_a_section_that_fails_keeps_its_rows_so_far(monkeypatch, tmp_path):
    from benchmarks import __main__ as command
    from benchmarks.contenders import Setup
    from benchmarks.workers import Workers

    def measure(workers, options):
        yield "gpualloc", {"Allocate": 1, "Trim": 2}
        raise KeyError

    monkeypatch.setattr(command.SECTIONS["bulk"], "measure", measure)
    workers, path = Workers([], [], Setup()), tmp_path / "results.json"
    command.run_section("bulk", workers, Namespace(json=path), [run_of({}) | {"seconds": {}}])
    assert tables_in(path)["bulk"].rows == {"gpualloc": {"Allocate": 1, "Trim": 2}}
    assert [problem["who"] for problem in workers.problems] == ["section bulk"]


def test_a_trace_is_the_same_after_it_is_written_compactly(tmp_path):
    from benchmarks import record, steps

    original = steps.load(steps.TRACES / "serve_streams.csv.xz").first(3000)
    record.write_compactly(original, path := tmp_path / "copy.csv.xz")
    assert original.stream_count > 1
    assert [column.tolist() for column in steps.load(path)] == [column.tolist() for column in original]


def test_the_loops_compile_with_a_launcher_before_the_compiler(tmp_path, monkeypatch):
    from benchmarks import native

    monkeypatch.setenv("CC", "env cc")
    monkeypatch.setattr(native, "BUILD", tmp_path)
    monkeypatch.setattr(native, "HERE", tmp_path)
    (tmp_path / "loops.pyx").write_text("# cython: freethreading_compatible=True")
    assert Path(native.loops.__wrapped__().__file__).parent == tmp_path


def test_results_render_as_markdown(results_path):
    page = python("-m", "benchmarks.markdown", results_path).stdout
    assert "## Traces: memory (simulated device)" in page and "| cupy_analytics |" in page
    assert "Import time" not in page and "Wanted" not in page
    everything = python("-m", "benchmarks.markdown", results_path, "--tables", "all", "--targets").stdout
    assert "Import time" in everything and "Wanted" in everything


def test_the_chart_shows_each_allocator_that_was_measured():
    pytest.importorskip("matplotlib")
    from benchmarks import chart, report

    pairs = {"Python, held": {"gpualloc": 1, "CuPy": 3, "RMM": None}}
    traces = {"one": {"gpualloc: memory": 1.5, "gpualloc, slack=1: memory": 2, "RMM: memory": 1.25}}
    figure = chart.draw(report.tables_of([run_of({"pairs": pairs, "traces": traces})]), "no card")
    names = [[label.get_text() for label in axes.get_yticklabels()] for axes in figure.axes]
    assert names == [["CuPy", "gpualloc"], ["gpualloc", "RMM"], ["gpualloc", "RMM"]]


@pytest.mark.parametrize(
    "arguments",
    [["nonsense"], ["workloads", "--simulate"], ["--repeats", "0"], ["--baseline", "docs"], ["--seed", "-1"]],
)
def test_bad_arguments_are_refused(arguments):
    done = python("-m", "benchmarks", *arguments)
    assert done.returncode == 2 and arguments[0] in done.stderr.splitlines()[-1]


def test_a_worker_that_fails_crashes_or_hangs_costs_one_figure(monkeypatch, tmp_path):
    from benchmarks.contenders import Setup
    from benchmarks.workers import Workers

    (tmp_path / "faults.py").write_text(
        "import os, time\n"
        "def fail(_): 1 / 0\n"
        "def crash(_): os._exit(7)\n"
        "def hang(_): time.sleep(60)\n"
        "def work(contender): return contender.simulated\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    import faults

    workers = Workers(["gpualloc"], ["gpualloc"], Setup(simulated=True))
    try:
        for fault, seconds in ((faults.fail, 20), (faults.crash, 20), (faults.hang, 0.2)):
            assert workers.call("gpualloc", fault, seconds=seconds) is None
            assert workers.call("gpualloc", faults.work) is True
    finally:
        workers.keep_only([])
    summaries = [problem["summary"].partition(":")[0] for problem in workers.problems]
    assert summaries == ["ZeroDivisionError", "exited with status 7", "no answer in 0.2 s"]


def test_an_errand_ends_before_anything_is_timed_and_its_failure_is_reported(monkeypatch, tmp_path):
    from benchmarks.contenders import Setup
    from benchmarks.workers import Workers

    (tmp_path / "errands.py").write_text(
        "import time\n"
        "def write(_, path): time.sleep(0.5); path.write_text('done')\n"
        "def read(_, path): return path.read_text()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    import errands

    workers = Workers(["gpualloc"], ["gpualloc"], Setup(simulated=True))
    try:
        workers.start_errand("gpualloc", errands.read, tmp_path / "absent")
        workers.start_errand("gpualloc", errands.write, tmp_path / "note")
        assert workers.call("gpualloc", errands.read, tmp_path / "note") == "done"
    finally:
        workers.close()
    assert [problem["summary"].partition(":")[0] for problem in workers.problems] == ["FileNotFoundError"]


def test_the_server_is_capped_at_twice_the_defaults_live_bytes_and_a_wrong_answer_is_reported():
    from benchmarks import report
    from benchmarks.sections import server

    caps, problems = [], []

    def call(name, function, *arguments, **_):
        if function is server.serve:
            caps.append(cap := arguments[1])
            is_ours = name != server.TORCH
            figures = {"seconds": 1, "p99": 3 if is_ours else 2, "reserved": 12, "live": 10 + is_ours, "failures": 0}
            return figures, [1.0, None if is_ours else 2.0, 3.0 + bool(is_ours and cap)]

    workers = Namespace(call=call, report=lambda *problem: problems.append(problem[1]))
    workers.present = lambda names: [name for name in names if name in ("PyTorch", "PyTorch on gpualloc")]
    figures = dict(server.measure(workers, Namespace(repeats=1, seed=1)))
    assert caps == [None, None, 20, 20] and problems == ["1 answers on gpualloc differ from the default's"]
    targets = report.tables_of([run_of({"server": figures})])["server"].targets
    assert [target.what for target in targets if not target.met] == ["Capped: p99 over PyTorch's"]


@pytest.mark.parametrize(
    ("peer", "ours", "met"),
    [
        ([1.0, 2.0], [1.0, 2.0], True),
        ([1.0, 2.0], [1.0, 2.0000001], False),  # where the others agree exactly, so must gpualloc
        ([1.0, 2.001], [1.0, 1.998], True),
        ([1.0, 2.001], [1.1, 2.0], False),
        ([1.0, 2.001], [1.0, math.nan], False),
        ([1.0, 2.001], [1.0], False),
        ([1.0, math.nan], [1.0, 2.0], None),
    ],
)
def test_checksums_may_differ_only_by_the_other_allocators_noise(peer, ours, met):
    from benchmarks.sections import workloads

    checksums = {workloads.DEFAULT: [1.0, 2.0], workloads.TIGHT: peer, workloads.OURS: ours}
    row = workloads.row_of({name: workloads.Outcome([1], checksum) for name, checksum in checksums.items()}, True)
    (target,) = workloads.checksum_table({"gpt2_ragged": row}).targets
    assert target.met is met


def test_workloads_take_turns_at_going_first_and_keep_their_least_times():
    from benchmarks.sections import workloads

    order, seconds = [], iter([[4, 2], [3, 3], [1, 5], [2, 6]])

    def call_untimed(names, function, *_, **__):
        if function is not workloads.run_program:
            return {}
        order.extend(names)
        return {names[0]: workloads.Outcome(next(seconds), [1.0])}

    workers = Namespace(call_untimed=call_untimed, settle=lambda: None)
    workers.present = lambda names: [name for name in names if name in (workloads.TORCH_ON_OURS, workloads.TORCH)]
    options = Namespace(workloads=["gpt2_ragged"], repeats=2, side_by_side=False, seed=1, long_steps=1)
    ((_, row),) = workloads.measure(workers, options)
    assert order == [workloads.TORCH_ON_OURS, workloads.TORCH, workloads.TORCH, workloads.TORCH_ON_OURS]
    assert [row[f"{who}: {run}"] for who in ("gpualloc", "default") for run in ("first", "later")] == [2, 2, 1, 3]
