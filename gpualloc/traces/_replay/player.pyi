from typing_extensions import Self, disjoint_base

from gpualloc._core import Pool
from gpualloc.traces._trace import Events

@disjoint_base
class Player:
    def __new__(cls, pool: Pool, slot_count: int, handles: list[int]) -> Self: ...
    def play(self, events: Events) -> int: ...
    def close(self) -> None: ...
