from typing import final

from gpualloc._objects.buffer import Origin

KINDS: tuple[str, ...]
BACKINGS: tuple[str, ...]

@final
class PoolOrigin(Origin): ...

@final
class StackOrigin(Origin): ...

@final
class Frame:
    def __init__(self, origin: StackOrigin) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
