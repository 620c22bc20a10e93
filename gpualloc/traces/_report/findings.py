"""What a report has found out, in sentences and as data. Nothing here needs matplotlib."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpualloc._base.sizes import format_size
from gpualloc._base.stacks import describe_with_site
from gpualloc._base.stats import format_blocks
from gpualloc.traces._replay.recommended import describe_outside
from gpualloc.traces._report.analysis import Census, total_by
from gpualloc.traces._report.growth import Growth, find_growth
from gpualloc.traces._report.roles import role_of
from gpualloc.traces._report.wording import as_sentence, describe_failed_request
from gpualloc.traces._trace import Events, Trace

NO_SITE = "(no site)"

_PLACES_NAMED = 4
_LEAST_SHARE_NAMED = 0.05  # of the peak; the largest place is named whatever its share


class Total(NamedTuple):
    name: str
    blocks: int
    nbytes: int


class Findings:
    def __init__(self, trace: Trace) -> None:
        request = trace.failed_request
        self.trace = trace
        self.census = Census(trace)
        self.at_peak = self.census.live_after(trace._peak_operations)
        self.at_failure = self.census.live_after(request.operations) if request else None
        self.never_freed = self.census.live_after(trace.operations)
        self.peak_moment = int(self.at_peak["time"].max(initial=0))
        self.growing = find_growth(trace)
        self.has_sites = len(trace.sites) > 1 or len(trace._stacks) > 1

    def place_of(self, stack: int) -> str:
        return describe_with_site(self.trace._stacks[stack], self.trace._site_of(stack)) or NO_SITE

    def kind_of(self, stack: int) -> str:
        """Its role, or else its site."""
        return role_of(self.trace._stacks[stack]) or self.trace._site_of(stack) or NO_SITE

    def sentences(self) -> list[str]:
        trace = self.trace
        if not len(self.at_peak):
            return ["The trace holds no allocation.", *self._on_failure()]
        seconds = round(self.peak_moment / 1e6, 2) if trace._duration else 0
        when = f", {seconds:,.2f} s into the trace" if seconds else ""
        return [
            f"Live memory peaks at {format_blocks(trace.peak_live_bytes, len(self.at_peak))}{when}.",
            *self._on_peak(),
            *self._on_growth(),
            *self._on_failure(),
            f"The card also needs room for {describe_outside(trace)}; `gpualloc replay --smallest` sizes both.",
        ]

    def as_data(self) -> dict[str, object]:
        trace = self.trace
        return {
            "trace": trace.name,
            "findings": self.sentences(),
            "peak_live_bytes": trace.peak_live_bytes,
            "at_peak": [self._entry(stack, nbytes, count) for stack, count, nbytes in total_by(self.at_peak, "stack")],
            "growing": [
                self._entry(*growth[:3]) | {"bytes_per_second": growth.rate if trace._duration else None}
                for growth in self.growing or ()
            ],
        }

    def _entry(self, stack: int, nbytes: int, blocks: int) -> dict[str, object]:
        return {"stack": self.trace._stacks[stack], "bytes": nbytes, "blocks": blocks}

    def _on_peak(self) -> Iterable[str]:
        whole = self.trace.peak_live_bytes
        if not self.has_sites:
            largest = format_size(int(self.at_peak["nbytes"].max()))
            yield f"Its largest block is {largest}. The trace names no sites; `gpualloc run --sites` records them."
            return
        roles = totals_by_name(self.at_peak, lambda stack: role_of(self.trace._stacks[stack]) or "")
        roles = [total for total in roles if total.name and total.nbytes > whole / 200]  # less would read as 0%
        if shares := [f"{total.nbytes / whole:.0%} {total.name}" for total in roles]:
            yield f"That is {'; '.join(shares)}."
        largest_place, *others = totals_by_name(self.at_peak, self.place_of)[:_PLACES_NAMED]
        for total in [largest_place, *(each for each in others if each.nbytes >= whole * _LEAST_SHARE_NAMED)]:
            origin = self._why_no_site() if total.name == NO_SITE else f"comes from {total.name}"
            yield f"{total.nbytes / whole:.0%} of the peak, {format_blocks(total.nbytes, total.blocks)}, {origin}."

    def _why_no_site(self) -> str:
        nameless = self.at_peak[self.at_peak["stack"] == 0]
        if nameless["nbytes"][nameless["line"] == 0].sum() > nameless["nbytes"].sum() / 2:
            return "has no site; most or all of it is older than the snapshot's history, so start that earlier"
        return "has no site"

    def _on_growth(self) -> Iterable[str]:
        if self.growing is None:
            return
        if not self.growing:
            yield "No stack's memory rises through the run." if self.has_sites else "Memory levels off."
        for growth in self.growing[:_PLACES_NAMED]:
            origin = f" from {self.place_of(growth.stack)}" if growth.stack else " with no site"
            yield (
                f"A likely leak: memory{origin} keeps growing, by {self.format_rate(growth)}, "
                f"to {format_blocks(growth.nbytes, growth.blocks)}."
            )
        if rest := self.growing[_PLACES_NAMED:]:
            yield f"Another {format_size(sum(growth.nbytes for growth in rest))} keeps growing in {len(rest):,} more."

    def _on_failure(self) -> Iterable[str]:
        if request := self.trace.failed_request:
            origin = f", from {self.trace.sites[request.site]}" if request.site else ""
            yield as_sentence(describe_failed_request(self.trace, request) + origin)

    def format_rate(self, growth: Growth) -> str:
        if not self.trace._duration:
            return f"{format_size(round(growth.rate * 1000))} in 1,000 operations"
        seconds, unit = (1, "a second") if growth.rate >= 10 else (3600, "an hour")
        return f"{format_size(round(growth.rate * seconds))} {unit}"


def totals_by_name(live: Events, name_of: Callable[[int], str], field: str = "stack") -> list[Total]:
    """The largest first."""
    nbytes, blocks = Counter[str](), Counter[str]()
    for key, count, size in total_by(live, field):
        name = name_of(key)
        nbytes[name] += size
        blocks[name] += count
    return [Total(name, blocks[name], size) for name, size in nbytes.most_common()]
