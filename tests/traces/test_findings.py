"""What the report concludes, from made-up training jobs whose answers are known."""

import html
import json
import pickle
import random
import re
import sys
from pathlib import Path

import pytest

from gpualloc._base.stacks import cells_of, describe
from gpualloc.cli import main
from gpualloc.traces._report import flame

MIB = 1 << 20
TORCH = "/env/site-packages/torch"
STEP = ("train.py:9 (<module>)", "/env/site-packages/kit/trainer.py:70 (train)")
FORWARD = (*STEP, f"{TORCH}/nn/modules/module.py:5 (_call_impl)")
WEIGHTS = ("train.py:3 (<module>)", f"{TORCH}/nn/modules/module.py:2 (_apply)", "aten::to")
LOSS = (*FORWARD, "/env/site-packages/kit/loss.py:4 (entropy)", f"{TORCH}/nn/functional.py:8 (f)", "aten::softmax")
LOGITS = (*FORWARD, "/env/site-packages/kit/model.py:6 (forward)", "aten::linear", "aten::empty")
GRADIENT = ("SoftmaxBackward0 (backward pass)", "aten::softmax_backward")
MOMENTS = (*STEP, f"{TORCH}/optim/adam.py:7 (_init_group)", "aten::zeros_like")

pytestmark = pytest.mark.usefixtures("in_empty_folder")


class Job:
    """Writes a recording. A step takes a second."""

    def __init__(self):
        self.rows, self.numbers, self.second = ["Time,Action,Pointer,Size,Stream,Site,Stack,Frames"], {}, 0

    def allocate(self, stack, nbytes):
        is_new = stack not in self.numbers
        number = self.numbers.setdefault(stack, len(self.numbers))
        cells, frames = cells_of(stack[0].removesuffix(" (<module>)"), number, stack)
        block = f"{len(self.rows):#x},{nbytes},0"
        self.rows.append(f"{self.second},allocate,{block},{(cells + frames * is_new).decode()}")
        return block

    def free(self, *blocks):
        self.rows += [f"{self.second},free,{block}" for block in blocks]

    def train(self, steps=48, keeps=lambda step: False, scale=lambda step: 1):
        self.allocate(WEIGHTS, 10 * MIB)
        kept = []
        for self.second in range(steps):
            logits = self.allocate(LOGITS, 2 * MIB * scale(self.second))
            self.free(self.allocate(LOSS, 50 * MIB), self.allocate(GRADIENT, 30 * MIB))
            if self.second == 0:
                self.allocate(MOMENTS, 8 * MIB)
            (kept.append if keeps(self.second) else self.free)(logits)
        return kept


@pytest.fixture
def job():
    return Job()


@pytest.fixture
def report(job, capsys):
    def report(*options, status=0):
        Path("trace.csv").write_text("\n".join(job.rows) + "\n")
        assert main(["report", "trace.csv", *options]) == status
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in options else out

    return report


def test_the_peak_is_told_by_stack_and_by_role(job, report):
    job.train()
    found = report("--json")
    shares = [(LOSS, 50), (GRADIENT, 30), (WEIGHTS, 10), (MOMENTS, 8), (LOGITS, 2)]
    assert found["at_peak"] == [{"stack": list(stack), "bytes": size * MIB, "blocks": 1} for stack, size in shares]
    assert found["findings"][1:4] == [
        "That is 52% activations; 30% gradients and backward temporaries; 10% weights and other set-up; "
        "8% optimizer state and temporaries.",
        "50% of the peak, 50.00 MiB in 1 block, comes from loss.py:4 (entropy), aten::softmax, under train.py:9.",
        "30% of the peak, 30.00 MiB in 1 block, comes from SoftmaxBackward0 (backward pass), aten::softmax_backward.",
    ]
    assert (found["growing"], found["notes"]) == ([], []) and not Path("report.html").exists()


def test_the_findings_are_printed_without_matplotlib(job, report, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    job.train()
    assert report(status=2).splitlines() == report("--json")["findings"]


def test_the_page_opens_with_the_findings_and_its_flame_graph_adds_up(job, report):
    job.train()
    report()
    page = html.unescape(Path("report.html").read_text())
    assert page.index("50% of the peak") < page.index('class="flame"') < page.index("<img") < page.index("Largest")
    bars = dict(re.findall(r'title="(.*)\n.*, ([\d.]+%)"', page))
    assert [bars[frame] for frame in ("everything", "activations", LOSS[-1])] == ["100.0%", "52.0%", "50.0%"]


def test_a_flame_graph_of_very_many_forks_stops_nesting():
    stacks = [(("f.py:1",) * depth, "#000000", 1, 1) for depth in range(1, 1500)]
    assert flame.draw_flame(stacks).count("<label") == flame._MOST_FORKS + 1


@pytest.mark.parametrize("frees_at_the_end", [False, True])
@pytest.mark.parametrize("every", [1, 4])
def test_a_leak_is_named_with_its_rate(job, report, every, frees_at_the_end):
    kept = job.train(keeps=lambda step: step % every == 0)
    job.free(*kept * frees_at_the_end)
    found = report("--json")
    [leak] = found["growing"]
    assert leak["stack"] == list(LOGITS) and leak["bytes"] == leak["blocks"] * 2 * MIB >= len(kept) * 2 * MIB
    assert leak["bytes_per_second"] == pytest.approx(2 * MIB / every, rel=0.15)
    assert leak["bytes_per_step"] == pytest.approx(2 * MIB / every, rel=0.15 if every > 1 else 0)
    [sentence] = [sentence for sentence in found["findings"] if "leak: memory from train.py:9 " in sentence]
    assert sentence.endswith("It is allocated in model.py:6 (forward), aten::linear.")


@pytest.mark.parametrize("model", ["/env/site-packages/kit/model.py", "my_model.py"])
def test_a_kept_graph_is_one_leak_under_the_line_that_called_the_model(job, report, model):
    call = ("train.py:9 (<module>)", "train.py:41 (step)", FORWARD[-1])
    for job.second in range(30):
        for line in range(27):
            job.allocate((*call, f"{model}:{line} (forward)", "aten::mm"), (line + 1) * MIB)
        job.free(job.allocate(GRADIENT, MIB))
        job.allocate(("train.py:9 (<module>)", "train.py:50 (log)"), 512)
    found = report("--json", "-o", "report.html")
    leaks = [(leak["site"], leak["stacks"], leak["bytes_per_step"], leak["bytes"]) for leak in found["leaks"]]
    assert leaks == [("train.py:41", 27, 378 * MIB, 30 * 378 * MIB), ("train.py:50", 1, 512, 30 * 512)]
    first, _ = [sentence for sentence in found["findings"] if "likely leak" in sentence]
    assert "from train.py:41 keeps growing, by 378.00 MiB a step, to 11.07 GiB in 810 blocks" in first
    assert (found["steps"], found["outlier_step"], len(found["growing"])) == (30, None, 28)
    assert Path("report.html").read_text().partition("Likely leaks")[2].partition("</table>")[0].count("<tr>") == 1 + 2


def test_the_steps_of_a_plain_loop_are_its_passes(job, report):
    for _ in range(12):
        job.allocate(("etl.py:1 (<module>)",), MIB)
    for job.second in range(40):
        table = job.allocate(("etl.py:3 (<module>)",), (90 if job.second == 20 else 9) * MIB)
        for _ in range(5):
            job.free(job.allocate(("etl.py:5 (<module>)",), MIB))
        job.allocate(("etl.py:6 (<module>)",), 4096)
        job.free(table)
    found = report("--json")
    assert (found["steps"], found["outlier_step"]) == (40, 21)
    assert [(leak["site"], leak["bytes_per_step"]) for leak in found["leaks"]] == [("etl.py:6", 4096)]


def test_a_leak_without_steps_has_a_rate_in_time(job, report):
    job.rows += [f"{second},allocate,{second + 1:#x},{MIB},0" for second in range(64)]
    found = report("--json")
    assert (found["steps"], found["leaks"][0]["bytes_per_step"]) == (0, None)
    assert any("with no site keeps growing, by 1.00 MiB a second" in sentence for sentence in found["findings"])


@pytest.mark.parametrize("batch_events", [7, 1 << 16])
def test_a_peak_that_is_one_outlier_step_is_called_so(job, report, monkeypatch, batch_events):
    monkeypatch.setattr("gpualloc.traces._trace._BATCH_EVENTS", batch_events)
    job.train(scale=lambda step: 51 if step == 16 else 1)
    found = report("--json")
    assert (found["steps"], found["outlier_step"]) == (48, 17)
    assert found["findings"][1] == (
        "The peak is one outlier, step 17. The rest of the run stays within 100.00 MiB, "
        "and the median step within 100.00 MiB."
    )


def test_a_peak_while_loading_is_no_step(job, report):
    job.free(job.allocate(WEIGHTS, 500 * MIB))
    job.train()
    assert report("--json")["findings"][1].startswith("The peak comes before the first step.")


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"scale": lambda step: 51 if step in (9, 16) else 1},
        {"steps": 8, "keeps": lambda step: True, "scale": lambda step: 999},
    ],
    ids=["steady", "two large steps", "a short and steep leak"],
)
def test_these_have_no_outlier(job, report, shape):
    job.train(**shape)
    assert report("--json")["outlier_step"] is None


def test_a_long_frame_takes_no_quadratic_time(job, report):
    frames = [f"{word * (60_000 // len(word))}{n}" for word in ("optim", "/optim", "torch/nn/") for n in range(30)]
    job.rows += [f"0,allocate,{n + 1:#x},256,0,a.py:1,{n},{frame}" for n, frame in enumerate(frames)]
    assert len(report("--json")["at_peak"]) == 90


@pytest.mark.parametrize(
    "shape",
    [
        {"keeps": lambda step: step < 24},
        {"keeps": lambda step: step == 45},
        {"scale": lambda step: step + 1},
        {"scale": lambda step: random.Random(step).randrange(1, 100)},
    ],
    ids=["warm-up", "one late block", "longer and longer inputs", "ragged"],
)
def test_these_are_no_leaks(job, report, shape):
    job.train(**shape)
    assert report("--json")["growing"] == []


def test_the_gradients_of_a_single_step_are_no_leak(job, report):
    job.allocate(LOGITS, MIB)
    for job.second in range(100):
        job.allocate(GRADIENT, MIB)
    assert report("--json")["growing"] == []


def test_a_row_of_the_log_is_not_called_a_line(job, report):
    job.rows += ["0,allocate,0x10,4096,0", "0,free,0x20,1,0", "0,allocate failure,(nil),8192,0"]
    assert "Row 4: the trace ends in a failed request" in report()
    page = Path("report.html").read_text()
    assert "row 2" in page and "row 3" in page and not re.search(r"[Ll]ine \d", page)


def test_a_snapshot_of_pytorch_gets_the_same(capsys):
    names = ["at::_ops::add_Tensor::call(at::Tensor const&)", "torch::autograd::generated::MulBackward0::apply()"]
    frames = [{"filename": "??", "line": 0, "name": name} for name in ("malloc", *names)]
    history = [{"action": "alloc", "addr": 1 + step, "size": MIB, "frames": frames} for step in range(64)]
    Path("snapshot.pickle").write_bytes(pickle.dumps({"device_traces": [history]}))
    assert main(["report", "snapshot.pickle", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    entry = {"stack": ["MulBackward0 (backward pass)", "aten::add"], "bytes": 64 * MIB, "blocks": 64}
    assert found["at_peak"] == [entry] and found["leaks"][0]["site"] == "the backward pass"
    assert found["growing"] == [entry | {"bytes_per_second": None, "bytes_per_step": MIB}]


@pytest.mark.parametrize("leaks", [False, True], ids=["only the backward pass", "only forward passes"])
def test_a_snapshot_whose_history_holds_one_kind_of_pass(capsys, leaks):
    forward = [{"filename": "model.py", "line": 1, "name": "forward"}]
    backward = [{"name": "torch::autograd::generated::MulBackward0::apply()"}]
    older, newer = (backward, forward) if leaks else (forward, backward)
    segment = {"address": 4096, "blocks": [{"size": MIB, "state": "active_allocated", "frames": older}]}
    history = [{"action": "alloc", "addr": 1 + step, "size": MIB, "frames": newer} for step in range(64)]
    Path("snapshot.pickle").write_bytes(pickle.dumps({"segments": [segment], "device_traces": [history]}))
    assert main(["report", "snapshot.pickle", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["leaks"]) == leaks


@pytest.mark.parametrize("action", ["alloc", "free_completed"])
def test_memory_with_no_site_is_explained_if_it_is_older_than_a_snapshot(capsys, action):
    history = [
        {"action": "alloc", "addr": 1, "size": MIB, "frames": [{"filename": "train.py", "line": 1, "name": "f"}]},
        {"action": action, "addr": 2, "size": 99 * MIB},
    ]
    Path("snapshot.pickle").write_bytes(pickle.dumps({"device_traces": [history]}))
    assert main(["report", "snapshot.pickle", "--json"]) == 0
    [place] = [sentence for sentence in json.loads(capsys.readouterr().out)["findings"] if "of the peak" in sentence]
    assert place.startswith("99% of the peak") and ("older than the snapshot" in place) == (action != "alloc")


def test_an_operator_says_more_than_the_function_that_wraps_it():
    assert describe((*LOGITS[:-2], "CheckpointFunction", *LOGITS[-2:])) == "model.py:6 (forward), aten::linear"
