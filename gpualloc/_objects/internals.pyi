from typing import final

from gpualloc._objects.buffer import Internals

KINDS: tuple[str, ...]
BACKINGS: tuple[str, ...]

@final
class PoolInternals(Internals): ...

@final
class StackInternals(Internals): ...

@final
class Frame:
    def __init__(self, internals: StackInternals) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
