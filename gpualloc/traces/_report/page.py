"""The report: one page with no script and nothing to fetch. All text goes through `_tag`, which escapes it."""

import base64
import html
import os
from collections.abc import Sequence

import numpy as np

from gpualloc import Pool, mem_info
from gpualloc._base.sizes import format_size
from gpualloc.traces._read.source import Progress
from gpualloc.traces._report import charts
from gpualloc.traces._report.analysis import Census, follow_replay, total_by
from gpualloc.traces._report.wording import describe_failed_request, describe_misfit, notes_on, summary
from gpualloc.traces._trace import Events, Trace

_ROWS_SHOWN = 12
_ROWS_LISTED = 500
_LARGEST_BLOCKS = 8

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2530; background: white; max-width: 1040px;
       margin: 24px auto; padding: 0 16px; overflow-wrap: anywhere }
h1 { font-size: 22px; margin: 0 } h2 { font-size: 17px; margin: 22px 0 4px } p { margin: 4px 0; color: #55626f }
img { width: 100% }
dl { display: flex; flex-wrap: wrap; gap: 8px 36px; margin: 14px 0 }
dt { color: #55626f; font-size: 13px } dd { margin: 0; font-size: 18px; font-weight: 600 }
.alert { color: #7d1f16; background: #fdf0ee; border-left: 4px solid #c0392b; padding: 8px 12px }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(380px, 100%), 1fr)); gap: 0 24px }
table { width: 100%; border-collapse: collapse; margin: 10px 0; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: 3px 0 3px 18px; border-bottom: 1px solid #e3e7ec; text-align: right; white-space: nowrap }
th:first-child, td:first-child { padding-left: 0; text-align: left; white-space: normal; width: 100% }
.bar { display: inline-block; width: min(160px, 14vw); height: 10px; background: #e9edf2 }
.bar span { display: block; height: 100%; background: #2f6db5 }
summary { cursor: pointer; color: #2f6db5 }
</style>
"""


class _Markup(str):
    """Text that is HTML already."""

    __slots__ = ()


def render_page(trace: Trace, pool: Pool, progress: Progress | None = None) -> str:
    """`pool` is a new pool on a simulated device; it supplies the reserved bytes."""
    result, timeline = follow_replay(trace, pool, progress)
    request, timed, card_bytes = trace.failed_request, trace._duration > 0, mem_info(pool.device).total
    census = Census(trace)
    at_peak = census.live_after(trace._peak_operations)
    at_failure = census.live_after(request.operations) if request else None
    never_freed = census.live_after(trace.operations)
    peak = (int(at_peak["time"].max(initial=0)), trace.peak_live_bytes)
    failure = request and (request.time if timed else request.operations, request.live_bytes + request.nbytes)

    title = f"GPU memory of {os.path.basename(trace.name)}"
    figures = [_tag("div", _tag("dt", label), _tag("dd", value)) for label, value in summary(result)]
    parts = [_tag("title", title), _tag("h1", title), _tag("dl", *figures)]
    if request:
        origin = f", from {trace.sites[request.site]}" if request.site else ""
        parts.append(_alert(describe_failed_request(trace, request) + origin))
    if not result.fits:
        parts.append(_alert(describe_misfit(trace, result, pool.limit, card_bytes)))
    parts += [
        _tag("h2", "Live and reserved"),
        _tag(
            "p",
            "Live is what the program had asked for. Reserved is what gpualloc takes to serve it, "
            f"replayed on a simulated {format_size(card_bytes)} card.",
        ),
        _image(charts.draw_timeline(timeline, timed, peak, failure), "Live and reserved bytes over time"),
    ]
    place = f", {trace._place(int(at_peak['line'].max()))}" if len(at_peak) else ""
    parts += _holders(trace, f"Live at the peak{place}", at_peak)
    if at_failure is not None and request and request.operations != trace._peak_operations:
        parts += _holders(trace, "Live at the failed request", at_failure)
    parts += [
        _tag("h2", "Sizes and lifetimes"),
        _tag("p", f"Lifetimes leave out what is never freed: {_amount(never_freed)}."),
        _tag(
            "div",
            _image(charts.draw_sizes(census.sizes), "Blocks and bytes by size"),
            _image(charts.draw_lifetimes(census.lifetimes, timed), "Blocks and bytes by lifetime"),
            style_class="pair",
        ),
    ]
    if notes := notes_on(trace):
        parts += [_tag("h2", "Notes on the file"), _tag("ul", *(_tag("li", note) for note in notes))]
    return _HEAD + "\n".join(parts) + "\n</html>\n"


def _holders(trace: Trace, heading: str, live: Events) -> list[_Markup]:
    folder, sites = _shorten(trace.sites)
    remark = f"{_amount(live)}."
    if len(sites) == 1:
        remark += " The trace names no sites; gpualloc run --record with --sites adds them."
    elif folder:
        remark += f" Sites are under {folder}"
    largest = live[np.argsort(live["nbytes"], kind="stable")[::-1][:_LARGEST_BLOCKS]]
    blocks = [
        _row(
            "td",
            trace._place(line) + (f", from {sites[site]}" if site else ""),
            trace.streams[stream],
            format_size(nbytes),
        )
        for site, stream, line, nbytes in largest[["site", "stream", "line", "nbytes"]].tolist()
    ]
    return [
        _tag("h2", heading),
        _tag("p", remark),
        *(_totals("Site", sites, total_by(live, "site")) if len(sites) > 1 else ()),
        *_totals("Stream", trace.streams, total_by(live, "stream")),
        _tag("table", _row("th", "Largest blocks", "Stream", "Size"), *blocks),
    ]


def _totals(heading: str, names: Sequence[str], totals: list[tuple[int, int, int]]) -> list[_Markup]:
    whole = sum(nbytes for _, _, nbytes in totals)
    named = [(names[key], blocks, nbytes) for key, blocks, nbytes in totals]

    def table(rows: list[tuple[str, int, int]], most: int) -> _Markup:
        if rest := rows[most:]:
            rows = [*rows[:most], (f"{len(rest):,} more", sum(row[1] for row in rest), sum(row[2] for row in rest))]
        cells = [
            _row("td", name, f"{blocks:,}", format_size(nbytes), f"{nbytes / whole:.1%}", _bar(nbytes / whole))
            for name, blocks, nbytes in rows
        ]
        return _tag("table", _row("th", heading, "Blocks", "Bytes", "Share", ""), *cells)

    parts = [table(named, _ROWS_SHOWN)]
    if rest := named[_ROWS_SHOWN:]:
        parts.append(_tag("details", _tag("summary", f"The other {len(rest):,}"), table(rest, _ROWS_LISTED)))
    return parts


def _shorten(sites: Sequence[str]) -> tuple[str, list[str]]:
    """The folder that all the paths share, and the sites without it."""
    prefix = os.path.commonprefix([site for site in sites if site.startswith("/")])  # noqa: RUF071
    folder = prefix[: prefix.rfind("/") + 1] if prefix.count("/") > 1 else ""
    return folder, [site.removeprefix(folder) or "(no site)" for site in sites]


def _amount(live: Events) -> str:
    return f"{format_size(int(live['nbytes'].sum()))} in {len(live):,} block{'' if len(live) == 1 else 's'}"


def _tag(name: str, *children: str, style_class: str = "") -> _Markup:
    inside = "".join(child if isinstance(child, _Markup) else html.escape(child) for child in children)
    attribute = f' class="{style_class}"' if style_class else ""
    return _Markup(f"<{name}{attribute}>{inside}</{name}>")


def _row(cell: str, *values: str) -> _Markup:
    return _tag("tr", *(_tag(cell, value) for value in values))


def _alert(text: str) -> _Markup:
    return _tag("p", f"{text[0].upper()}{text[1:]}.", style_class="alert")


def _bar(share: float) -> _Markup:
    return _tag("span", _Markup(f'<span style="width: {share:.1%}"></span>'), style_class="bar")


def _image(svg: bytes, meaning: str) -> _Markup:
    return _Markup(
        f'<img alt="{html.escape(meaning)}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'
    )
