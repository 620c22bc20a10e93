"""Measures gpualloc and each installed peer in one run, and prints every figure beside its target."""

import argparse
import shlex
import sys
import time
import traceback
from collections.abc import Collection, Mapping
from pathlib import Path

from benchmarks import machine, markdown, report
from benchmarks.contenders import BASELINE, CONTENDERS, Setup
from benchmarks.programs import MOST_FIGURES, PROGRAMS
from benchmarks.report import Json
from benchmarks.results import Table
from benchmarks.sections import NEVER_SIMULATED, ON_A_GPU, ON_THE_HOST, RUN_PROGRAMS, SECTIONS
from benchmarks.steps import TRACES, is_long, traces_in
from benchmarks.workers import Workers

GROUPS = {"gpu": ON_A_GPU, "host": ON_THE_HOST}
ROUNDS = 20  # on a shared host one round can take twice as long as the next, and the best of a few is often a slow one
SEED = 101  # no trace was recorded with it
EPILOG = """
`gpu` and `host` name the sections that use a GPU, and those that need none.
While tuning:
  python -m benchmarks pairs bulk traces --allocators gpualloc async
To see what a change costs, beside a built checkout of the commit before it:
  python -m benchmarks pairs workloads --baseline ../before --allocators gpualloc default
To see only that the long programs give the same results under `gpualloc run`, and that check() passes:
  python -m benchmarks workloads --workloads long --side-by-side --allocators gpualloc default
`python -m benchmarks.markdown` and `python -m benchmarks.chart` turn the JSON into the docs' tables and chart.
The exit status is 1 if something failed or gave wrong results; a missed target is only reported."""


def make_parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<12}{(module.__doc__ or '').splitlines()[0]}" for name, module in SECTIONS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"sections:\n{listing}\n{EPILOG}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, families = parser.add_argument, sorted({recipe.family for recipe in CONTENDERS.values()} - {BASELINE})
    add("sections", nargs="*", metavar="SECTION", help="default: all")
    add("--skip", nargs="+", choices=SECTIONS, default=[], metavar="SECTION", help="leave these out")
    add("--json", type=Path, metavar="PATH", help="add this run to the results in that file, row by row")
    add("--simulate", action="store_true", help="gpualloc alone, on the simulated device")
    add("--quick", action="store_true", help="one round and small sizes, to see that it all runs")
    add("--allocators", nargs="+", choices=families, default=families, metavar="NAME", help=", ".join(families))
    add("--baseline", type=Path, metavar="FOLDER", help="also measure the build of gpualloc that this folder holds")
    add("--seed", type=int, default=SEED, metavar="N", help="draws the sizes of the programs, loops and batches")
    add("--trace-folder", type=Path, default=TRACES, metavar="PATH", help="NAME.csv.xz files; a long one is NAME_long")
    add("--traces", nargs="+", metavar="NAME", help="short, long, or names of that folder's")
    add("--workloads", nargs="+", metavar="NAME", help=", ".join(["short", "long", *PROGRAMS]))
    add("--long-steps", type=int, default=MOST_FIGURES, metavar="N", help="stop each long program after so many")
    add("--side-by-side", action="store_true", help="run each workload on all allocators at once, untimed")
    add("--repeats", type=int, default=1, metavar="N", help="rounds of each trace, loop and workload")
    return parser


def parse_options() -> argparse.Namespace:
    parser = make_parser()
    options = parser.parse_args()

    def chosen(what: str, asked: list[str], names: Collection[str], groups: Mapping[str, Collection[str]]) -> list[str]:
        if unknown := [name for name in asked if name not in names and name not in groups]:
            parser.error(f"no {what} {unknown[0]!r}: choose from {', '.join([*groups, *names])}")
        return [name for name in names if not asked or any(name in groups.get(each, [each]) for each in asked)]

    def by_length(names: Collection[str]) -> dict[str, list[str]]:
        return {"short": [name for name in names if not is_long(name)], "long": list(filter(is_long, names))}

    if options.simulate and (impossible := [name for name in options.sections if name in NEVER_SIMULATED]):
        parser.error(f"{impossible[0]} needs a GPU, and cannot be simulated")
    if min(options.repeats, options.long_steps) < 1:
        parser.error("--repeats and --long-steps must be at least 1")
    if not 0 <= options.seed < 2**31:
        parser.error("--seed must be from 0 to 2**31 - 1")
    if options.baseline and not any(options.baseline.glob("gpualloc/_core.*.so")):
        parser.error(f"--baseline {options.baseline} has no folder gpualloc that is built in place")
    if not (paths := traces_in(options.trace_folder.resolve())):
        parser.error(f"--trace-folder {options.trace_folder} holds no trace")
    left_out = {*options.skip, *(NEVER_SIMULATED if options.simulate else ())}
    options.sections = [name for name in chosen("section", options.sections, SECTIONS, GROUPS) if name not in left_out]
    options.traces = {name: paths[name] for name in chosen("trace", options.traces or [], paths, by_length(paths))}
    options.workloads = chosen("workload", options.workloads or [], PROGRAMS, by_length(PROGRAMS))
    options.rounds = 1 if options.quick else ROUNDS
    options.simulate |= not set(options.sections) & set(ON_A_GPU)
    return options


def contenders_of(sections: list[str]) -> list[str]:
    return [contender for section in sections for contender in SECTIONS[section].CONTENDERS]


def run_section(name: str, workers: Workers, options: argparse.Namespace, runs: list[Json]) -> list[Table]:
    """Adds its figures to the last of `runs`, and prints its tables."""
    began, run, tables = time.monotonic(), runs[-1], []
    try:
        for case, row in SECTIONS[name].measure(workers, options):
            run["figures"].setdefault(name, {})[case] = report.row_to_json(row)
            run["seconds"][name] = round(time.monotonic() - began, 1)
            save(runs, options.json)
        tables = [table for table in report.section_tables(name, [run]) if table.rows]
    except Exception as error:
        workers.report(f"section {name}", repr(error), traceback.format_exc())
    save(runs, options.json)
    print(*map(markdown.render_table, tables), sep="\n", flush=True)
    return tables


def save(runs: list[Json], path: Path | None) -> None:
    try:
        if path:
            report.write(runs, path)
    except OSError as error:
        sys.exit(f"Cannot write {path}: {error.strerror}")


def new_run(options: argparse.Namespace) -> Json:
    try:
        described = machine.describe(options.simulate)
    except Exception as error:  # cuda-bindings raises several types when there is no driver
        sys.exit(f"No GPU to measure ({str(error).splitlines()[0]}). --simulate runs gpualloc on the simulated device.")
    words = ["python", "-m", "benchmarks", *sys.argv[1:]]
    shown = [word for word, before in zip(words, ["", *words], strict=False) if "--json" not in (word[:6], before)]
    conditions = {"simulated": options.simulate, "card": described["card"].partition(",")[0], "quick": options.quick}
    conditions |= {"seed": options.seed, "long steps": options.long_steps}
    conditions["traces"] = "" if options.trace_folder == TRACES else str(options.trace_folder)
    return {"command": shlex.join(shown), "machine": described, "conditions": conditions, "seconds": {}, "figures": {}}


def main() -> int:
    options, began = parse_options(), time.monotonic()
    run = new_run(options)
    runs = [*(report.read(options.json) if options.json and options.json.exists() else []), run]
    save(runs, options.json)
    print(markdown.render_run(run), flush=True)

    asked, programs = set(options.sections), set(RUN_PROGRAMS)
    setup = Setup(options.simulate, calls_from_c=bool(asked - programs), runs_programs=bool(asked & programs))
    workers, tables = Workers(contenders_of(options.sections), options.allocators, setup, options.baseline), []
    run["problems"] = workers.problems
    try:
        for step in ("start_errands", "prepare"):  # untimed work, while the workers start
            for name in options.sections:
                getattr(SECTIONS[name], step, lambda *_: None)(workers, options)
        for done, name in enumerate(options.sections):
            workers.keep_only(contenders_of(options.sections[done:]))
            tables += run_section(name, workers, options, runs)
    finally:
        workers.close()
    if (baseline := report.against_baseline([run])).rows:
        print(markdown.render_table(baseline))
        tables.append(baseline)
    seconds = ", ".join(f"{section} {seconds}" for section, seconds in run["seconds"].items())
    print(markdown.render_summary(tables), f"Seconds: {time.monotonic() - began:.0f} in all; {seconds}.", sep="\n")
    for problem in workers.problems:
        print(f"Problem: {problem['who']}: {problem['summary']}")
    return int(any(problem["details"] for problem in workers.problems))


if __name__ == "__main__":
    sys.exit(main())
