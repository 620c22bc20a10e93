"""One process for each contender. They start together, so imports overlap, and are timed one at a time."""

import contextlib
import importlib.util
import json
import math
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from benchmarks.contenders import BASELINE, CONTENDERS, Setup
from benchmarks.results import MISSING

ROOT = Path(__file__).parent.parent
START_SECONDS = 120
ERRAND_SECONDS = 150
CALL_SECONDS = 20
MOST_STARTS = 3  # a worker that crashed or hung is started again, so that one fault costs one figure
ALLOCATOR_VARIABLES = (
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_ALLOC_CONF",
    "CUPY_GPU_MEMORY_LIMIT",
    "GPUALLOC_NO_SHORTCUTS",
)

Probe = tuple[Any, ...]  # a contender's name, a function, and the function's arguments after the contender


class Failure(Exception):
    """A summary and the details."""


class Worker:
    def __init__(self, name: str, setup: Setup, root: Path = ROOT) -> None:
        """`root` holds the packages `benchmarks` and, unless it is installed, `gpualloc`."""
        recipe = CONTENDERS[name]
        environment = {key: value for key, value in os.environ.items() if key not in ALLOCATOR_VARIABLES}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
        launcher = ["-m", "gpualloc", "run"] if recipe.under_gpualloc_run else []
        self.ready = False
        self.connection, theirs = multiprocessing.Pipe()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `stop`)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, *launcher, "-m", "benchmarks.worker", str(theirs.fileno()), name, json.dumps(setup)],
                cwd=root,
                env=environment | dict(recipe.environment),
                pass_fds=[theirs.fileno()],
                stdout=self.log,
                stderr=self.log,
            )

    def receive(self, seconds: float) -> Any:
        try:
            if not self.connection.poll(seconds):
                raise Failure(f"no answer in {seconds:g} s", f"timed out\n{self.stop()}")
            result, error = self.connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(2)
            output = self.stop()
            ending, last_line = f"exited with status {self.process.returncode}", output.rpartition("\n")[2]
            raise Failure(f"{ending}: {last_line}", f"{ending}\n{output}") from None
        if error:
            raise Failure(error.strip().rpartition("\n")[2], error)
        return result

    def stop(self) -> str:
        """Returns the end of what the process printed."""
        self.ready = False
        self.process.terminate()
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            self.process.kill()
        self.connection.close()
        with self.log:
            self.log.seek(0)
            return self.log.read()[-4000:].decode(errors="replace").strip()


class Workers:
    """Calls return None, and leave a line in `problems`, where a contender is absent or fails."""

    def __init__(
        self, names: Iterable[str], families: Collection[str], setup: Setup, baseline: Path | None = None
    ) -> None:
        self._families = {*families, BASELINE} if baseline else set(families)
        self._baseline_root = _root_with(baseline) if baseline else None
        self._errands: list[tuple[str, Worker]] = []
        self._setup = setup
        self.problems: list[dict[str, str]] = []
        self._running: dict[str, Worker] = {}
        self._starts: Counter[str] = Counter()
        for name in dict.fromkeys(self.present(names)):
            if absent := [module for module in CONTENDERS[name].needs if not _installed(module)]:
                self.report(name, f"{', '.join(absent)} is not installed")
            else:
                self._start(name)

    def present(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that take part in this kind of run."""
        chosen = [name for name in names if CONTENDERS[name].family in self._families]
        return [name for name in chosen if not self._setup.simulated or CONTENDERS[name].can_be_simulated]

    def call(
        self,
        name: str,
        function: Callable[..., Any],
        *arguments: Any,
        seconds: float = CALL_SECONDS,
        missing: Any = None,
    ) -> Any:
        """Runs `function(contender, *arguments)` while no other worker does anything."""
        self.settle()
        result = self.call_untimed([name], function, *arguments, seconds=seconds)[name]
        return missing if result is None else result

    def call_untimed(
        self, names: list[str], function: Callable[..., Any], *arguments: Any, seconds: float = CALL_SECONDS
    ) -> dict[str, Any]:
        """Runs it in all these workers at once, though others may still be starting."""
        results = dict.fromkeys(names)
        asked = {name: worker for name in names if (worker := self._ready(name))}
        for worker in asked.values():
            with contextlib.suppress(OSError):  # `receive` reports a dead worker
                worker.connection.send((function, arguments))
        for name, worker in asked.items():
            try:
                results[name] = worker.receive(seconds)
            except Failure as failure:
                self.report(_describe(name, function, arguments), *failure.args)
                if not worker.ready:
                    self._restart(name)
        return results

    def least(self, probes: Mapping[Any, Probe], rounds: int) -> dict[Any, float]:
        """Each probe's least result over interleaved rounds. A probe that fails is not tried again."""
        least = {label: math.inf for label, probe in probes.items() if self.present(probe[:1])}
        for _ in range(rounds):
            for label in [label for label, value in least.items() if not math.isnan(value)]:
                result = self.call(*probes[label], missing=MISSING)
                least[label] = min(result, least[label])  # in this order, NaN wins
        return least

    def start_errand(self, name: str, function: Callable[..., Any], *arguments: Any) -> None:
        """Runs it in one more process of that contender, beside all else. Nothing is timed until it has ended."""
        if name in self._running:
            worker = Worker(name, self._setup._replace(calls_from_c=False))
            worker.connection.send((function, arguments))
            self._errands.append((_describe(name, function, arguments), worker))

    def settle(self) -> None:
        for name in list(self._running):
            self._ready(name)
        while self._errands:
            who, worker = self._errands[0]
            try:
                worker.ready = worker.receive(START_SECONDS)
                worker.receive(ERRAND_SECONDS)
            except Failure as failure:
                self.report(who, *failure.args)
            del self._errands[0]
            if not worker.log.closed:
                worker.stop()

    def close(self) -> None:
        while self._errands:
            self._errands.pop()[1].stop()
        self.keep_only([])
        if self._baseline_root:
            shutil.rmtree(self._baseline_root)

    def keep_only(self, names: Iterable[str]) -> None:
        leaving = [self._running.pop(name) for name in set(self._running) - set(names)]
        for worker in leaving:
            worker.process.terminate()  # all at once: each takes a while to let go of its context
        for worker in leaving:
            worker.stop()

    def report(self, who: str, summary: str, details: str = "") -> None:
        """Only a library that is absent has no details."""
        problem = {"who": who, "summary": summary, "details": details}
        if problem not in self.problems:
            self.problems.append(problem)
            print(f"{who}: {details or summary}", file=sys.stderr, flush=True)

    def _start(self, name: str) -> None:
        self._starts[name] += 1
        root = self._baseline_root if CONTENDERS[name].family == BASELINE else None
        self._running[name] = Worker(name, self._setup, root or ROOT)

    def _restart(self, name: str) -> None:
        del self._running[name]
        if self._starts[name] < MOST_STARTS:
            self._start(name)

    def _ready(self, name: str) -> Worker | None:
        worker = self._running.get(name)
        if worker and not worker.ready:
            try:
                worker.ready = worker.receive(START_SECONDS)
            except Failure as failure:
                self.report(name, *failure.args)
                del self._running[name]
        return self._running.get(name)


def _root_with(build: Path) -> Path:
    """A folder with that build's gpualloc and these benchmarks, so that the same code measures both builds."""
    root = Path(tempfile.mkdtemp(prefix="gpualloc-baseline-"))
    (root / "gpualloc").symlink_to(build.resolve() / "gpualloc")
    (root / "benchmarks").symlink_to(ROOT.resolve() / "benchmarks")
    return root


def _describe(name: str, function: Callable[..., Any], arguments: Iterable[Any]) -> str:
    given = ", ".join(str(each) for each in arguments if isinstance(each, str | int | Path))
    return f"{name}, {function.__name__}({given})"


def _installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent is absent
        return False
