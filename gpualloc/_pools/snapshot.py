"""A pool's blocks at one moment, and their form for PyTorch's memory viewer."""

import os
from collections import Counter
from typing import NamedTuple

from gpualloc._base.sizes import format_size
from gpualloc._base.stats import BlockInfo

_VIEWER_PROTOCOL = 4  # the highest that the viewer's own unpickler reads


class Snapshot(NamedTuple):
    """Everything that a pool has reserved. A segment is a run of blocks that adjoin, in address order."""

    device: int
    segments: tuple[tuple[BlockInfo, ...], ...]

    @property
    def blocks(self) -> list[BlockInfo]:
        return [block for segment in self.segments for block in segment]

    def _count_idle_blocks(self) -> int:
        return sum(block.state in ("idle", "pending") for block in self.blocks)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a pickle of plain data that PyTorch's memory viewer and `gpualloc report` open."""
        import pickle  # slow to import

        segments = [_viewer_segment(self.device, blocks) for blocks in self.segments]
        marker = {"action": "snapshot", "addr": 0, "size": 0, "stream": 0, "frames": []}  # the viewer draws at events
        histories = [[marker] if device == self.device else [] for device in range(self.device + 1)]
        with open(os.fspath(path), "wb") as file:
            pickle.dump({"segments": segments, "device_traces": histories}, file, _VIEWER_PROTOCOL)

    def __repr__(self) -> str:
        live = [block.nbytes for block in self.blocks if block.state == "live"]
        reserved = sum(block.size for block in self.blocks)
        tags = Counter[str]()
        for block in self.blocks:
            if block.tag is not None:
                tags[block.tag] += block.nbytes
        by_tag = "".join(f", {format_size(nbytes)} live in tag {tag!r}" for tag, nbytes in tags.most_common())
        return (
            f"<gpualloc snapshot of device {self.device}: {format_size(sum(live))} live in {len(live)} blocks, "
            f"{format_size(reserved)} in {len(self.segments)} segments{by_tag}>"
        )


def _viewer_segment(device: int, blocks: tuple[BlockInfo, ...]) -> dict[str, object]:
    live = [block for block in blocks if block.state == "live"]
    allocated = sum(block.size for block in live)
    return {
        "device": device,
        "address": blocks[0].ptr,
        "total_size": sum(block.size for block in blocks),
        "allocated_size": allocated,
        "active_size": allocated,
        "requested_size": sum(block.nbytes for block in live),
        "stream": 0,  # all streams share a segment here, so each block names its own
        "segment_type": "large",
        "segment_pool_id": (0, 0),
        "is_expandable": False,
        "frames": [],
        "blocks": [_viewer_block(block) for block in blocks],
    }


def _viewer_block(block: BlockInfo) -> dict[str, object]:
    filename, _, line = (block.site or "").rpartition(":")
    return {
        "address": block.ptr,
        "size": block.size,
        "requested_size": block.nbytes,
        "state": "active_allocated" if block.state == "live" else "inactive",
        "gpualloc_state": block.state,
        "gpualloc_tag": block.tag,
        "stream": block.stream,
        "frames": [{"filename": filename, "line": int(line), "name": ""}] if line.isdecimal() else [],
    }
