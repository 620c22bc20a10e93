from typing_extensions import Self, disjoint_base

from gpualloc.traces._read.events import Builder

@disjoint_base
class RowParser:
    def __new__(
        cls, builder: Builder, delimiter: str, columns: dict[str, int], width: int, header_line: int, longest_line: int
    ) -> Self: ...
    def feed(self, piece: bytes) -> None: ...
    def finish(self) -> int: ...
