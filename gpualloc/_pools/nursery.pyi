from typing import SupportsIndex

from typing_extensions import disjoint_base

from gpualloc._base.sizes import Size
from gpualloc._base.types import StreamLike
from gpualloc._objects.buffer import Buffer
from gpualloc.devices import BaseDevice

@disjoint_base
class Nursery:
    def __init__(self, limit: Size | None = None) -> None: ...
    def __del__(self) -> None: ...
    @property
    def limit(self) -> Size | None: ...
    def allocate(
        self,
        nbytes: SupportsIndex,
        stream: StreamLike | None = None,
        *,
        device: BaseDevice | SupportsIndex | None = None,
    ) -> Buffer: ...
    def flush(self) -> int: ...
