"""`gpualloc report`."""

import argparse
import importlib.util
import json
from pathlib import Path

from gpualloc import Pool
from gpualloc.cli._inputs import load_trace, simulated_device
from gpualloc.cli._terminal import print_line, print_remark, print_table, progress_bar
from gpualloc.traces._report.findings import Findings
from gpualloc.traces._report.wording import as_rows

_USUAL_PAGE = "report.html"


def main(args: argparse.Namespace) -> int:
    name = _USUAL_PAGE if args.output is None and not args.json else args.output
    output = None if name in (None, "-") else Path(name)
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise ValueError(f"-o needs the name of a file in a folder that exists, not {name!r}")
    if name == "-" and args.json:
        raise ValueError("--json takes standard output, so -o needs the name of a file")
    trace = load_trace(args)
    if output and output.exists() and output.samefile(trace.name):
        raise ValueError(f"the page would overwrite the trace: give -o another name than {name!r}")
    findings = Findings(trace)
    if args.json:
        print(json.dumps(findings.as_data() | {"notes": trace.notes}, indent=2))
    else:
        for sentence in findings.sentences:
            (print_line if output else print_remark)(sentence)
        for note in trace.notes:
            print_remark(f"note: {as_rows(note)}")
    if name == "-":
        print(_draw(args, findings).encode("ascii", "xmlcharrefreplace").decode(), end="")  # right in any locale
    elif output:
        output.write_text(_draw(args, findings), encoding="utf-8", errors="replace")
        if not args.json:
            print_table([("Trace", trace.name), ("Report", name)])
    return 0


def _draw(args: argparse.Namespace, findings: Findings) -> str:
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("no page was written, as it needs `pip install matplotlib`, or gpualloc's extra 'report'")
    from gpualloc.traces._report.page import render_page

    with progress_bar("Replaying") as progress:
        pool = Pool(simulated_device(args, findings.trace), limit=args.limit, slack=args.slack)
        return render_page(findings, pool, progress)
