"""Checks the report and the recommended limit on a real job. Needs transformers, and 60 GiB of a GPU to itself.

It prints a verdict on each claim, and leaves the steady job's report, two recordings and the jobs' output in FOLDER.
Other options go to benchmarks.finetune.
"""

import argparse
import json
import lzma
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

JOB = Path(__file__).with_name("finetune.py")
GPUALLOC = [sys.executable, "-m", "gpualloc"]
BUILD_OPERATORS = "from gpualloc.integrations.torch._operators import watch_operators; watch_operators(True)"
LOSS_FRAMES = ("loss_utils.py", "NllLossBackward", "LogSoftmaxBackward")
LIMITED = ("limited-1", "limited-2", "limited-3")


class Proof:
    def __init__(self, output: Path, scratch: Path, seconds: float, job_options: list[str]) -> None:
        self.output, self.scratch, self.seconds, self.job_options = output, scratch, seconds, job_options
        self.jobs: dict[str, subprocess.Popen[bytes]] = {}
        self.started = time.monotonic()
        self.failures = 0

    def run(self) -> None:
        self.spawn("operators", [sys.executable, "-c", BUILD_OPERATORS])  # compiles while the jobs import
        self.start("steady", self.recording("steady"))
        self.start("timed", [], "--time-sites", str(self.scratch / "timed.json"))
        self.start("leaking", self.recording("leaking"), "--leak", "--batch=2", "--steps=40")
        # The first job and the timed one have the GPU alone: one would count the others' memory, and one their time.
        alone = self.record, self.recommend, self.check_slowdown
        for part in (*alone, self.check_peak, self.check_leak, self.check_limit):
            try:
                part()
            except Exception:
                traceback.print_exc(file=sys.stdout)
                self.check(False, f"{part.__name__} runs to its end")
        print(f"{self.failures} FAILED" if self.failures else "All hold.")

    def record(self) -> None:
        self.finish("the recorded job completes", "steady")

    def recommend(self) -> None:
        self.release("timed")
        advice = self.ask("replay", self.pack("steady"), "--smallest")
        print({key: f"{value / 2**20:.0f} MiB" for key, value in advice.items() if key.endswith("bytes") and value})
        limit = advice["recommended_limit_bytes"]
        for name in LIMITED:
            self.start(name, ["--limit", str(limit)])
        ratio = limit / advice["peak_live_bytes"]
        self.check(ratio <= 1.12, f"the recommended limit is {ratio:.3f} times peak live")

    def check_slowdown(self) -> None:
        self.finish("the timed job completes", "timed")
        for result in json.loads((self.scratch / "timed.json").read_text()):
            claim = "sites slow a step of {step_ms:.1f} ms, batch {batch}, by {slowdown:.1%}".format(**result)
            self.check(result["slowdown"] <= 0.10, claim)

    def check_peak(self) -> None:
        self.release(*self.jobs)
        report = self.ask("report", self.scratch / "steady.csv", "-o", self.output / "report.html")
        print(*report["findings"], sep="\n")
        stacks, peak = report["at_peak"], report["peak_live_bytes"]
        share = sum(entry["bytes"] for entry in stacks if is_of_loss(str(entry["stack"]))) / peak
        first = next((sentence for sentence in report["findings"] if "of the peak" in sentence), "")
        self.check(is_of_loss(first) and share > 0.5, f"the findings lead with the loss's tensors, {share:.1%} in all")
        unattributed = sum(entry["bytes"] for entry in stacks if not entry["stack"]) / peak
        self.check(unattributed < 0.05, f"{unattributed:.2%} of the peak has no stack")
        self.check(not report["growing"], f"{len(report['growing'])} stacks grow in the steady job")
        self.check("as recorded" in report["findings"][-1], "the recording notes the memory outside the pool")

    def check_leak(self) -> None:
        self.finish("the leaking job completes", "leaking")
        findings = self.ask("report", self.pack("leaking"))["findings"]
        line = next(number for number, text in enumerate(JOB.read_text().splitlines(), 1) if "what leaks" in text)
        leaks = [sentence for sentence in findings if "likely leak" in sentence]
        print(*leaks or findings, sep="\n")
        self.check(len(leaks) == 1 and f"{JOB.name}:{line}" in leaks[0], f"one leak is named, at {JOB.name}:{line}")

    def check_limit(self) -> None:
        self.finish("the job completes three times under the recommended limit", *LIMITED)

    def check(self, holds: bool, claim: str) -> None:
        self.failures += not holds
        print(f"[{time.monotonic() - self.started:3.0f} s] {'ok' if holds else 'FAILED'}: {claim}", flush=True)

    def recording(self, name: str) -> list[str]:
        return ["--record", str(self.scratch / f"{name}.csv"), "--sites"]

    def pack(self, name: str) -> Path:
        packed = self.output / f"{name}.csv.xz"
        packed.write_bytes(lzma.compress((self.scratch / f"{name}.csv").read_bytes(), preset=1))
        return packed

    def start(self, name: str, run_options: list[str], *job_options: str) -> None:
        """The job imports its libraries now, but leaves the GPU alone until it is released."""
        job = ["-m", "benchmarks.finetune", "--wait", *job_options, *self.job_options]
        self.spawn(name, [*GPUALLOC, "run", *run_options, *job])

    def spawn(self, name: str, command: list[str]) -> None:
        with open(self.scratch / f"{name}.log", "w") as log:
            self.jobs[name] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)

    def release(self, *names: str) -> None:
        for name in names:
            self.jobs[name].stdin.close()

    def finish(self, claim: str, *names: str) -> None:
        self.release(*names)
        for name in names:
            try:
                self.jobs[name].wait(self.seconds - (time.monotonic() - self.started))
            except subprocess.TimeoutExpired:
                print(f"{name} is out of time")
                self.jobs[name].kill()
            status, log = self.jobs[name].wait(), self.log_of(name)
            if status or "gpualloc" in log:  # it may have warned
                print(f"{name} ended with status {status}:\n{log[-1000:]}")
        self.check(not any(self.jobs[name].returncode for name in names), claim)

    def ask(self, *arguments: str | Path) -> dict[str, Any]:
        command = [*GPUALLOC, *arguments, "--json"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, timeout=self.seconds / 3).stdout)

    def log_of(self, name: str) -> str:
        return (self.scratch / f"{name}.log").read_text(errors="replace")

    def close(self) -> None:
        for job in self.jobs.values():
            job.kill()
        (self.output / "jobs.log").write_text("".join(f"== {name}\n{self.log_of(name)}" for name in self.jobs))


def is_of_loss(text: str) -> bool:
    return any(name in text for name in LOSS_FRAMES)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("output", metavar="FOLDER", type=Path)
    parser.add_argument("--seconds", type=float, default=300, help="a job that is still running by then has failed")
    args, job_options = parser.parse_known_args()
    args.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        proof = Proof(args.output, Path(scratch), args.seconds, job_options)
        try:
            proof.run()
        finally:
            proof.close()
    return proof.failures > 0


if __name__ == "__main__":
    sys.exit(main())
