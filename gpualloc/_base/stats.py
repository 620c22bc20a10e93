"""The records that a pool reports."""

from typing import NamedTuple

from gpualloc._base.sizes import format_size


class Stats(NamedTuple):
    """A pool at one moment. Reserved bytes are on the card: live (plus rounding), idle, pending or a graph's."""

    live_bytes: int
    reserved_bytes: int
    peak_live_bytes: int
    peak_reserved_bytes: int
    live_blocks: int
    idle_bytes: int
    pending_bytes: int
    graph_bytes: int
    pages_moved: int
    host_bytes: int = 0  # of its addresses, those that host memory backs: asleep or spilled
    host_reserved_bytes: int = 0  # all the host memory that it keeps, unused pages included

    def __str__(self) -> str:
        return (
            f"live {format_size(self.live_bytes)} in {self.live_blocks} blocks "
            f"(peak {format_size(self.peak_live_bytes)}), "
            f"reserved {format_size(self.reserved_bytes)} (peak {format_size(self.peak_reserved_bytes)}), "
            f"idle {format_size(self.idle_bytes)}, pending {format_size(self.pending_bytes)}, "
            f"held for graphs {format_size(self.graph_bytes)}, {self.pages_moved} pages moved"
        ) + (f", on the host {format_size(self.host_bytes)}" if self.host_bytes else "")


class BlockInfo(NamedTuple):
    """One range of a pool's memory."""

    ptr: int
    nbytes: int  # as asked for; 0 unless live
    size: int  # what it occupies
    state: str  # "live", "idle", "pending" or "graph"
    stream: int
    site: str | None  # "file.py:12", in debug mode or while recording sites
    tag: str | None = None


def format_blocks(nbytes: int, blocks: int) -> str:
    return f"{format_size(nbytes)} in {blocks:,} block{'' if blocks == 1 else 's'}"
